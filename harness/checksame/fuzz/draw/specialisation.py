"""Draws a specialisation: the part of a case that a kernel may have to compile for."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from checksame.attention import OPTIONAL, Draw, Feature
from checksame.attention.building import kinds_with
from checksame.attention.format import CacheFormat, OutputFormat, QueryFormat
from checksame.attention.formats.packed import PackedCache
from checksame.backends import Contract
from checksame.basics.choices import Between, draw_length, pick, rarely
from checksame.fuzz.draw import features
from checksame.fuzz.draw.features import Kinds
from checksame.fuzz.draw.heads import STYLES, Style, draw_geometry
from checksame.fuzz.draw.space import Space, declared, kinds, page_sizes
from checksame.models import Layer
from checksame.problem.case import Kind

# Features draw their values for a request of such lengths. Layouts then adapt their lengths to the values.
_TYPICAL_LENGTHS = ((4, 20), (9, 40), (20, 70), (20, 140), (70, 140), (70, 280), (140, 560), (140, 1100))


@dataclass(frozen=True)
class Specialisation:
    """The settings that stay the same while layouts are drawn: dtype, heads, dims, page size and features."""

    space: Space = field(repr=False)
    keys: Mapping[str, Any] = field(hash=False)  # of a Case
    features: tuple[Feature, ...] = ()  # each layout draws their `data_keys` again, unless `keys` has them
    model: str = ""  # the name of the model whose geometry it has, if any
    queries: int = 0  # of every request, if the backend needs them equal

    @property
    def reach(self) -> int:
        """The number of keys from which all its features have an effect."""
        return max((feature.reach for feature in self.features), default=0)

    @property
    def query_reach(self) -> int:
        """The number of queries in a request past which all its features have an effect."""
        return max((feature.query_reach for feature in self.features), default=0)


@dataclass(frozen=True)
class Wish:
    """What a specialisation should have, where the space allows. By default, all is left to chance."""

    style: Style | None = None
    features: Kinds = ()
    causal: bool | None = None
    largest_page: int = 0


def draw_specialisation(between: Between, space: Space, wish: Wish = Wish()) -> Specialisation:
    fixed = {key: pick(between, values) for key, values in space.fixed.items()}
    contract, layer, choices = space.contract, None, features.offered(space.contract)
    insisted = [
        pick(between, some)
        for names in contract.required
        if (some := [k for k in choices if k.name in names])
    ]
    if space.layers:  # exactly this layer; only the formats of its tensors are left to the engine
        layer = pick(between, space.layers)
        fixed = {"causal": True, "sm_scale": None, **layer.settings, **fixed}
        choices = [kind for kind in choices if issubclass(kind, CacheFormat | OutputFormat | QueryFormat)]
    else:
        kind = _draw_kind(between, contract, [*_switched_on(fixed), *insisted], wish.features)
        style = wish.style or pick(between, STYLES)
        if style == "model" and space.models[kind] and not space.heads:
            layer = pick(between, pick(between, space.models[kind]))
            whole = not (fixed or wish.features) and _is_served(layer, space) and rarely(between, 2)
            fixed = {**(layer.settings if whole else layer.geometry), **fixed}
        else:
            fixed = draw_geometry(between, space, kind, style) | fixed
    pinned = (fixed["head_dim"], fixed["v_head_dim"]) if layer or "head_dim" in space.fixed else None
    served = [
        k for k in features.offered(contract, fixed["kind"]) if not pinned or k.mla_dims in (None, pinned)
    ]
    always = kinds_with(contract.own_features)
    served = [k for k in served if features.causal_choices(contract, [k, *always])]
    required = list(_switched_on(fixed))
    for each in insisted:
        if each in served and each not in required and features.causal_choices(contract, [*required, each]):
            required.append(each)
    choices = [k for k in choices if k in served and next(iter(k.off())) not in fixed]
    masks = features.causal_choices(contract, required)
    if (causal := fixed.get("causal", wish.causal if wish.causal in masks else None)) is not None:
        contract = replace(contract, causal=causal, non_causal=not causal)
    at_once = space.options_at_once + (len(required) if space.layers else len(insisted))
    chosen = features.choose_features(between, contract, choices, at_once, required, wish.features)
    for dims in filter(None, (each.mla_dims for each in chosen)):
        fixed |= {"head_dim": dims[0], "v_head_dim": dims[1]}
    if any(issubclass(each, PackedCache) for each in (*chosen, *always)):
        fixed = {"pools": 1 if fixed["kind"] == "mla" else 2, "unaligned": False, **fixed}
    keys = _draw_engine_settings(between, space, fixed, wish.largest_page)
    keys["causal"] = pick(between, features.causal_choices(contract, chosen) or [_needed_causal(chosen)])
    keys |= fixed
    drawn = []
    queries, length = pick(between, _TYPICAL_LENGTHS) if chosen else (1, 1)
    for each in chosen:
        draw = feature_draw(between, space, keys, queries, min(length, space.limits.keys))
        own = {key: fixed[key] for key in each.off() if key in fixed}
        drawn.append(feature := replace(each.draw(draw), **own))
        keys |= {key: value for key, value in feature.settings().items() if key not in each.data_keys}
    found = Specialisation(space, keys, tuple(drawn), layer.name if layer else "")
    return replace(found, queries=_draw_equal_queries(between, found)) if contract.equal_queries else found


def _draw_equal_queries(between: Between, specialisation: Specialisation) -> int:
    """Draw the number of queries for a kernel that takes one for the whole batch, and may compile for it."""
    space = specialisation.space
    most = min(space.limits.usual.queries, space.limits.keys) if space.contract.prefill else 1
    drawn = draw_length(between, min(most, pick(between, (1, 1, 1, 1, 8, 8, 40, most))))
    return min(most, drawn + specialisation.query_reach)


def feature_draw(between: Between, space: Space, keys: Mapping[str, Any], queries: int, length: int) -> Draw:
    """Collect the sizes and settings from which an option, such as a window, picks its random parameters.

    `keys` holds the case's settings by name. `length` is the KV length of the longest request.
    """
    sizes = (keys["q_heads"], keys["head_dim"], keys["page_size"])
    return Draw(
        between,
        min(queries, max(1, length)),
        length,
        *sizes,
        space.contract.no_keys,
        keys,
        space.contract.declares,
    )


def _switched_on(keys: Mapping[str, Any]) -> Kinds:
    return [kind for kind in kinds_with(keys) if kind in OPTIONAL]


def _needed_causal(chosen: Kinds) -> bool:
    return all(kind.needs_causal is not False for kind in chosen)


def _draw_kind(between: Between, contract: Contract, *needs: Kinds) -> Kind:
    """Choose paged attention or MLA, preferring a kind that has the features in `needs`, earliest first."""
    choices = kinds(contract)
    for needed in filter(None, needs):
        served = [kind for kind in set(choices) if {*needed} <= {*features.offered(contract, kind)}]
        choices = [kind for kind in choices if kind in served] or choices
    return pick(between, choices)


def _is_served(layer: Layer, space: Space) -> bool:
    own, contract = _switched_on(layer.settings), space.contract
    masks = [layer.settings.get("causal", True)]
    served = (
        set(own) <= set(features.offered(contract, layer.settings["kind"]))
        and len(own) <= space.options_at_once
    )
    return served and masks[0] in features.causal_choices(contract, own)


def _draw_engine_settings(
    between: Between, space: Space, geometry: Mapping[str, Any], largest_page: int
) -> dict[str, Any]:
    """Draw what an engine chooses, and no model: dtype, page size, the cache's layout and KV splits."""
    contract = space.contract
    sizes = page_sizes(contract, space.limits.page_size)
    if largest_page:
        size = pick(between, [size for size in sizes if size <= largest_page] or [min(sizes)])
    elif contract.page_sizes is None and rarely(between, 10):
        multiple = contract.page_multiple
        size = multiple * between(1, max(1, min(space.limits.page_size, 130) // multiple))
    else:
        size = pick(between, sizes)
    keys = {"dtype": pick(between, list(contract.dtypes)), "page_size": size}
    keys["splits"] = pick(between, (0, 0, 0, 0, 1, 2, 3, 7))
    if geometry["kind"] == "mla":
        return keys
    equal_dims = geometry["head_dim"] == geometry["v_head_dim"]
    if (
        contract.pointers
        and contract.hnd
        and equal_dims
        and geometry.keys().isdisjoint(("layout", "pools"))
        and rarely(between, 10)
    ):
        return keys | {"pointers": True, "layout": "HND"}
    return keys | {"layout": pick(between, declared(contract, nhd="NHD", hnd="HND"))}
