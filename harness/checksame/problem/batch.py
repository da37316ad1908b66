"""A Batch: the paged tensors of a case, in each of the forms that kernels take."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from checksame.basics.tensors import DTYPES, bits, offsets, to_device, upload
from checksame.problem.cache import Cache, allocate, cache_dtype, fill_unused
from checksame.problem.case import Case
from checksame.problem.listed import named_keys, second_pool_of, slots_of
from checksame.problem.packed_pools import new_cache
from checksame.problem.placement import Placement, freed_keys, place
from checksame.problem.pointer_pages import PointerPages
from checksame.problem.values import Tokens

_MOST_MASKED = 2**22  # pairs of a query and a key, whose masks are built at once
_ROW_PADDING = 16  # elements after each head of a padded q; keeps 16-byte alignment


class Batch:
    """What a kernel is given. Names and meanings are flashinfer's; index tensors are int32, on the device.

    A batch holds only copies, so nothing that a kernel reaches through it is read by the reference.
    With `appended=False` the cache still lacks each request's last `queries` tokens (`k_new`, `v_new`),
    though the page table already counts them. A step of a server brings its own `host` table and the
    `cache` that outlives it, and nothing is stored. Each feature adds its own attributes, such as `causal`.
    """

    _masks_of: Case | None = None

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def __init__(
        self,
        case: Case,
        device: torch.device | str = "cpu",
        *,
        tokens: Tokens | None = None,
        appended: bool = True,
        host: Placement | None = None,
        cache: Cache | None = None,
    ) -> None:
        self._tokens = tokens = tokens.copy() if tokens else Tokens.generate(case, device)
        self.case, self.device = case.private_copy(), tokens.q.device
        self.q_heads, self.kv_heads = case.q_heads, case.kv_heads
        self.qk_dim, self.v_dim = case.qk_dim, case.v_dim
        self.dtype, self.kv_dtype = DTYPES[case.dtype], cache_dtype(case)
        self.q_dtype = case.attention.query.dtype(self.dtype)
        self.out_dtype = case.attention.output.dtype(self.dtype)
        self.page_size, self.layout, self.layer = case.page_size, case.layout, case.layer
        self.sm_scale = case.scale
        arguments = case.attention.arguments(case.shape, self.device)
        vars(self).update({name: x.clone() if isinstance(x, Tensor) else x for name, x in arguments.items()})
        self.max_qo_len, self.max_kv_len = max(case.qo_lens), max(case.kv_lens)
        self.sinks = None if tokens.sinks is None else tokens.sinks.clone()
        self._feature_tensors = [name for name in arguments if isinstance(getattr(self, name), Tensor)]

        self.host = host = (host or place(case)).copy()  # the same table as numpy arrays
        table = [host.qo_indptr, host.kv_indptr, host.kv_indices, host.kv_last_page_len, host.kv_lens]
        more = [host.block_table, offsets(host.kv_lens), host.batch_indices, host.positions]
        moved = upload([*table, *more, host.key_page, host.key_slot], np.int32, self.device)
        self.qo_indptr, self.kv_indptr, self.kv_indices, self.kv_last_page_len, self.kv_lens = moved[:5]
        self.block_table, self.cu_seqlens_k, self.batch_indices, self.positions = moved[5:9]
        self._page, self._slot = moved[9:]
        self._table = moved[0].as_strided((moved[9].storage_offset(),), (1,))  # all of the above, end to end

        self.cache = cache or new_cache(case, host.pool_pages, self.device)
        self._lay_out_lists()
        if cache is None:
            self._store_live(appended)
        if case.pointers and not self.cache.pointer_pages:
            self.cache.pointer_pages = PointerPages(self.cache.pools[0])
        self._lay_out_queries(tokens.q)

    def _store_live(self, appended: bool = True) -> None:
        """Write the keys to the cache, except those on freed pages and those that no top-k list names.

        Unless `appended`, the new tokens are left out too.
        """
        if appended and not (self.case.freed_pages or self.case.attention.lists):
            self.store()
            return
        stored = self._stored_in(0)
        stored[freed_keys(self.case)] = False
        if not appended:
            new = self.host.new_keys()
            stored[new[new >= 0]] = False
        self.store(np.flatnonzero(stored))

    def _stored_in(self, pool: int) -> np.ndarray:
        """Return booleans [keys]: whether the pool holds each key. With top-k lists, only listed ones."""
        lists = () if self.case.keep_unlisted else self.case.attention.lists
        return named_keys(lists[pool].entries, self.host) if lists else np.ones(self.case.total_keys, bool)

    def _lay_out_lists(self) -> None:
        """Turn top-k lists into slots, and fill the second pool if there is one."""
        self.topk_slots: Any = None  # like the next two, a tensor in the cases that have one
        self.extra_topk_slots: Any = None
        self.extra_cache: Any = None
        self._extra: tuple[Cache, Placement] | None = None
        for own in self.case.attention.lists:
            case, host = second_pool_of(self.case) if own.prefix else (self.case, self.host)
            name, slots = f"{own.prefix}topk_slots", slots_of(own, host, case.page_size)
            setattr(self, name, slots.to(self.device, non_blocking=True))
            self._feature_tensors.append(name)
            if own.prefix:
                self._extra = (new_cache(case, host.pool_pages, self.device), host)
                self.extra_cache = self._extra[0].pools[0][:, self.layer, :, None]
                self._feature_tensors.append("extra_cache")
                self._store_extra()

    def _in_extra(self, chosen: np.ndarray) -> list[Tensor]:
        """Return the chosen keys' indices, and their pages and slots in the second pool."""
        assert self._extra
        keys, host = np.flatnonzero(chosen), self._extra[1]
        return upload([keys, host.key_page[keys], host.key_slot[keys]], np.int64, self.device)

    def _store_extra(self) -> None:
        if self._extra:
            keys, page, slot = self._in_extra(self._stored_in(1))
            self._extra[0].write(page, slot, bits(self._tokens.k)[keys], bits(self._tokens.v)[keys])

    @property
    def pages(self) -> list[Tensor]:
        """Pointer pages, by page index: [layers, 2, kv_heads, page_size, dim] each."""
        return self.cache.pointer_pages.all if self.cache.pointer_pages else []

    @pages.setter
    def pages(self, pages: list[Tensor]) -> None:
        self.cache.pointer_pages = PointerPages(self.cache.pools[0], pages) if pages else None

    def store(self, keys: np.ndarray | None = None, cache: Cache | None = None) -> None:
        """Write the indexed keys (by default all) to their slots in a cache (by default the batch's)."""
        rows = [self._page, self._slot, bits(self._tokens.k), bits(self._tokens.v)]
        if keys is not None:
            index = to_device(keys, self.device)
            rows = [tensor.index_select(0, index) for tensor in rows]
        (cache or self.cache).write(*rows)

    def inputs(self) -> dict[str, Tensor]:
        """Return all memory that a run is given to read, by name."""
        names = ("K", "V") if self.case.kind == "paged" else ("ckv", "k_pe")
        pools = [memory[self.case.first_page :] for memory in self.cache_memory()]
        found = {f"the {name} cache": pool for name, pool in zip(names, pools, strict=False)}
        found = found if len(pools) > 1 else {"the cache": pools[0]}
        found |= {f"the cache's scales ({place - 1})": pools[place] for place in range(2, len(pools))}
        found |= {"q": self.q} if self.case.kind == "paged" else {"q_nope": self.q_nope, "q_pe": self.q_pe}
        found["the page table"] = self._table
        # Reading k_new or v_new for the first time fills that memory, so it then counts as another input.
        beside = "k_new and v_new" if "_new" in vars(self) else "the K and V beside q"
        found |= {name: getattr(self, name) for name in self._feature_tensors}
        return found if self._beside_q is None else found | {beside: self._beside_q}

    def mask(self, request: int, head: int = 0) -> Tensor:
        """Return booleans [queries, keys]: the keys that each row of a request sees, under all masks."""
        case, request = self.case, range(len(self.case.requests))[request]
        if head or not self._masks:
            return case.attention.request_mask(case.shape, request, self.device, head)
        return self._masks[request].view(case.qo_lens[request], case.kv_lens[request]).clone()

    @property
    def _masks(self) -> tuple[Tensor, ...]:
        """Each request's flat mask under head 0, if they are small: one pass costs less than one for each."""
        if self._masks_of is not self.case:
            self._masks_of, pairs = self.case, [r.queries * r.keys for r in self.case.requests]
            small = len(pairs) > 1 and sum(pairs) <= _MOST_MASKED
            flat = self.case.attention.flat_mask(self.case.shape, self.device) if small else None
            self._flat_masks = () if flat is None else flat.split_with_sizes(pairs)
        return self._flat_masks

    def _lay_out_queries(self, q: Tensor) -> None:
        rows, (_, heads, dim) = len(q) + self.case.q_padding, q.shape
        mla = self.case.kind == "mla"
        self._beside_q: Tensor | None = None  # the rest of a fused QKV projection
        if self.case.q_layout == "padded":
            self.q = self._unused(rows, heads + 1, dim + _ROW_PADDING)[:, :heads, :dim]
        elif self.case.q_layout == "fused" and not mla:
            fused = self._unused(rows, heads * dim + self.kv_heads * (dim + self.v_dim))
            self.q = fused[:, : heads * dim].view(rows, heads, dim)
            self._beside_q = fused[: len(q), heads * dim :] if self.q_dtype == self.dtype else None
        else:
            self.q = self._rows(rows, heads, dim)
        if mla:
            self.q_nope, self.q_pe = self.q[..., : self.v_dim], self.q[..., self.v_dim :]
            if self.case.q_layout == "contiguous":
                self.q_nope, self.q_pe = (self._rows(*x.shape) for x in (self.q_nope, self.q_pe))
        self.set_queries(q)

    def _rows(self, *shape: int) -> Tensor:
        """Allocate a contiguous query buffer. It gets the `unused` pattern only if it has padding rows."""
        if self.case.q_padding:
            return self._unused(*shape)
        return allocate(self.case, shape, self.q_dtype, self.device)

    def _unused(self, *shape: int) -> Tensor:
        tensor = allocate(self.case, shape, self.q_dtype, self.device)
        fill_unused(tensor.view(-1), self.case.unused)
        return tensor

    def set_queries(self, q: Tensor) -> None:
        """Refills the query buffers in place."""
        self.q[: len(q)].copy_(q)
        if self.case.kind == "mla" and self.case.q_layout == "contiguous":
            self.q_nope[: len(q)].copy_(q[..., : self.v_dim])
            self.q_pe[: len(q)].copy_(q[..., self.v_dim :])

    def refill(self, tokens: Tokens) -> None:
        """Put other queries, keys and values into the same memory."""
        self._tokens = tokens.copy()
        self.set_queries(tokens.q)
        self._store_live()
        self._store_extra()
        if self.cache.pointer_pages:
            self.cache.pointer_pages.copy_from_pool()
        if "_new" in vars(self):
            for held, fresh in zip(self._new, self._new_tokens(), strict=True):
                held.copy_(fresh)

    @property
    def out_shape(self) -> tuple[int, int, int]:
        return (self.case.total_queries + self.case.q_padding, self.q_heads, self.v_dim)

    @property
    def k_cache(self) -> Tensor:
        """[pages, page_size, kv_heads, dim], or [pages, kv_heads, page_size, dim] in HND.

        In MLA, ckv and k_pe side by side as one head: a copy if they have a pool each.
        In a packed format, the codes; in MLA, the tokens' bytes [pages, page_size, 1, bytes].
        """
        if self.case.kind == "paged":
            return self._current().halves()[0]
        if self.case.pools == 1:
            return self.cache.pools[0][:, self.layer, :, None]
        return torch.cat(self.cache.halves(), dim=-1)[:, :, None]

    @property
    def v_cache(self) -> Tensor:
        return self._current().halves()[1] if self.case.kind == "paged" else self.ckv[:, :, None]

    @property
    def k_scales(self) -> Tensor | None:
        """A packed K's scales, laid out like `k_cache`: [..., groups], or without that axis if it is 1."""
        return next((part.squeeze(-1) for part in self.k_parts[1:]), None)

    @property
    def v_scales(self) -> Tensor | None:
        return next((part.squeeze(-1) for part in self.v_parts[1:]), None)

    @property
    def k_parts(self) -> list[Tensor]:
        """`k_cache`, and each further tensor that the format's `pack` gives."""
        return [self.k_cache, *self.cache.further_parts()[0]]

    @property
    def v_parts(self) -> list[Tensor]:
        return [self.v_cache, *self.cache.further_parts()[1]] if self.case.kind == "paged" else []

    @property
    def kv_cache(self) -> Tensor | tuple[Tensor, Tensor]:
        """The one pool ([pages, 2, ...]; in MLA [pages, page_size, 576]), or the pair of pools."""
        return self._current().pools[0][:, self.layer] if self.case.pools == 1 else self.cache.halves()

    @property
    def ckv(self) -> Tensor:
        """[pages, page_size, 512]"""
        return self._mla_halves()[0]

    @property
    def k_pe(self) -> Tensor:
        """[pages, page_size, 64]"""
        return self._mla_halves()[1]

    def _mla_halves(self) -> tuple[Tensor, Tensor]:
        if self.case.kind != "mla":
            raise AttributeError("only an MLA batch has ckv and k_pe")
        return self.cache.halves()

    def _current(self) -> Cache:
        """Return the cache. With pointer pages the pool only mirrors them, so it is updated first."""
        if self.cache.pointer_pages:
            self.cache.pointer_pages.copy_to_pool()
        return self.cache

    def cache_memory(self) -> list[Tensor]:
        """Each pool as [pages, elements], with all layers and padding."""
        return self._current().memory

    @cached_property
    def page_pointers(self) -> Tensor:
        """int64: `kv_indices` as the addresses of `pages`."""
        pages = self.cache.pointer_pages
        if pages is None:
            raise IndexError("only a case with pointers has pointer pages")
        return to_device(pages.addresses(self.host.kv_indices), self.device)

    def unpaged(self) -> tuple[Tensor, Tensor]:
        """K and V read back from the cache, [keys, kv_heads, dim]. `cu_seqlens_k` divides them.

        A packed cache is unpacked to float32. A key that a second list names is read from the second pool.
        """
        k, v = (half.contiguous() for half in self.read_back())
        if self._extra:
            keys, page, slot = self._in_extra(named_keys(self.case.attention.lists[1].valid, self.host))
            for whole, part in zip((k, v), self._extra[0].read(page, slot), strict=True):
                bits(whole)[keys] = bits(part)
        return k, v

    def read_back(self) -> tuple[Tensor, Tensor]:
        """Return what the first pool holds at the slots of all keys."""
        return self._current().read(self._page, self._slot)

    def _new_tokens(self) -> tuple[Tensor, Tensor]:
        if self.host.positions.min() < 0:
            raise ValueError("a request with more queries than keys has nothing to append")
        index = to_device(self.host.new_keys(), self.device)
        k, v = (bits(x)[index].view(x.dtype) for x in (self._tokens.k, self._tokens.v))
        cache = self.case.attention.cache
        return cache.decode(k, "k").float().to(self.dtype), cache.decode(v, "v").float().to(self.dtype)

    @cached_property
    def _new(self) -> tuple[Tensor, Tensor]:
        k, v = self._new_tokens()
        if self._beside_q is None:
            return k, v
        fused_k, fused_v = self._beside_q.split([k[0].numel(), v[0].numel()], dim=1)
        return fused_k.view(k.shape).copy_(k), fused_v.view(v.shape).copy_(v)

    @property
    def k_new(self) -> Tensor:
        """[queries, kv_heads, dim], 16 bits: what an append stores. An fp8 cache takes k_new / k_scale."""
        return self._new[0]

    @property
    def v_new(self) -> Tensor:
        return self._new[1]

    @property
    def ckv_new(self) -> Tensor:
        """[queries, 512]"""
        return self.v_new[:, 0].contiguous()

    @property
    def k_pe_new(self) -> Tensor:
        """[queries, 64]"""
        return self.k_new[:, 0, self.v_dim :].contiguous()
