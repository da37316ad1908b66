"""Judges a large output quickly: every element must be finite, and sampled rows within their bounds."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from checksame.backends import Contract
from checksame.basics.tensors import offsets
from checksame.judge.verdict import Judge
from checksame.problem import Case, Tokens
from checksame.reference import Call, Precision, truth_of

REQUESTS = 5  # evenly spread; the longest and the one with the most queries come on top
STRETCHES = 4  # in each, from its first rows to its last
ROWS = 4  # of a stretch


class Sample:
    """The float64 reference for a few runs of consecutive query rows in a few requests."""

    def __init__(self, case: Case, tokens: Tokens) -> None:
        starts = offsets(case.qo_lens)
        rows = np.unique(np.concatenate([starts[i] + _rows(case.qo_lens[i]) for i in _requests(case)]))
        self.rows = torch.from_numpy(rows).to(tokens.q.device)
        truth = cache(lambda precision: truth_of(Call.of(case, tokens, precision), only=rows))
        self._judge = Judge(truth, [len(rows)], Contract())

    def error_share(self, out: Tensor, precision: Precision) -> float:
        """Return the largest error / bound of the sampled rows; infinity if any element is not finite."""
        out = out.float()
        if not out.isfinite().all():
            return float("inf")
        return self._judge.compare_output(out[self.rows], precision).largest()[0]


def _requests(case: Case) -> list[int]:
    live = [index for index, queries in enumerate(case.qo_lens) if queries]
    spread = {live[place] for place in np.linspace(0, len(live) - 1, REQUESTS, dtype=int)}
    return sorted(spread | {max(live, key=lens.__getitem__) for lens in (case.kv_lens, case.qo_lens)})


def _rows(queries: int) -> np.ndarray:
    length = min(ROWS, queries)
    return (np.linspace(0, queries - length, STRETCHES, dtype=int)[:, None] + np.arange(length)).ravel()
