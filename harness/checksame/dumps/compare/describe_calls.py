"""What recomputing attention calls adds to a report, in words."""

from collections import Counter
from collections.abc import Iterator
from itertools import takewhile

from checksame.dumps.compare.results import DiffResult, Divergence
from checksame.dumps.lines import Line


def blame_lines(first: Divergence) -> Iterator[Line]:
    if first.cause:
        yield Line(f"  {first.cause}", "heading")
    sides = dict(zip("AB", first.comparison.recomputed or (None, None), strict=True))
    skipped = [found for found in sides.values() if found and found.standing == "not replayed"]
    if len(skipped) == 2 and skipped[0].cause == skipped[1].cause:
        yield Line(f"  which side is wrong is unknown: {skipped[0].cause}", "warning")
    elif any(sides.values()):
        for side, found in sides.items():
            if found and found.faulty:
                yield from (Line(f"    {side}: {line}") for line in found.lines)
            else:
                yield Line(f"    {side}: {found or 'the inputs of its call were not dumped'}")


def doubt_lines(report: DiffResult) -> Iterator[Line]:
    """Yield a warning if recomputing found a wrong attention call in a pair of tensors that still passed."""
    first = report.first_divergence.comparison if report.first_divergence else None
    earlier = takewhile(lambda item: item is not first, report.comparisons)
    doubted = [item for item in earlier if any(found and found.faulty for found in item.recomputed or ())]
    if doubted:
        sides = zip("AB", doubted[0].recomputed or (), strict=True)
        states = "; ".join(f"{side} is {found}" for side, found in sides if found)
        more = f" (and {len(doubted) - 1:,} more)" if doubted[1:] else ""
        yield Line(
            f"the sides agree at {doubted[0].key}{more}, but {states}; see checksame replay", "warning"
        )


def recomputed_counts(report: DiffResult) -> Iterator[Line]:
    judged = [[item.recomputed[side] for item in report.comparisons if item.recomputed] for side in (0, 1)]
    found = [Counter(j.standing for j in side if j and j.standing != "not replayed") for side in judged]
    if any(found):
        a, b = (", ".join(f"{n:,} {standing}" for standing, n in side.items()) or "none" for side in found)
        yield Line(f"attention calls recomputed in A: {a}; in B: {b}")
