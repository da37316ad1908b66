"""`Attention`: everything that decides the exact result of a call, apart from its tensors and lengths."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from checksame.attention.feature import Feature, Keeps, Mistake
from checksame.attention.format import CacheFormat, OutputFormat, QueryFormat
from checksame.attention.key_lists import KeyList
from checksame.attention.mask import Mask
from checksame.attention.places import Places, Rows, Shape
from checksame.attention.registry import REGISTERED
from checksame.attention.score_mod import ScoreMod
from checksame.basics.tensors import offsets, upload

_Kind = TypeVar("_Kind", bound=Feature)
_PAIRS_AT_ONCE = 2**22


@dataclass(frozen=True)
class Attention:
    """softmax(score mods(scale * q . k) over the keys that the masks leave visible) . v"""

    scale: float
    features: tuple[Feature, ...] = ()  # resolved for one shape, in the registry's order

    def _all(self, kind: type[_Kind]) -> list[_Kind]:
        return [feature for feature in self.features if isinstance(feature, kind)]

    @cached_property
    def masks(self) -> list[Mask]:
        return sorted(self._all(Mask), key=lambda mask: mask.stage)

    @cached_property
    def scores(self) -> list[ScoreMod]:
        return self._all(ScoreMod)

    @cached_property
    def cache(self) -> CacheFormat:
        return next(iter(self._all(CacheFormat)), CacheFormat())

    @cached_property
    def query(self) -> QueryFormat:
        return next(iter(self._all(QueryFormat)), QueryFormat())

    @property
    def lists(self) -> tuple[KeyList, ...]:
        """The lists of keys that the queries gather, one set for each pool. Empty for dense attention."""
        return tuple(own for mask in self.masks for own in mask.lists)

    @property
    def gathers(self) -> int:
        """The most keys that a query's lists can name, or 0 for dense attention. This builds no list."""
        return sum(mask.reach for mask in self.masks if type(mask).lists is not Mask.lists)

    @cached_property
    def output(self) -> OutputFormat:
        return next(iter(self._all(OutputFormat)), OutputFormat())

    def settings(self) -> dict[str, Any]:
        """Return the case keys that describe this attention, those of absent features included."""
        off = {key: value for kind in REGISTERED for key, value in kind.off().items()}
        own = {key: value for feature in self.features for key, value in feature.settings().items()}
        return {"sm_scale": self.scale, **off, **own}

    @property
    def lacks_functions(self) -> bool:
        """Whether it names a user's mod without holding it, as in a process without the backend."""
        values = (value for f in self.features if f.from_backend for value in f.settings().values())
        return not all(map(callable, values))

    def lacking(self, wanted: Keeps) -> list[Feature]:
        """List the features that do not keep a property."""
        return [feature for feature in self.features if wanted not in feature.keeps]

    def swapped(self, old: Feature, new: Feature | None) -> "Attention":
        """Return this attention with one feature replaced, or with None removed."""
        features = (new if feature is old else feature for feature in self.features)
        return replace(self, features=tuple(feature for feature in features if feature is not None))

    def mistaken(self, feature: Feature, mistake: Mistake) -> "Attention":
        """Return what a kernel computes that makes one of a feature's mistakes."""
        if mistake.first and mistake.instead:
            return replace(self, features=(mistake.instead, *self.swapped(feature, None).features))
        return self.swapped(feature, mistake.instead)

    def visible(self, places: Places) -> Tensor:
        """Return whether each query sees each key. The head axis is broadcast unless a mask depends on it."""
        shape = np.broadcast_shapes(places.query.shape, places.key.shape)  # torch's imports sympy
        visible = None
        for mask in self.masks:
            if visible is not None:
                own = mask.visible(places)
                visible = visible | own if mask.stage.widens else visible & own
            elif not mask.stage.widens:
                visible = mask.visible(places)
        if visible is None:
            return torch.ones(shape, dtype=torch.bool, device=places.key.device)
        shape = np.broadcast_shapes(shape, visible.shape)
        return visible if visible.shape == shape else visible.expand(shape).contiguous()

    def key_range(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Return for each row a first key, and one past a last, that enclose all that it sees."""
        return _key_range(self.masks, rows)

    @property
    def sees_whole_ranges(self) -> bool:
        """Whether each row sees every key of its `key_range`, so that nothing need be asked of `visible`."""
        return all(m.is_interval for m in self.masks) and not any(mod.may_hide_keys for mod in self.scores)

    @property
    def frees_pages(self) -> bool:
        """Whether a server may free a request's oldest pages, as with a sliding window."""
        return any(mask.frees_pages for mask in self.masks)

    def first_kept_keys(self, shape: Shape) -> np.ndarray:
        """Return for each request the oldest key that a server with a sliding window must still hold."""
        keys = np.array(shape.kv_lens)
        rows = Rows(np.arange(len(keys)), keys - np.array(shape.qo_lens), keys)
        return _key_range([mask for mask in self.masks if mask.frees_pages or mask.stage.widens], rows)[0]

    def request_mask(self, shape: Shape, request: int, device: torch.device, head: int = 0) -> Tensor:
        """Return the booleans [queries, keys] of one request."""
        queries, keys = shape.qo_lens[request], shape.kv_lens[request]
        if not queries * keys:
            return torch.zeros(queries, keys, dtype=torch.bool, device=device)
        parts = torch.arange(queries, device=device).split(max(1, _PAIRS_AT_ONCE // keys))
        return torch.cat([self.visible(Places.in_request(request, queries, keys, p, head)) for p in parts])

    def flat_mask(self, shape: Shape, device: torch.device) -> Tensor:
        """Return every request's booleans [queries, keys], row by row and end to end, under head 0."""
        lengths = [np.array(shape.qo_lens), np.array(shape.kv_lens)]
        starts = offsets(lengths[0] * lengths[1])
        flat = torch.empty(int(starts[-1]), dtype=torch.bool, device=device)
        start, queries, keys = upload([starts, *lengths], np.int64, device)
        for first in range(0, len(flat), _PAIRS_AT_ONCE):
            pair = torch.arange(first, min(first + _PAIRS_AT_ONCE, len(flat)), device=device)
            request = torch.searchsorted(start, pair, right=True) - 1
            m, n, within = queries[request], keys[request], pair - start[request]
            places = Places(request, torch.zeros_like(request), n - m + within // n, within % n, m, n)
            flat[first : first + len(pair)] = self.visible(places)
        return flat

    def arguments(self, shape: Shape, device: torch.device) -> dict[str, Any]:
        """Return what a kernel is told of the features, by the names of a Batch's attributes."""
        arguments = dict(UNUSED_ARGUMENTS)
        built_in = replace(self, features=tuple(f for f in self.features if not f.from_backend))
        for feature in self.features:
            arguments |= feature.given(shape, device, lambda: built_in.flat_mask(shape, device))
        return arguments


UNUSED_ARGUMENTS: Mapping[str, Any] = {key: v for kind in REGISTERED for key, v in kind.unused().items()}


def _key_range(masks: Iterable[Mask], rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    first, end = np.zeros_like(rows.keys), rows.keys
    for mask in masks:
        own_first, own_end = mask.key_range(rows)
        lower, upper = (np.minimum, np.maximum) if mask.stage.widens else (np.maximum, np.minimum)
        first, end = lower(first, own_first), upper(end, own_end)
    return first, end.clip(0)
