"""Feeds a model's modules the values that another run recorded, so that each module is judged alone."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from checksame.dumps.compare.results import DiffResult
from checksame.dumps.entries import Entry, Key
from checksame.dumps.pair.pairing import Pair
from checksame.dumps.pair.shapes import common_shape
from checksame.errors import ChecksameError


class Follower:
    """Replaces a running model's module outputs with those of another run, matched through a diff.

    The diff is of this model's earlier recording (A) against the other run (B). It has already found which
    tensors and tokens correspond, and has cut B's tensors as A's are cut.
    """

    def __init__(self, report: DiffResult, rank: int | None) -> None:
        if not isinstance(report, DiffResult):
            raise ChecksameError(
                f"follow is a {type(report).__name__}; it takes checksame.diff(reference, other), "
                "where reference is an ordinary recording of this same run"
            )
        # Pairing renames entries but shares their values, which therefore identify them.
        pairs = {id(item.pair.a.value): item.pair for item in report.comparisons}
        self._root, self._rank, self._calls = report.a.root, rank, Counter[Key]()
        self._earlier: dict[Key, tuple[Entry, Pair | None]] = {}
        for entry in report.a.entries:
            key = self._numbered(entry.key._replace(occurrence=0))
            self._earlier[key] = entry, pairs.get(id(entry.value))
        self._calls.clear()
        self.replaced = 0

    def _numbered(self, key: Key) -> Key:
        self._calls[key] += 1
        return key._replace(occurrence=self._calls[key] - 1)

    def value_for(self, key: Key, tensor: Tensor, of_model: bool) -> Tensor:
        """Return the tensor that the model should continue with in place of `tensor`.

        `of_model` marks the whole model's own inputs and results. The inputs must equal those of the earlier
        recording. The results are replaced by the earlier ones, so that the same tokens are sampled again.
        """
        key = self._numbered(key._replace(rank=self._rank))
        own, pair = self._earlier.get(key, (None, None))
        if own is None:
            return tensor
        same_ids = not of_model or own.is_float or np.array_equal(own.numbers(), tensor.cpu().numpy())
        if own.shape != tuple(tensor.shape) or not same_ids:
            raise ChecksameError(
                f"{key} is not as in {self._root}: to follow a diff, repeat the run that is its first side"
            )
        if not own.is_float:
            return tensor
        if of_model:
            return _like(own, tensor)
        if not (pair and pair.b.is_float) or common_shape(own.shape, pair.b.shape) is None:
            return tensor
        self.replaced += 1
        theirs = _like(pair.b, tensor)
        # Padding and unmatched tokens keep their own values. So does a NaN's place, or it would spread.
        kept = theirs.isnan()
        if pair.a.left_out is not None:
            kept |= torch.tensor(pair.a.left_out, device=tensor.device)
        return torch.where(kept, tensor, theirs)


def _like(entry: Entry, tensor: Tensor) -> Tensor:
    return torch.tensor(entry.numbers()).reshape(tensor.shape).to(tensor)
