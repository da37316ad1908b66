"""From a block table and lengths to the index arrays of one step."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from checksame.page_tables import Capacity, CapacityError, PageTable, PageTableError, validate
from checksame_kernels.planning.page_table import as_tensor


@dataclass(frozen=True, eq=False)
class Metadata:
    """A step's page table in int32.

    The lengths include the new tokens. `batch_indices` and `positions` give each new token's request and
    position.
    """

    qo_indptr: Tensor
    kv_indptr: Tensor
    kv_indices: Tensor
    kv_last_page_len: Tensor
    kv_lens: Tensor
    batch_indices: Tensor
    positions: Tensor


class MetadataBuffers:
    """Device memory that every step reuses: each array keeps its address."""

    def __init__(self, capacity: Capacity, device: torch.device | str) -> None:
        self.capacity = capacity
        requests, tokens = capacity.requests, capacity.tokens
        sizes = (requests + 1, requests + 1, capacity.pages, requests, requests, tokens, tokens)
        *self._starts, total = accumulate((-(-size // 4) * 4 for size in sizes), initial=0)  # 16-byte aligned
        self._staged = torch.zeros(total, dtype=torch.int32, device="cpu")
        self._words = torch.zeros(total, dtype=torch.int32, device=device)

    def fill(
        self,
        block_table: Tensor | Sequence[Sequence[int]],
        cached_lens: Tensor | Sequence[int],
        new_lens: Tensor | Sequence[int],
        page_size: int,
        window_left: int | None = None,
    ) -> Metadata:
        """Build a step's arrays. New tokens follow the cached ones: a prompt's rest, or one in decode.

        The arrays reach the device in one copy. A step that is refused leaves the last one in place.
        `window_left` is that of `validate`.
        """
        cached, new = as_tensor("cached_lens", cached_lens).cpu(), as_tensor("new_lens", new_lens).cpu()
        if cached.shape != new.shape:
            raise PageTableError(f"cached_lens has shape {list(cached.shape)}, new_lens {list(new.shape)}")
        blocks = as_tensor("block_table", block_table).cpu()
        table = PageTable.from_block_table(blocks, cached + new, new, page_size)
        validate(table, appending=True, window_left=window_left)
        needs = {"requests": len(new), "tokens": int(table.qo_indptr[-1]), "pages": len(table.kv_indices)}
        for name, need in needs.items():
            if need > (limit := getattr(self.capacity, name)):
                raise CapacityError(f"the step has {need} {name}; the buffers hold {limit}")

        arrays = [table.qo_indptr, table.kv_indptr, table.kv_indices, table.kv_last_page_len]
        arrays += [table.kv_lens(), *table.positions()]
        spans = [slice(start, start + len(array)) for start, array in zip(self._starts, arrays, strict=True)]
        for span, array in zip(spans, arrays, strict=True):
            self._staged[span] = array
        self._words.copy_(self._staged)
        return Metadata(*(self._words[span] for span in spans))
