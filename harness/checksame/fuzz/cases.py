"""Strategies for whole cases. They construct only what a contract declares; simplest choices come first."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, cast, get_args

from hypothesis import strategies as st

from checksame.attention import OPTIONAL
from checksame.backends import Contract
from checksame.basics.choices import Between, pick, rarely
from checksame.fuzz.draw.checks import rotation
from checksame.fuzz.draw.choosing import drawing
from checksame.fuzz.draw.extremes import Axis, GiantAxis, axes, wish_for
from checksame.fuzz.draw.layout import draw_extreme_layout, draw_giant_layout, draw_layout
from checksame.fuzz.draw.machine import draw_steps
from checksame.fuzz.draw.space import Space
from checksame.fuzz.draw.specialisation import Specialisation, Wish, draw_specialisation
from checksame.fuzz.limits import Limits
from checksame.problem import Case

EXTREME_ONE_IN = 6
# The kind of batch: an ordinary one, an extreme, or a server's steps without or with graph replays.
Batches = Literal["ordinary", "steps", "graph steps"] | Axis | GiantAxis


@st.composite
def specialisations(
    draw: st.DrawFn,
    *,
    contract: Contract | None = None,
    limits: Limits | None = None,
    options_at_once: int = 2,
    checks: Sequence[str] = rotation(),
) -> Specialisation:
    """What a kernel may compile for, within the contract: dtype, heads, dims, page size and features."""
    space = Space(contract or Contract(), limits or Limits(), options_at_once, checks)
    return draw_specialisation(drawing(draw), space)


@st.composite
def layouts(draw: st.DrawFn, specialisation: Specialisation, batches: Batches | None = None) -> Case:
    """Cases of one specialisation. They differ in lengths, page placement, values and their check.

    By default one in six is an extreme, and the rest are ordinary batches.
    """
    between = drawing(draw)
    if batches is None and rarely(between, EXTREME_ONE_IN):
        batches = pick(between, axes(specialisation.space.contract))
    if batches is None or batches == "ordinary":
        return draw_layout(between, specialisation)
    if batches == "steps" or batches == "graph steps":
        return draw_steps(between, specialisation, graphs=batches == "graph steps")
    if batches in get_args(GiantAxis):
        return draw_giant_layout(between, specialisation, cast(GiantAxis, batches))
    if batches not in get_args(Axis):
        raise ValueError(f"batches={batches!r} is no kind of batch")
    return draw_extreme_layout(between, specialisation, cast(Axis, batches))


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

    Each has a specialisation of its own, and asks for one of `checks`; a very long one may ask for two.
    """
    between, space = drawing(draw), Space(contract or Contract(), limits or Limits(), options_at_once, checks)
    if rarely(between, EXTREME_ONE_IN):
        return draw_extreme(between, space, pick(between, axes(space.contract)))
    return draw_case(between, space)


def draw_case(between: Between, space: Space, options: Sequence[str] = ()) -> Case:
    """Draw a specialisation and an ordinary layout. If `options` names features, it has just those."""
    wish = Wish(features=[kind for kind in OPTIONAL if kind.name in options])
    roomy = replace(space, options_at_once=len(options)) if len(options) > space.options_at_once else space
    return draw_layout(between, draw_specialisation(between, roomy, wish))


def draw_extreme(between: Between, space: Space, axis: Axis) -> Case:
    """Draw a specialisation that leaves room along one axis, and a layout that goes to the limit there."""
    return draw_extreme_layout(
        between, draw_specialisation(between, space, wish_for(axis, space.contract)), axis
    )
