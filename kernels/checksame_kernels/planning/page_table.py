"""The page table in CSR form, and its conversions to and from block tables and page pointers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from checksame_kernels.errors import PageTableError
from checksame_kernels.runtime.arguments import check_count


@dataclass(frozen=True, eq=False)
class PageTable:
    """Which rows of q and which pages each request owns, as int32 tensors on any device.

    Request i has the rows `qo_indptr[i]:qo_indptr[i + 1]` and the pages
    `kv_indices[kv_indptr[i]:kv_indptr[i + 1]]`; the last of them holds `kv_last_page_len[i]` tokens.
    A request without keys has no pages. `kv_indices` may instead hold int64 addresses of pages, and may
    end in entries that no request owns.
    """

    qo_indptr: Tensor
    kv_indptr: Tensor
    kv_indices: Tensor
    kv_last_page_len: Tensor
    page_size: int

    @classmethod
    def from_block_table(
        cls,
        block_table: Tensor | Sequence[Sequence[int]],
        kv_lens: Tensor | Sequence[int],
        qo_lens: Tensor | Sequence[int],
        page_size: int,
    ) -> "PageTable":
        """Builds a table from `[requests, max_pages]`. Entries past a request's pages may hold anything."""
        check_count("page_size", page_size)
        block_table = as_tensor("block_table", block_table)
        if block_table.ndim != 2 or block_table.dtype not in (torch.int32, torch.int64):
            raise PageTableError(
                f"block_table is {block_table.dtype} of shape {list(block_table.shape)}; "
                "expected integers of shape [requests, max_pages]"
            )
        keys, queries = _lengths("kv_lens", kv_lens, block_table), _lengths("qo_lens", qo_lens, block_table)
        pages = (keys + page_size - 1) // page_size
        width = block_table.shape[1]
        for request in (pages > width).nonzero()[:1].flatten().tolist():
            raise PageTableError(
                f"request {request} has {int(keys[request])} keys, which take {int(pages[request])} pages "
                f"of {page_size}, but block_table has {width} columns"
            )
        indices = block_table[torch.arange(width, device=keys.device) < pages[:, None]]
        if (indices.int() != indices).any():
            raise PageTableError("block_table holds a page index that does not fit 32 bits")
        last_page_len = keys - (pages - 1).clamp(min=0) * page_size
        return cls(_offsets(queries), _offsets(pages), indices.int(), last_page_len.int(), page_size)

    def kv_lens(self) -> Tensor:
        pages = self.kv_indptr.diff()
        return torch.where(
            pages > 0, (pages - 1) * self.page_size + self.kv_last_page_len.to(pages.device), 0
        )

    def block_table(self, fill: int = 0) -> Tensor:
        """Returns `[requests, max_pages]`, with `fill` past each request's pages."""
        pages = self.kv_indptr.diff().to(self.kv_indices.device)
        width = int(pages.max()) if len(pages) else 0
        table = self.kv_indices.new_full((len(pages), width), fill)
        table[torch.arange(width, device=pages.device) < pages[:, None]] = self._owned()
        return table

    def positions(self) -> tuple[Tensor, Tensor]:
        """Returns the request and the position of each row of q. Queries are a request's last tokens."""
        requests = torch.repeat_interleave(self.qo_indptr.diff().long())
        shifts = self.kv_lens().to(requests.device) - self.qo_indptr[1:]
        return requests.int(), (torch.arange(len(requests), device=requests.device) + shifts[requests]).int()

    def to_pointers(self, pages: Sequence[Tensor]) -> "PageTable":
        """Returns the table with each page index i replaced by the address of `pages[i]`."""
        indices = self._owned().tolist()
        for index in indices:
            if not 0 <= index < len(pages):
                raise PageTableError(f"kv_indices names page {index}, but {len(pages)} pages were given")
        used = [pages[index] for index in indices]
        for page in {(each.shape, each.stride(), each.dtype, each.device): each for each in used}.values():
            if (form := _form(page)) != _form(pages[0]):
                raise PageTableError(f"a page is {form}, but page 0 is {_form(pages[0])}: all must be alike")
        return self._with_entries([page.data_ptr() for page in used], torch.int64)

    def from_pointers(self, pages: Sequence[Tensor]) -> "PageTable":
        """Returns the table with each address replaced by its index in `pages`."""
        index_at = {page.data_ptr(): index for index, page in enumerate(pages)}
        try:
            return self._with_entries([index_at[address] for address in self._owned().tolist()], torch.int32)
        except KeyError as error:
            raise PageTableError(f"kv_indices holds {error.args[0]:#x}, where no given page begins") from None

    def _owned(self) -> Tensor:
        if (end := int(self.kv_indptr[-1])) > len(self.kv_indices):
            raise PageTableError(f"kv_indptr ends at {end}, past {len(self.kv_indices)} kv_indices")
        return self.kv_indices[:end]

    def _with_entries(self, entries: list[int], dtype: torch.dtype) -> "PageTable":
        return replace(self, kv_indices=torch.tensor(entries, dtype=dtype, device=self.kv_indices.device))


def as_tensor(name: str, values: object) -> Tensor:
    try:
        return torch.as_tensor(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise PageTableError(f"{name} is no tensor, and cannot be made one: {error}") from None


def _form(page: Tensor) -> str:
    strides = [step for step, size in zip(page.stride(), page.shape, strict=True) if size > 1]
    return f"{page.dtype} {list(page.shape)} with strides {strides} on {page.device}"


def _offsets(counts: Tensor) -> Tensor:
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)]).int()


def _lengths(name: str, values: Tensor | Sequence[int], block_table: Tensor) -> Tensor:
    lengths = as_tensor(name, values).to(block_table.device)
    if lengths.is_floating_point() and lengths.numel():
        raise PageTableError(
            f"{name} is {lengths.dtype}; lengths must be integers (fp16 turns 2049 into 2048)"
        )
    if lengths.shape != block_table.shape[:1]:
        raise PageTableError(f"{name} has shape {list(lengths.shape)} for {len(block_table)} requests")
    for request in (lengths < 0).nonzero()[:1].flatten().tolist():
        raise PageTableError(f"request {request} has {name} {int(lengths[request])}")
    return lengths.long()
