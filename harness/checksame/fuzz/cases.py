"""Strategies for whole cases. They construct only what a contract declares; simplest choices come first."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from hypothesis import strategies as st

from checksame.attention import Draw, Shape
from checksame.backends import Contract
from checksame.basics.choices import Between, draw_length, pick, rarely
from checksame.fuzz import extremes, features, settings
from checksame.fuzz.choosing import drawing
from checksame.fuzz.lengths import draw_requests, fit
from checksame.fuzz.limits import Limits
from checksame.fuzz.settings import Heads
from checksame.problem import Case, Request
from checksame.problem.case import Kind
from checksame.problem.size import flops

# Most faults show in small cases, which cost less.
_PARTS_OF_THE_LIMITS = (16, 16, 16, 16, 16, 16, 16, 8, 8, 4, 2)
EXTREME_ONE_IN = 6
_MOST_HEADS = (8, 16, 16, 16, 32, 32, 64, 128)
_FOR_ANY_KERNEL = (
    *("census", "census", "census", "poison", "poison", "relocate", "relocate", "rerun", "rerun"),
    *("plan-reuse", "twins", "alone", "chunks", "merge", "sums", "sums"),
)
_LONG_SUM = 1000  # keys; a shorter sum seldom drifts past its bound
_COSTLY = ("plan-reuse", "twins", "alone", "chunks", "merge", "serving")


def rotation(abilities: Collection[str] = ("append", "workspace"), gpu: bool = False) -> tuple[str, ...]:
    """List the checks to draw from; repeats make one likelier. `abilities` are those of a BackendInfo."""
    checks = [*_FOR_ANY_KERNEL, *[name for name in ("append", "workspace") if name in abilities] * 2]
    if gpu:
        checks.append("stream")
    if any(name in abilities for name in ("append", "step_metadata", "step_rope")):
        checks += ["serving", "serving"]
    return tuple(checks)


def admits_cases(contract: Contract) -> bool:
    masks = contract.causal or contract.non_causal
    return bool(settings.kinds(contract) and contract.dtypes and settings.page_sizes(contract, 1) and masks)


@dataclass(frozen=True)
class Space:
    """The cases that may be drawn for one backend: its contract, size limits and checks."""

    contract: Contract = field(default_factory=Contract)
    limits: Limits = field(default_factory=Limits)
    options_at_once: int = 2
    checks: Sequence[str] = rotation()

    def __post_init__(self) -> None:
        if not admits_cases(self.contract):
            raise ValueError(f"contract={self.contract} admits no case")


@st.composite
def cases(
    draw: st.DrawFn,
    *,
    contract: Contract | None = None,
    limits: Limits | None = None,
    options_at_once: int = 2,
    checks: Sequence[str] = rotation(),
) -> Case:
    """Cases within the contract (by default an undecorated function's), apart from what it `declines`.

    Each asks for one of `checks`; a very long one may ask for two.
    """
    between, space = drawing(draw), Space(contract or Contract(), limits or Limits(), options_at_once, checks)
    if rarely(between, EXTREME_ONE_IN):
        return draw_extreme(between, space, pick(between, extremes.axes(space.contract)))
    return draw_case(between, space)


def draw_case(between: Between, space: Space, options: Sequence[str] = ()) -> Case:
    """Draw one ordinary case. If `options` names features, it has those and no others."""
    contract, limits = space.contract, space.limits
    kind: Kind = "paged" if options else pick(between, settings.kinds(contract))
    page_size = settings.draw_page_size(between, contract, limits)
    requests = draw_requests(between, contract, limits, page_size)
    part = pick(between, _PARTS_OF_THE_LIMITS)
    most_heads = pick(between, _MOST_HEADS) * (4 if kind == "mla" else 1)
    if not rarely(between, 5):  # the heads give way to the lengths, which then keep their edges
        room, least = _room_for_heads(requests, limits) // part, pick(between, (2, 2, 4, 4, 8))
        most_heads, part = min(most_heads, max(least, room)), part if room >= least else 1
    heads = settings.draw_heads(between, contract, kind, most_heads)
    requests = _fitted(between, requests, heads, page_size, limits, part)
    return _completed(between, space, draw_settings(between, space, heads, page_size, requests, options))


def draw_extreme(between: Between, space: Space, axis: extremes.Axis) -> Case:
    """Draw a case that goes to the limit along one axis."""
    contract, limits = space.contract, space.limits
    windowed = axis in extremes.WINDOWS
    kind: Kind = "paged" if windowed else pick(between, settings.kinds(contract))
    page_size = extremes.draw_page_size(between, axis, contract, limits)
    requests = extremes.draw_requests(between, axis, contract, limits, page_size)
    room = limits.elements // 2 // sum(request.keys for request in requests)
    heads = extremes.draw_heads(between, axis, contract, kind, room)
    requests = _fitted(between, requests, heads, page_size, limits, 1, spare_flops=False)
    fewer = replace(space, options_at_once=max(0, space.options_at_once - windowed))
    case = draw_settings(between, fewer, heads, page_size, requests, causal=extremes.CAUSAL.get(axis))
    if space.options_at_once and windowed:
        width = draw_length(between, max(requests, key=_length).keys // 3 + 1, page_size)
        case = replace(case, window_left=width - 1)
    case = _completed(between, space, case)
    needed = [name for name in extremes.needed_checks(axis, case) if name in space.checks]
    needed = [name for name in needed if _has_work(name, case)]
    return replace(case, checks=tuple(needed)) if needed and case.checks else case


def _completed(between: Between, space: Space, case: Case) -> Case:
    """Add what depends on the rest of the case: freed pages, a check, high page ids and a serving step."""
    contract, limits = space.contract, space.limits
    case = replace(
        case, freed_pages=contract.freed_pages and case.attention.frees_pages and rarely(between, 2)
    )
    useful = [name for name in space.checks if _has_work(name, case)]
    if max(case.kv_lens) <= _LONG_SUM:
        useful = [name for name in useful if name != "sums"] or useful
    if flops(case) > limits.flops / 8:  # each of those would cost as much again, or more
        useful = [name for name in useful if name not in _COSTLY] or useful
    case = replace(case, checks=(pick(between, useful),)) if useful else case
    case = settings.with_high_pages(between, case, limits)
    return settings.with_serving(between, case) if "serving" in case.checks else case


def draw_settings(
    between: Between,
    space: Space,
    heads: Heads,
    page_size: int,
    requests: tuple[Request, ...],
    options: Sequence[str] = (),
    causal: bool | None = None,
) -> Case:
    """Draw the features, the memory layout and the values for some requests and heads."""
    contract, dim, longest = space.contract, heads["head_dim"], max(requests, key=_length)
    shape = Shape(tuple(r.queries for r in requests), tuple(r.keys for r in requests), heads["q_heads"], dim)
    allowed = contract if causal is None else replace(contract, causal=causal, non_causal=not causal)
    kinds = features.named_features(options, shape)
    if heads["kind"] == "paged" and not options:
        kinds = features.choose_features(between, allowed, space.options_at_once, shape, longest.queries)
    draw = Draw(between, longest.queries, longest.keys, heads["q_heads"], dim, page_size, contract.no_keys)
    keys = {key: value for kind in kinds for key, value in kind.draw(draw).settings().items()}
    memory = settings.draw_memory(between, contract, heads["kind"], dim == heads["v_head_dim"])
    telling = [pattern for kind in kinds for pattern in kind.telling_values]
    arithmetic = settings.draw_arithmetic(between, contract, longest.keys, page_size, telling)
    if arithmetic["causal"] not in features.causal_choices(allowed, kinds):
        arithmetic["causal"] = not arithmetic["causal"]
    return Case(requests, page_size=page_size, **heads, **memory, **arithmetic, **keys)


def _length(request: Request) -> tuple[bool, int]:
    return request.queries > 0, request.keys


def _room_for_heads(requests: Sequence[Request], limits: Limits) -> int:
    """Return how many query heads fit the limits, assuming 128 channels and groups of 2."""
    by_flops = limits.flops / (512 * max(1, sum(r.queries * r.keys for r in requests)))
    by_keys = 2 * limits.elements / (128 * max(1, sum(r.keys for r in requests)))
    by_queries = limits.elements / 4 / (128 * sum(r.queries for r in requests))
    return int(min(by_flops, by_keys, by_queries))


def _fitted(
    between: Between,
    requests: tuple[Request, ...],
    heads: Heads,
    page_size: int,
    limits: Limits,
    part: int,
    spare_flops: bool = True,
) -> tuple[Request, ...]:
    q_heads, kv_heads, dim = heads["q_heads"], heads["kv_heads"], heads["head_dim"]
    # Each request takes a whole page, however short it is.
    most = requests[: max(8, 2 * limits.elements // (page_size * kv_heads * dim))]
    return fit(
        most if any(request.queries for request in most) else requests,
        pairs=limits.flops
        / max(part, pick(between, (4, 4, 2, 1)) * spare_flops)
        / (2 * q_heads * (dim + heads["v_head_dim"])),
        keys=limits.elements // part // (kv_heads * dim),
        queries=max(4, limits.elements // 4 // part // (q_heads * dim)),
        keep_keys=rarely(between, 2),
    )


def _has_work(check: str, case: Case) -> bool:
    match check:
        case "alone":
            return len(case.requests) > 1
        case "chunks":
            return "prefill" in case.features
        case "serving":
            return all(r.queries <= r.keys for r in case.requests)
        case "census":
            return case.values != "tally"
    return True
