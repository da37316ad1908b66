"""Finds a dump's paged caches and their tables, and reports on the slots that no request holds."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from checksame.dumps import names
from checksame.dumps.dtypes import decode
from checksame.dumps.entries import Call, Dump, DumpProblem, Entry, Paged
from checksame.dumps.options import Options, matches
from checksame.dumps.page_table import Pages, TableError, field_of
from checksame.dumps.read import paging
from checksame.dumps.read.formats import DAMAGE, cause_of
from checksame.dumps.tensors import PIECE, Lazy

_CACHE_NAME = re.compile(r"cache|(?<![a-z])(?:kv_data|kv_buffer|pool|paged|pages)(?![a-z])", re.IGNORECASE)
_PLACEMENT = ("indptr", "indices", "last_page_len", "block_table")  # these may differ between right runs
_QUERY_ROWS = re.compile(r"q|q_nope|q_pe|result(_0)?")
Scope = Call | tuple[int | None, int | None, int | None]  # a logged call, or (step, layer, rank)


@dataclass(frozen=True)
class UnusedSlots:
    count: tuple[int, int]
    with_nan: tuple[int, int]  # or infinity
    differing: int | None  # among those unused on both sides; None where the pools differ in shape or type


def put_in_token_order(dump: Dump, options: Options) -> None:
    """Replaces each paged cache by its live tokens, and its dumped table by the requests' lengths."""
    source = (options.page_table_b if dump.side == "b" else options.page_table_a) or options.page_table
    given = paging.given_table(source) if source else None
    parts: dict[Scope, dict[str, Entry]] = defaultdict(dict)
    for entry in dump.entries:
        if (
            isinstance(entry.value, Lazy)
            and "int" in entry.value.dtype
            and (field := field_of(entry.key.name))
        ):
            parts[entry.call or (entry.key.step, entry.key.layer, entry.key.rank)][field] = entry
    if not parts and not given:
        return
    layouts = {
        e.value.strip("'") for e in dump.entries if isinstance(e.value, str) and "layout" in e.key.name
    }
    lengths: dict[Scope, np.ndarray] = {}
    misfits: list[str] = []
    for entry in _caches(dump, options, given is not None):
        layout = _layout(entry, options, dump, "HND" if "HND" in layouts else "NHD")
        try:
            scope, table = (None, given) if given else _dumped_table(entry, parts)
            if table is None or not isinstance(entry.value, Lazy):
                continue
            entry.value, entry.paged, counts = paging.logical(entry.value, table, layout)
        except DAMAGE as error:
            cause = f"its page table does not fit: {error}" if type(error) is TableError else cause_of(error)
            if given:
                dump.problems.append(DumpProblem(dump.side, entry.file, cause, entry.key))
            else:
                misfits.append(f"{entry.key} in {dump.label} is compared slot by slot, since {cause}")
            continue
        entry.remark = f"live slots compared in logical token order ({layout})"
        if scope is not None:
            lengths[scope] = counts
    dump.notes += misfits[:3]
    _replace_tables(dump, parts, lengths)


def _caches(dump: Dump, options: Options, table_given: bool) -> list[Entry]:
    """Return the entries that are taken for paged caches.

    A cache that the user slices is left out, since a slice refers to the physical page layout.
    """
    tensors = [e for e in dump.entries if isinstance(e.value, Lazy) and len(e.value.shape) >= 3]
    plain = ["kv", *([names.UNNAMED] if "cache" in os.path.basename(os.path.abspath(dump.root)) else [])]
    if options.caches:
        found = [e for e in tensors if any(matches(glob, e.key.name, e.file) for glob in options.caches)]
    else:
        found = [
            e for e in tensors if _CACHE_NAME.search(e.key.name.removeprefix(e.call.name if e.call else ""))
        ]
        found = found or (
            tensors if table_given else [e for e in tensors if names.last_word(e.key.name) in plain]
        )
    return [entry for entry in found if options.slices.get(entry.key.name, entry.file) is None]


def _layout(entry: Entry, options: Options, dump: Dump, dumped: str) -> str:
    if options.kv_layouts:
        return options.kv_layouts[-1 if dump.side == "b" else 0]
    call = entry.call
    arguments = {**(call.constructor.arguments if call.constructor else {}), **call.arguments} if call else {}
    page_size = call.plan.arguments.get("page_size") if call and call.plan else None
    shape = entry.value.shape if isinstance(entry.value, Lazy) else ()
    if len(shape) > 3 and shape[-2] == page_size != shape[-3]:  # the constructor may not have been logged
        return "HND"
    return str(arguments.get("kv_layout", dumped))


def _dumped_table(entry: Entry, parts: dict[Scope, dict[str, Entry]]) -> tuple[Scope | None, Pages | None]:
    """Return the dumped page table that is nearest to a cache, with its scope.

    For a logged call that is the call's or its plan's; otherwise the layer's, the step's or the dump's.
    """
    step, layer, _, rank, _ = entry.key
    nearest_first = [(s, n, r) for s in (step, None) for n in (layer, None) for r in (rank, None)]
    scopes: list[Any] = [entry.call, entry.call.plan] if entry.call else nearest_first
    for scope in scopes:
        if table := Pages.of({field: part.value for field, part in parts.get(scope, {}).items()}):
            return scope, table
    return None, None


def _replace_tables(
    dump: Dump, parts: dict[Scope, dict[str, Entry]], lengths: dict[Scope, np.ndarray]
) -> None:
    dropped = set()
    for scope, counts in lengths.items():
        fields = parts[scope]
        dropped |= {id(fields[field]) for field in _PLACEMENT if field in fields}
        stand_in = fields.get("lengths") or fields["last_page_len"]
        dropped.discard(id(stand_in))
        prefix = stand_in.key.name[: -len(names.last_word(stand_in.key.name))]
        stand_in.key, stand_in.value = stand_in.key._replace(name=f"{prefix}kv_lens"), Lazy.of(counts)
    if lengths:
        dropped |= {id(entry) for entry in dump.entries if names.last_word(entry.key.name) == "page_size"}
    dump.entries = [entry for entry in dump.entries if id(entry) not in dropped]


def drop_padded_rows(dump: Dump) -> None:
    """Cut the per-query tensors of logged calls down to the live rows that their plan's `qo_indptr` gives.

    Under a CUDA graph the other rows are padding, and may hold anything.
    """
    for entry in dump.entries:
        call, value = entry.call, entry.value
        if not call or not call.plan or "qo_indptr" not in call.plan.tensors or not isinstance(value, Lazy):
            continue
        indptr = call.plan.tensors["qo_indptr"].load().numbers().reshape(-1)
        per_token = _QUERY_ROWS.fullmatch(names.last_word(entry.key.name)) or (
            entry.key.name.endswith("result_1") and call.arguments.get("lse_layout", "NH") == "NH"
        )
        if per_token and value.shape and len(indptr) and 0 <= (live := int(indptr[-1])) < value.shape[0]:
            entry.value = _first_rows(value, live)
            nans = not np.isfinite(decode(value.read()[live:], value.dtype)).all()
            entry.remark = f"padded rows of {dump.label} left out" + (
                ", which hold NaN or infinity" if nans else ""
            )


def _first_rows(value: Lazy, count: int) -> Lazy:
    return replace(value, shape=(count, *value.shape[1:]), read=lambda: value.read()[:count])


def unused_slots(a: Paged, b: Paged) -> UnusedSlots:
    (pool_a, free_a), (pool_b, free_b) = a.pool(), b.pool()
    with_nan = [
        sum(
            int((~np.isfinite(decode(slots, pool.dtype))).any(axis=1).sum())
            for slots in _slots(pool.raw, free)
        )
        for pool, free in ((pool_a, free_a), (pool_b, free_b))
    ]
    differing = None
    if pool_a.shape == pool_b.shape and pool_a.dtype == pool_b.dtype:
        both = zip(_slots(pool_a.raw, free_a & free_b), _slots(pool_b.raw, free_a & free_b), strict=True)
        differing = sum(int((x.view(np.uint8) != y.view(np.uint8)).any(axis=1).sum()) for x, y in both)
    return UnusedSlots((int(free_a.sum()), int(free_b.sum())), (with_nan[0], with_nan[1]), differing)


def _slots(pool: np.ndarray, chosen: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the chosen slots of a pool in chunks, each [slots, elements of a slot]."""
    if not pool.size:
        return
    stride = max(PIECE * len(pool) // pool.size, 1)
    for at in range(0, len(pool), stride):
        slots = pool[at : at + stride][chosen[at : at + stride]]
        yield np.ascontiguousarray(slots).reshape(len(slots), pool.size // chosen.size)
