"""Judges a large output quickly: every element must be finite, and sampled rows within their bounds."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from checksame.basics.tensors import bits, offsets
from checksame.problem import Case, Request, Tokens
from checksame.reference import Precision, expected

REQUESTS = 5  # evenly spread; the longest and the one with the most queries come on top
STRETCHES = 4  # in each, from its first rows to its last
ROWS = 4  # of a stretch


class Sample:
    """A stretch of a causal request is itself a request, which ends at the stretch's last key."""

    def __init__(self, case: Case, tokens: Tokens) -> None:
        q_start, k_start = offsets(case.qo_lens), offsets(case.kv_lens)
        requests, rows, keys = [], [], []
        for index in _requests(case):
            for end in _stretch_ends(case, case.qo_lens[index]):
                later = case.qo_lens[index] - end if case.causal else 0
                request = Request(min(ROWS, end), max(0, case.kv_lens[index] - later))
                requests.append(request)
                rows.append(q_start[index] + np.arange(end - request.queries, end))
                keys.append(k_start[index] + np.arange(request.keys))
        self.rows, key_index = (torch.from_numpy(np.concatenate(x)).to(tokens.q.device) for x in (rows, keys))
        k, v = (bits(x)[key_index].view(x.dtype) for x in (tokens.k, tokens.v))
        part, part_tokens = (
            replace(case, requests=tuple(requests)),
            replace(tokens, q=tokens.q[self.rows], k=k, v=v),
        )
        self._truth = cache(lambda precision: expected(part, part_tokens, precision))

    def error_share(self, out: Tensor, precision: Precision) -> float:
        """The largest error as a share of its bound; infinite if any element at all is not finite."""
        out, truth = out.float(), self._truth(precision)
        if not out.isfinite().all():
            return float("inf")
        return ((out[self.rows] - truth.out).abs() / truth.out_bound).max().item()


def _requests(case: Case) -> list[int]:
    live = [index for index, queries in enumerate(case.qo_lens) if queries]
    spread = {live[place] for place in np.linspace(0, len(live) - 1, REQUESTS, dtype=int)}
    return sorted(spread | {max(live, key=lens.__getitem__) for lens in (case.kv_lens, case.qo_lens)})


def _stretch_ends(case: Case, queries: int) -> list[int]:
    if not case.causal and (case.window_left >= 0 or case.rope):
        return [queries]  # cutting later rows off would move the others' positions
    return sorted(set(np.linspace(min(ROWS, queries), queries, STRETCHES, dtype=int).tolist()))
