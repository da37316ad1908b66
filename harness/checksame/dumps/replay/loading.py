"""Turns a dumped call into the reference's inputs: validates its page table and gathers its live keys."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from checksame.attention import Shape
from checksame.attention.building import from_arguments
from checksame.attention.stored import without_unlisted
from checksame.backends import Contract
from checksame.basics.tensors import FP8, bits, offsets, ragged, widen
from checksame.dumps.attention import Dumped, InvalidCall, NotReplayable, indexed
from checksame.dumps.dtypes import FLOATS, RAW16, coarser, widened_from
from checksame.dumps.dtypes import FP8 as FP8_TYPES
from checksame.dumps.page_table import Pages
from checksame.dumps.tensors import Tensor
from checksame.errors import CaseError
from checksame.judge.explain import Evidence, Paging
from checksame.judge.lse_conventions import natural_lse
from checksame.page_tables import PageTable, PageTableError, validate
from checksame.problem import Tokens
from checksame.reference import Rounding

_MOST_POOL_ELEMENTS = 2**25  # that hypotheses on other pages and unused slots get to see
_QUERY_TYPES = ("bfloat16", "float16", "float32", "float64")


@dataclass(frozen=True)
class Loaded:
    dumped: Dumped
    evidence: Evidence  # its `out` is zeros where the call never returned
    pages: list[np.ndarray] | None  # each request's live page ids
    poisoned: tuple[int, ...] = ()  # requests whose inputs are not finite; they are all zeros here

    @property
    def is_mla(self) -> bool:
        return self.dumped.v is None

    @property
    def page_size(self) -> int | None:
        return None if self.pages is None else next(iter(self.dumped.k.values())).shape[1]

    def inputs(self) -> dict[str, torch.Tensor]:
        """Return the call's input tensors, by the names that the dump gives them."""
        tokens = self.evidence.tokens
        found: dict[str, torch.Tensor] = {}
        for whole, parts in ((tokens.q, self.dumped.q), (tokens.k, self.dumped.k)):
            found |= dict(
                zip(parts, whole.split([part.shape[-1] for part in parts.values()], -1), strict=True)
            )
        others = {"v": None if self.is_mla else tokens.v, "sinks": tokens.sinks}
        return found | {name: tensor for name, tensor in others.items() if tensor is not None}

    def paging(self) -> Paging | None:
        """Return the call's page layout, or None if it is not paged.

        It includes the whole pool if that is small, or else the range of pages in use if that is, or else no
        pool.
        """
        if self.pages is None or not self.page_size or not isinstance(self.dumped.table, Pages):
            return None
        bare = Paging(self.page_size, [pages.tolist() for pages in self.pages])
        pool, used = next(iter(self.dumped.k.values())), np.concatenate(self.pages)
        ids = np.arange(len(pool.raw)) if self.dumped.table.ids is None else self.dumped.table.ids
        per_page = math.prod(pool.shape[1:-1]) * self.evidence.tokens.k.shape[-1]
        spans = (range(some.min(), some.max() + 1) for some in (ids, used) if len(some))
        span = next((span for span in spans if len(span) * per_page <= _MOST_POOL_ELEMENTS), None)
        if span is None:
            return bare
        kept = np.flatnonzero((ids >= span.start) & (ids < span.stop))
        pools = []
        for part in _keys_and_values(self.dumped, kept, self.evidence.tokens.q.device):
            pools.append(bits(part).new_zeros(len(span), *part.shape[1:]))
            pools[-1][torch.from_numpy(ids[kept] - span.start)] = bits(part)
            pools[-1] = pools[-1].view(part.dtype)
        return replace(bare, k_pool=pools[0], v_pool=pools[1], first_page=span.start)


def load(dumped: Dumped, device: torch.device, precision: str | None = None) -> Loaded:
    """Load a dumped call onto the device, as inputs for the reference.

    `precision` is the type that the call was computed in, if its tensors were saved in a wider one.
    """
    _check_shapes(dumped)
    qo_lens, kv_lens, pages, index = _live_keys(dumped)
    rows = np.s_[: sum(qo_lens)]
    q = _joined(dumped.q.values(), rows, device)
    k, v = _keys_and_values(dumped, index, device)
    shape = (*next(iter(dumped.q.values())).shape[:2], v.shape[-1])
    out = _result("output", dumped.out, shape, device)
    lse = _result("LSE", dumped.lse, shape[:2], device)
    sinks = _result("sinks", dumped.sinks, shape[1:2], device)
    arguments: dict[str, Any] = {
        name: _as_torch(x, device) if isinstance(x, Tensor) else x for name, x in dumped.settings.items()
    }
    arguments["sinks"] = sinks
    if not 0 < arguments.get("sm_scale", 0) < math.inf:
        raise InvalidCall(f"its scale is {arguments.get('sm_scale')}")
    if q.dtype == FP8:
        q, arguments["fp8_query"] = q.half(), True  # which is exact
    try:
        sizes = Shape(
            tuple(qo_lens),
            tuple(kv_lens),
            q.shape[1],
            q.shape[2],
            group=q.shape[1] // k.shape[1],
            v_dim=v.shape[2],
        )
        attention = from_arguments(arguments.pop("sm_scale"), arguments, sizes)
    except CaseError as error:
        raise InvalidCall(str(error)) from error
    except TypeError as error:  # a later release may have recorded it
        raise NotReplayable(str(error)) from error
    convention = Contract(lse_base="2" if dumped.lse_base == "2" else "e", lse_sinks=dumped.lse_sinks)
    evidence = Evidence(
        Tokens(
            q, *without_unlisted(attention, qo_lens, kv_lens, k, v), None if sinks is None else sinks.float()
        ),
        *(qo_lens, kv_lens, attention, _rounding(dumped, k, precision)),
        out=q.new_zeros(len(q), *shape[1:]) if out is None else out[rows],
        lse=None if lse is None else natural_lse(lse[rows], convention, sinks),
    )
    return _without_poison(Loaded(dumped, evidence, pages))


def _check_shapes(dumped: Dumped) -> None:
    queries, keys = list(dumped.q.values()), [*dumped.k.values(), *filter(None, [dumped.v])]
    axes = 4 if isinstance(dumped.table, Pages) else 3
    if not (
        all(q.raw.ndim == 3 and q.shape[:2] == queries[0].shape[:2] for q in queries)
        and all(
            k.raw.ndim == axes and k.shape[:-1] == keys[0].shape[:-1] and all(k.shape[1:-1]) for k in keys
        )
        and all(k.shape[-1] for k in (keys[0], dumped.v or keys[0]))
        and sum(q.shape[-1] for q in queries) == sum(k.shape[-1] for k in dumped.k.values())
        and queries[0].shape[1] % keys[0].shape[-2] == 0
    ):
        shapes = [" and ".join(str(list(tensor.shape)) for tensor in group) for group in (queries, keys)]
        raise NotReplayable("queries of {} do not fit keys and values of {}".format(*shapes))
    for name, tensor in (*dumped.q.items(), ("output", dumped.out)):
        if (
            tensor
            and tensor.dtype not in (*_QUERY_TYPES, RAW16)
            and (tensor.dtype != "float8_e4m3fn" or name == "output")
        ):
            raise NotReplayable(f"the reference does not take a {name} of {tensor.dtype}")
    if odd := [tensor.dtype for tensor in keys if tensor.dtype not in (*FLOATS, RAW16)]:
        raise NotReplayable(f"the reference does not take a cache of {odd[0]}")


def _live_keys(dumped: Dumped) -> tuple[list[int], list[int], list[np.ndarray] | None, object]:
    """Each request's queries, keys and page ids, and the index that gathers the keys."""
    table, cache = dumped.table, next(iter(dumped.k.values()))
    if not isinstance(table, Pages):  # as pages of one slot
        ones = np.minimum(np.diff(table), 1)
        kv_lens = _validated(dumped, Pages(table, np.arange(len(cache.raw)), ones), 1, len(cache.raw))
        return np.diff(dumped.qo_indptr).tolist(), kv_lens.tolist(), None, np.s_[: kv_lens.sum()]
    page_size = cache.shape[1]
    table = _without_spare_pages(table, page_size)
    kv_lens = _validated(dumped, table, page_size, len(cache.raw) if table.ids is None else None)
    used = table.indices[: table.indptr[-1]]
    if table.ids is not None and len(absent := np.setdiff1d(used, table.ids)):
        owner = np.searchsorted(table.indptr, np.argmax(used == absent[0]), side="right") - 1
        raise InvalidCall(f"its page table is faulty: request {owner}: page {absent[0]} is outside the pool")
    kept = used if table.ids is None else np.searchsorted(table.ids, used)
    request, position = ragged(kv_lens)
    index = kept[table.indptr[request] + position // page_size], position % page_size
    return np.diff(dumped.qo_indptr).tolist(), kv_lens.tolist(), np.split(used, table.indptr[1:-1]), index


def _without_spare_pages(table: Pages, page_size: int) -> Pages:
    """Convert a page table with KV lengths into one with last page lengths, dropping the unused pages."""
    if (lengths := table.lengths) is None:
        return table
    held, needed = np.diff(table.indptr), -(-lengths // page_size)
    if len(held) != len(lengths):
        raise InvalidCall(f"its page table has pages for {len(held)} requests and lengths for {len(lengths)}")
    held = np.minimum(held, len(table.indices) - table.indptr[:-1]) * (table.indptr[:-1] >= 0)
    for at in np.flatnonzero((lengths < 0) | (needed > held))[:1]:
        fault = f"request {at} has a length of {lengths[at]}, and {held[at]} pages of {page_size}"
        raise InvalidCall(f"its page table is faulty: {fault}")
    request, entry = ragged(needed)
    last = np.where(lengths > 0, (lengths - 1) % page_size + 1, 0)
    return Pages(offsets(needed), table.indices[table.indptr[request] + entry], last, ids=table.ids)


def _validated(dumped: Dumped, table: Pages, page_size: int, pool_pages: int | None) -> np.ndarray:
    """Validate the call's page table and `qo_indptr`, and return each request's number of keys."""
    arrays = (dumped.qo_indptr, table.indptr, table.indices, np.asarray(table.last_page_len))
    qo_indptr, indptr, indices, last = (torch.tensor(a.clip(-(2**31), 2**31 - 1)).int() for a in arrays)
    try:
        validate(PageTable(qo_indptr, indptr, indices, last, page_size), pool_pages)
    except PageTableError as error:
        raise InvalidCall(f"its page table is faulty: {error}") from error
    if (wanted := dumped.qo_indptr[-1]) > (rows := len(next(iter(dumped.q.values())).raw)):
        raise InvalidCall(f"its qo_indptr ends at {wanted}, and q has {rows} rows")
    if not wanted:
        raise NotReplayable("it has no queries")
    held = np.diff(table.indptr)
    return np.where(held > 0, (held - 1) * page_size + arrays[3], 0)


def _as_torch(tensor: Tensor, device: torch.device) -> torch.Tensor:
    """A copy. fp8 other than e4m3 becomes fp32, which holds it exactly."""
    if tensor.dtype in ("bfloat16", RAW16, "float8_e4m3fn"):
        raw, dtype = tensor.raw, FP8 if tensor.raw.itemsize == 1 else torch.bfloat16
        integers = raw.astype(f"=u{raw.itemsize}", order="C").view(f"i{raw.itemsize}")
        return torch.from_numpy(integers).view(dtype).to(device)
    numbers = tensor.numbers()
    return torch.from_numpy(numbers.astype(numbers.dtype.newbyteorder("="), order="C")).to(device)


def _joined(parts: Iterable[Tensor], index: object, device: torch.device) -> torch.Tensor:
    tensors = [_as_torch(indexed(part, index), device) for part in parts]
    if len({tensor.dtype for tensor in tensors}) > 1:
        return torch.cat([widen(tensor) for tensor in tensors], -1)
    return torch.cat([bits(tensor) for tensor in tensors], -1).view(tensors[0].dtype)


def _keys_and_values(
    dumped: Dumped, index: object, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    k = _joined(dumped.k.values(), index, device)
    if dumped.v is None:
        return k, k[..., : next(iter(dumped.k.values())).shape[-1]]
    return k, _as_torch(indexed(dumped.v, index), device)


def _result(name: str, tensor: Tensor | None, shape: tuple, device: torch.device) -> torch.Tensor | None:
    """Load a dumped output, LSE or sinks tensor, and reshape it to `shape`.

    Engines dump an output with its heads merged, or with extra axes of size 1.
    """
    if tensor is None:
        return None
    if tensor.raw.size != math.prod(shape):
        raise NotReplayable(
            f"its {name} has the shape {list(tensor.shape)}, where {list(shape)} was expected"
        )
    return _as_torch(tensor, device).view(shape)


def _rounding(dumped: Dumped, k: torch.Tensor, precision: str | None) -> Rounding:
    """Return the rounding that the bound allows, from the coarsest type among queries, cache and output.

    fp32 values that were converted from a 16-bit type count as that type.
    """
    dtype = "float32"
    for tensor in (*dumped.q.values(), *dumped.k.values(), *filter(None, [dumped.out])):
        own = "bfloat16" if tensor.dtype == RAW16 else tensor.dtype
        if own in ("float32", "float64"):
            own = widened_from(tensor.flat(0, 4096)) or own
        dtype = coarser(dtype, own if own in _QUERY_TYPES else dtype) or dtype
    rounded_inside = precision in _QUERY_TYPES and coarser(dtype, precision) != dtype
    quantised = (
        k.dtype == FP8 or bool(dumped.settings.get("cache_format")) or dumped.settings.get("v_scale", 1) != 1
    )
    # A kernel that is given its queries in fp8 multiplies in fp8.
    fp8_products = quantised and any(
        own in FP8_TYPES for own in (precision, *(q.dtype for q in dumped.q.values()))
    )
    return Rounding(
        getattr(torch, precision if precision and rounded_inside else dtype),
        "fp8" if fp8_products else "low" if rounded_inside else "fp32",
        quantised=quantised,
    )


def _without_poison(call: Loaded) -> Loaded:
    """Zero the requests whose inputs hold NaN or infinity, and list them as `poisoned`.

    Such a request has no right answer, but the other requests of its batch can still be judged.
    """
    evidence, tokens = call.evidence, call.evidence.tokens
    by_query, by_key = ragged(evidence.qo_lens)[0], ragged(evidence.kv_lens)[0]
    poisoned: set[int] = set()
    for tensor, request in ((tokens.q, by_query), (tokens.k, by_key), (tokens.v, by_key)):
        finite = (tensor.half() if tensor.dtype == FP8 else tensor).isfinite().flatten(1).all(1)
        poisoned |= set(request[~finite.cpu().numpy()].tolist())
    if not poisoned:
        return call
    if poisoned >= set(by_query.tolist()):
        names = [name for name, tensor in call.inputs().items() if not widen(tensor).isfinite().all()]
        raise InvalidCall(f"its inputs already hold NaN or infinity, in {' and '.join(names)}")
    for tensor, request in (
        (tokens.q, by_query),
        (evidence.out, by_query),
        (tokens.k, by_key),
        (tokens.v, by_key),
    ):
        bits(tensor)[torch.from_numpy(np.isin(request, list(poisoned)))] = 0
    return replace(call, evidence=replace(evidence, lse=None), poisoned=tuple(sorted(poisoned)))
