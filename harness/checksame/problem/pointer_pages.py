"""Pages in allocations of their own, which a kernel reaches through a table of addresses."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from checksame.basics.tensors import bits

_MOST_ALLOCATIONS = 256  # with more pages than that, consecutive ones share an allocation


class PointerPages:
    """A pool's pages: by default new copies of them. The pool then only mirrors these."""

    def __init__(self, pool: Tensor, pages: list[Tensor] | None = None) -> None:
        self._pool, self._dtype = bits(pool), pool.dtype
        self._per_run = -(-len(pool) // _MOST_ALLOCATIONS) if pages is None else 1
        self._sizes = [min(self._per_run, len(pool) - first) for first in range(0, len(pool), self._per_run)]
        if pages is None:
            self._runs = [self._pool.new_empty((size, *pool.shape[1:])) for size in self._sizes]
            self.copy_from_pool()
        else:
            self._runs, self.all = [bits(page)[None] for page in pages], pages

    @cached_property
    def all(self) -> list[Tensor]:
        return [page for run in self._runs for page in run.view(self._dtype).unbind()]

    def page(self, index: int) -> Tensor:
        return self._runs[index // self._per_run][index % self._per_run].view(self._dtype)

    def addresses(self, indices: np.ndarray) -> np.ndarray:
        run, within = np.divmod(indices, self._per_run)
        starts = np.array([each.data_ptr() for each in self._runs], np.int64)
        return starts[run] + within * self._pool[0].nbytes

    def copy_from_pool(self) -> None:
        torch.split_with_sizes_copy(self._pool, self._sizes, out=self._runs)

    def copy_to_pool(self) -> None:
        torch.cat(self._runs, out=self._pool)
