"""Top-k MLA: each query token has a list of keys, shared by its heads, and sees those alone.

A list is in any order, may hold -1 anywhere, and counts only up to its length. A key that is listed twice
counts twice. The kernel applies no causal mask; in a causal case the lists name no later key.
DeepSeek V4 has a second list under the same softmax, whose keys lie in a second pool.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import compress
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from checksame.attention.feature import Draw, Keeps, Mistake
from checksame.attention.key_lists import KeyList, Style, extents, generate, some_of, token_hashes
from checksame.attention.mask import MASK_KEEPS, PATTERN, Mask
from checksame.attention.masks.top_k_mistakes import Lists, Misread, misreadings
from checksame.attention.per_request import carried_over
from checksame.attention.places import Places, Rows, Shape
from checksame.basics.choices import below, pick, rarely
from checksame.basics.tensors import offsets, to_device
from checksame.errors import CaseError, require

Entries = Style | tuple[tuple[int, ...], ...]  # a style to generate, or each token's list
Lens = bool | tuple[int, ...]  # True: generated, with stale entries past them; False: every entry counts

# For each pool: the prefix of its attributes in a Batch, and its keys for width, lists and lengths.
_POOLS = (("", "top_k", "topk_lists", "topk_lens"), ("extra_", "extra_top_k", "extra_lists", "extra_lens"))
_RATIO = 4  # with a second pool, generated lists find every fourth key there, like V4's compressed entries
_MOST_WIDTH = 2**20
_STYLES: tuple[Style, ...] = ("random", "random", "holes", "holes", "holes", "short", "newest")


@dataclass(frozen=True)
class TopK(Mask):
    top_k: int = 0
    topk_lists: Entries = "random"
    topk_lens: Lens = False
    extra_top_k: int = 0
    extra_lists: Entries = "random"
    extra_lens: Lens = False
    extra_page_size: int = 0  # 0: that of the first pool
    shape: Shape | None = field(default=None, kw_only=True, repr=False)
    misread: Misread | None = field(default=None, kw_only=True, repr=False)

    name = "top_k"
    title = "the lists"
    example: ClassVar = {
        **{"kind": "mla", "top_k": 70, "topk_lists": "holes", "topk_lens": True},
        **{"extra_top_k": 5, "extra_lens": True, "extra_page_size": 2},
    }
    keeps = MASK_KEEPS | {Keeps.LONG_SUMS}
    kinds = ("mla",)
    in_mla = True
    in_serving = False
    family = PATTERN
    excludes = ("window", "window_right")
    more_flags = ("extra_pool", "repeated_keys")  # a kernel that turns lists into a mask counts a key once
    data_keys = ("topk_lists", "topk_lens", "extra_lists", "extra_lens")

    @property
    def flags(self) -> tuple[str, ...]:
        repeats = any(entries == "repeats" for _, _, entries, _ in self._pools())
        return (self.name, *compress(self.more_flags, (self.extra_top_k, repeats)))

    def _pools(self) -> Iterator[tuple[str, int, Any, Any]]:
        """Yield the prefix, the width, the lists and the lengths of each pool in use."""
        for prefix, *keys in _POOLS:
            width, entries, lens = (getattr(self, key) for key in keys)
            if width:
                yield prefix, width, entries, lens

    # The feature in a case

    @classmethod
    def convert(cls, key: str, value: Any) -> Any:
        """Take an array of integers without checking each of its millions of entries."""
        if isinstance(value, np.ndarray) and value.dtype.kind == "i" and value.ndim == 2:
            return tuple(map(tuple, value.tolist()))
        return super().convert(key, value)

    def check(self, shape: Shape) -> None:
        rows = Rows.of(shape.qo_lens, shape.kv_lens)
        for key in ("top_k", "extra_top_k", "extra_page_size"):
            require(
                0 <= getattr(self, key) <= _MOST_WIDTH, f"{key} must be 0 to 2^20, not {getattr(self, key)}"
            )
        for key in ("extra_lists", "extra_lens", "extra_page_size"):
            require(self.extra_top_k or getattr(self, key) == self.off()[key], f"{key} needs extra_top_k")
        for (_, width, entries, lens), (_, _, lists_key, lens_key) in zip(
            self._pools(), _POOLS, strict=False
        ):
            if isinstance(lens, tuple):
                fits = len(lens) == len(rows.query) and all(0 <= n <= width for n in lens)
                require(fits, f"{lens_key} must give each of the {len(rows.query)} queries 0 to {width}")
            if isinstance(entries, tuple):
                fits = len(entries) == len(rows.query) and all(len(own) <= width for own in entries)
                require(
                    fits, f"{lists_key} must give each of the {len(rows.query)} queries at most {width} keys"
                )
                listed = _padded(entries, width)
                for token, place in np.argwhere((listed < -1) | (listed >= _choices(rows, shape)[:, None]))[
                    :1
                ]:
                    raise CaseError(
                        f"in {lists_key}, query {token} names key {listed[token, place]}; it has "
                        f"{_choices(rows, shape)[token]} keys to choose from, and -1 stands for none"
                    )

    def resolve(self, shape: Shape) -> "TopK":
        return replace(self, shape=shape)

    def fit(self, old: Shape, new: Shape) -> "TopK":
        """Give each query the list of the old query at its position, or else of the nearest one."""
        starts, rows = offsets(old.qo_lens).tolist(), Rows.of(new.qo_lens, new.kv_lens)
        first, queries, keys = np.array(carried_over(starts[:-1], old, new)).T[:, rows.request]
        token = (first + (rows.query - keys + queries).clip(0, queries - 1)).clip(0, starts[-1] - 1)
        fitted: dict[str, Any] = {}
        for (_, width, entries, lens), (_, _, lists_key, lens_key) in zip(
            self._pools(), _POOLS, strict=False
        ):
            if isinstance(entries, tuple):
                listed = _padded(entries, width)[token]
                fitted[lists_key] = self.convert(
                    lists_key, np.where(listed < _choices(rows, new)[:, None], listed, -1)
                )
            if isinstance(lens, tuple):
                fitted[lens_key] = tuple(lens[at] for at in token)
        return replace(self, **fitted)

    # The feature in a batch

    @classmethod
    def unused(cls) -> Mapping[str, Any]:
        return {f"{prefix}topk_{name}": None for prefix, *_ in _POOLS for name in ("indices", "lens")}

    def given(self, shape: Shape, device: torch.device, flat_mask: Callable[[], Tensor]) -> Mapping[str, Any]:
        return {
            f"{own.prefix}topk_{name}": to_device(array.astype(np.int32), device)
            for own in self.lists
            for name, array in (("indices", own.entries), ("lens", own.lens))
        }

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], shape: Shape) -> Mapping[str, Any]:
        """Turn a kernel's top-k indices and lengths into case keys.

        Entries past a list's length may hold anything; those that are no valid key index become -1.
        """
        rows, keys = Rows.of(shape.qo_lens, shape.kv_lens), dict[str, Any](causal=False)
        for prefix, width_key, lists_key, lens_key in _POOLS:
            name, lens_name = f"{prefix}topk_indices", f"{prefix}topk_lens"
            if name not in arguments:
                require(lens_name not in arguments, f"{lens_name} needs {name}")
                continue
            entries = integer_array(name, arguments[name], (len(rows.query), None))
            keys[width_key] = width = entries.shape[1]
            if lens_name in arguments:
                keys[lens_key] = lens = integer_array(lens_name, arguments[lens_name], (len(entries),))
                stray = (np.arange(width) >= lens[:, None]) & (
                    (entries < 0) | (entries >= rows.keys[:, None])
                )
                entries = np.where(stray, -1, entries)
            keys[lists_key] = entries
        return keys

    # The feature in the reference

    @property
    def lists(self) -> Lists:
        return _lists(self)

    @property
    def reach(self) -> int:
        return self.top_k + self.extra_top_k

    def arrays(self) -> tuple[np.ndarray, ...]:
        """Return each request's first token, and token * 2^32 + key for every entry, sorted."""
        assert self.shape
        valid = np.concatenate([own.valid for own in self.lists], axis=1)
        pairs = ((np.arange(len(valid))[:, None] << 32) + valid)[valid >= 0]
        return offsets(self.shape.qo_lens), np.append(np.sort(pairs), 2**62)

    def visible(self, places: Places) -> Tensor:
        start, pairs = self.tables(places.key.device)
        token = start[places.request] + places.row.clamp(min=0).minimum(places.queries - 1)
        asked = ((token << 32) + places.key).contiguous()
        return pairs[torch.searchsorted(pairs, asked)] == asked

    # The feature in the fuzzer and in explanations

    @classmethod
    def draw(cls, draw: Draw) -> "TopK":
        styles: tuple[Style, ...] = (*_STYLES, "repeats") if draw.declares("repeated_keys") else _STYLES

        def pool(widths: tuple[int, ...]) -> tuple[int, Style, bool]:
            most = max(widths) if rarely(draw.between, 2) else max(128, draw.keys)
            fitting = [width for width in widths if width <= most]
            return pick(draw.between, fitting), pick(draw.between, styles), rarely(draw.between, 3)

        first = pool((64, 128, 128, 1, 7, 33, 100, 192, 256, 512, 2048, 2048, 2176, 4096))
        second = draw.earlier.get("extra_top_k")  # known when only the lists are drawn again
        if not (draw.declares("extra_pool") and rarely(draw.between, 2) if second is None else second):
            return cls(*first)
        return cls(*first, *pool((64, 128, 5, 40, 512, 1024)), pick(draw.between, (0, 2, 16, 64)))

    def simpler(self, shape: Shape) -> Iterator["TopK"]:
        if self.extra_top_k:
            yield TopK(self.top_k, self.topk_lists, self.topk_lens)
            yield replace(self, extra_page_size=0)
        for (_, width, entries, lens), (_, width_key, lists_key, lens_key) in zip(
            self._pools(), _POOLS, strict=False
        ):
            edits: list[dict[str, Any]] = [{lens_key: False}]
            if isinstance(entries, str):
                edits += [{lists_key: style} for style in ("random", "short")[: _STYLE_RANKS[entries]]]
                edits += [{width_key: less} for less in below(width, 1) if not isinstance(lens, tuple)]
            yield from (other for edit in edits if (other := replace(self, **edit)) != self)

    def mistakes(self, scale: float) -> Iterator[Mistake]:
        for name, summary, misread in misreadings(bool(self.extra_top_k)):
            yield Mistake(name, summary, replace(self, misread=misread))
        yield from super().mistakes(scale)


_STYLE_RANKS = {"random": 0, "newest": 1, "short": 1, "repeats": 1, "holes": 2}  # how many styles are plainer


def integer_array(name: str, value: Any, shape: tuple[int | None, ...]) -> np.ndarray:
    """Bring an argument to the host, if it holds integers of this shape. None stands for any size."""
    tensor = torch.as_tensor(value)
    require(
        tensor.dtype in (torch.int32, torch.int64), f"{name} is {tensor.dtype}; it must be int32 or int64"
    )
    fits = tensor.ndim == len(shape) and all(
        n in (None, size) for n, size in zip(shape, tensor.shape, strict=True)
    )
    wanted = ", ".join("top_k" if n is None else str(n) for n in shape)
    require(
        fits, f"{name} has the shape {list(tensor.shape)}; expected [{wanted}], with a row for each query"
    )
    return tensor.cpu().numpy().astype(np.int64)


def _choices(rows: Rows, shape: Shape) -> np.ndarray:
    """Return how many keys, from the first, each query's list may name."""
    return (rows.query + 1).clip(0) if shape.causal else rows.keys


def _padded(entries: tuple[tuple[int, ...], ...], width: int) -> np.ndarray:
    return np.array([own + (-1,) * (width - len(own)) for own in entries], np.int64)


@lru_cache(maxsize=8)
def _lists(feature: TopK) -> Lists:
    """Work out the lists. Generated ones follow from the seed and each query's request id and position."""
    shape = feature.shape
    assert shape
    if feature.misread:
        return feature.misread(replace(feature, misread=None).lists, shape)
    rows, found = Rows.of(shape.qo_lens, shape.kv_lens), []
    ids, choices = np.array([r[0] for r in shape.requests])[rows.request], _choices(rows, shape)
    for prefix, width, entries, lens in feature._pools():
        hashes = [token_hashes(shape.seed, prefix + label, ids, rows.query) for label in ("lists", "lens")]
        if not isinstance(entries, str):
            entries = _padded(entries, width)
        elif prefix:
            entries = (generate(entries, width, choices // _RATIO, hashes[0]) * _RATIO + _RATIO - 1).clip(-1)  # type: ignore[arg-type]
        elif feature.extra_top_k:
            entries = generate(entries, width, choices - choices // _RATIO, hashes[0])  # type: ignore[arg-type]
            entries += entries.clip(0) // (_RATIO - 1)
        else:
            entries = generate(entries, width, choices, hashes[0])  # type: ignore[arg-type]
        if isinstance(lens, bool):
            lens = some_of(extents(entries), hashes[1]) if lens else extents(entries)
        found.append(KeyList(prefix, entries, np.array(lens)))
    return tuple(found)
