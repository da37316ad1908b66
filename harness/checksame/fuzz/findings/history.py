"""Finds the earlier calls that a failure needs, among those that its worker ran before it."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace

from checksame.problem import Case

_MOST_ALIKE = 8
_MOST_RECENT = 200


def needed_calls(case: Case, history: Sequence[Case], fails: Callable[[Case], bool]) -> Case | None:
    """Find the fewest earlier calls from `history` after which the case fails.

    Return the case with those calls in `after`, or None if no tried calls make it fail. A stale plan comes
    from the call just before, and a stale cache entry from a call with the same shapes. Those calls are tried
    before the longer history.
    """
    calls = [call for each in history for call in (*each.after, replace(each, after=()))]
    places = range(len(calls))
    alike = sorted({call: place for place, call in reversed(list(enumerate(calls))) if call != case}.values())
    alike = sorted(alike, key=lambda place: -_likeness(calls[place], case))[:_MOST_ALIKE]
    recent = places[-_MOST_RECENT:]

    def after(chosen: Sequence[int]) -> Case:
        return replace(case, after=tuple(calls[place] for place in chosen))

    for chosen in dict.fromkeys(map(tuple, (places[-1:], sorted(alike), sorted({*alike, *recent})))):
        if chosen and fails(after(chosen)):
            return after(_fewest(chosen, lambda fewer: fails(after(fewer))))
    return None


def _likeness(call: Case, case: Case) -> int:
    shapes = (len(call.requests), max(call.qo_lens), max(call.kv_lens))
    wanted = (len(case.requests), max(case.qo_lens), max(case.kv_lens))
    same = sum(getattr(call, item.name) == getattr(case, item.name) for item in fields(Case))
    return same + 4 * sum(a == b for a, b in zip(shapes, wanted, strict=True))


def _fewest(items: tuple[int, ...], enough: Callable[[Sequence[int]], bool]) -> tuple[int, ...]:
    """Minimise `items`: remove chunks of halving size, as long as `enough` holds for the rest."""
    run = len(items)
    while run > 1:
        run, start = -(-min(run, len(items)) // 2), 0
        while start < len(items):
            if (rest := items[:start] + items[start + run :]) and enough(rest):
                items = rest
            else:
                start += run
    return items
