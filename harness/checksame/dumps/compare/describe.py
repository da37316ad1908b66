"""A diff's report in words. It opens with the one line to act on."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from checksame.dumps.compare.describe_calls import blame_lines, doubt_lines, recomputed_counts
from checksame.dumps.compare.layer_map import drift_line, map_lines
from checksame.dumps.compare.results import Comparison, Details, DiffResult, Divergence
from checksame.dumps.entries import Key
from checksame.dumps.lines import Line, percent, saved_line, spelled_out
from checksame.dumps.names import role
from checksame.dumps.pair.mapping import template_of
from checksame.dumps.pair.pairing import Missing

_LISTED = 10
_WORDS = {
    "identical": "identical",
    "rounding": "within rounding",
    "drifted": "drifted",
    "diverged": "diverged",
}


def lines(report: DiffResult) -> list[Line]:
    sections = [
        [Line(headline(report), report.verdict), *_findings(report)],
        [*map(Line, map_lines(report)), *map(Line, filter(None, [drift_line(report)]))],
        list(_other_tensors(report)),
        list(_mapping(report)),
        list(_gaps(report)),
        list(_totals(report)),
    ]
    spaced = [line for section in sections if section for line in (Line(""), *section)][1:]
    return spelled_out(spaced)


def opening_and_rest(report: DiffResult) -> tuple[list[Line], list[Line]]:
    """Return the report's lines in two parts: those under the headline, and those after the layer map."""
    rest = [*_other_tensors(report), *_mapping(report), *_gaps(report), *_totals(report)]
    return spelled_out(list(_findings(report))), spelled_out(rest)


def headline(report: DiffResult) -> str:
    first, count = report.first_divergence, len(report.comparisons)
    if report.verdict == "error":
        return f"ERROR {error_of(report)}"
    if first:
        return f"FAIL first divergence at {first.comparison.key}"
    if report.verdict == "fail":
        lost = report.missing[0]
        others = f", and {len(report.missing) - 1:,} more on one side only" if report.missing[1:] else ""
        return f"FAIL {lost.key} is only in {lost.only_in.upper()}{others}"
    worst = next(status for status, found in reversed(report.counts.items()) if found)
    state = {"identical": "identical", "rounding": "the same within rounding"}.get(
        worst, "the same up to drift"
    )
    if any(item.tolerance for item in report.comparisons):
        state = "within tolerance"
    suspects = f"; suspects: {len(report.suspects)}" if report.suspects else ""
    share = (
        f" ({math.floor(100 * report.share_compared)}% of all tensors)" if report.share_compared < 1 else ""
    )
    verdict = "PASS in part:" if report.caveats else "PASS"
    caveats = "".join(f"; {caveat}" for caveat in report.caveats)
    return f"{verdict} {count:,} {'pair is' if count == 1 else 'pairs are'} {state}{share}{caveats}{suspects}"


def error_of(report: DiffResult) -> str:
    if report.problems:
        problem, more = report.problems[0], len(report.problems) - 1
        return f"{_file(problem.side, problem.file)}: {problem.cause}" + (
            f" (and {more:,} more)" if more else ""
        )
    if empty := [dump.root for dump in (report.a, report.b) if not dump.entries]:
        return f"nothing was compared: {empty[0]} holds no tensor files"
    if report.vacuous:
        return report.vacuous
    if report.comparisons:
        return "nothing was compared: the pairs hold no numbers"
    if report.missing:
        return "nothing was compared: no tensor is on both sides (see --pattern, --rename and --step-offset)"
    return "nothing was compared: the options leave no tensor"


def _file(side: str | None, file: str) -> str:
    return f"{file} in {'the baseline' if side == 'baseline' else side.upper()}" if side else file


def _findings(report: DiffResult) -> Iterator[Line]:
    if first := report.first_divergence:
        if report.verdict == "error":
            yield Line(f"among the rest, first divergence at {first.comparison.key}", "fail")
        yield from blame_lines(first)
        yield from tensor_lines(first.comparison)
        yield Line(f"  {_inputs(first)}")
        if unpaired := _unpaired_before(report, first.comparison.key):
            yield Line(
                f"  the fault may lie earlier, since B has no counterpart of {', '.join(unpaired[:4])}"
            )
        files = first.comparison.pair.a.file, first.comparison.pair.b.file
        yield Line(
            f"  file: {files[0]}" if files[0] == files[1] else "  files: {} and {}".format(*files), "aside"
        )
        yield from (Line(f"  {saved_line(saved)}") for saved in first.saved)
    yield from doubt_lines(report)
    yield from _first_nans(report)
    if fork := report.fork:
        ids = f": {fork.details.a} in A, {fork.details.b} in B" if fork.details else ""
        yield Line(f"token ids fork at {fork.key}{ids}; what follows is set aside", "warning")
    yield from _near_ties(report)
    yield from _unused_slots(report)


def _near_ties(report: DiffResult) -> Iterator[Line]:
    """Describe token forks with their margins, and the expert flips that are no fault."""
    for fork in [fork for fork in report.token_forks if fork.margins][:_LISTED]:
        assert fork.margins
        where = f"request {fork.request} forks at position {fork.position}"
        chosen = "token {} in A, {} in B, by logit margins of {:.3g} and {:.3g}".format(
            *fork.ids, *fork.margins
        )
        kind = "a near tie, so its later tokens are set aside" if fork.near_tie else "no near tie"
        yield Line(f"{where}: {chosen}: {kind}", "warning")
    if flips := report.expert_flips:
        yield Line(
            f"{len(flips):,} expert flips at near ties are no fault; the rows they reach get wider limits",
            "warning",
        )
    for flip in flips[:3]:
        unknown = "; the dump does not show the margin" if flip.margin is None else ""
        yield Line(f"  {Key(flip.step, flip.layer, str(flip))}{unknown}", "aside")


def _mapping(report: DiffResult) -> Iterator[Line]:
    if report.mapping:
        yield Line("mapping, A = B (--save-mapping FILE writes it, and --mapping FILE reads it):")
    for text in (link.line for link in report.mapping[: 5 * _LISTED]):
        yield Line(f"  {text}" if len(text) < 200 else f"  {text[:200]}...", "aside")


def _first_nans(report: DiffResult) -> Iterator[Line]:
    """Yield warnings of the first NaN, and of the first NaN or infinity that only one dump has.

    The two are reported apart, since both dumps may hold harmless NaN, as in padding.
    """
    if not (first := report.first_nan):
        return
    sides = "both A and B" if all(first.nans) else "A" if first.nans[0] else "B"
    counts = "{:,} in A, {:,} in B".format(*first.nans)
    where = f"{first.key}, element {first.first_nan}"
    yield Line(f"NaN first appears in {sides} at {where} ({counts})", "warning")
    new = next((item for item in report.comparisons if item.reason == "non-finite"), None)
    if new and new is not first:
        yield Line(f"NaN or infinity on one side only first appears at {new.key}", "warning")


def _unpaired_before(report: DiffResult, key: Key) -> list[str]:
    """Return the names of A's tensors that come before this one in its layer, and were not compared."""
    in_layer = (lost.key for lost in report.missing if lost.only_in == "a" and lost.key[:2] == key[:2])
    earlier = (own.name for own in in_layer if own.layer is not None and role(own.name) < role(key.name))
    return sorted(earlier, key=role)


def _inputs(first: Divergence) -> str:
    if first.inputs_agreed is False:
        return "this is an input: the runs parted before it was used"
    if not first.inputs:
        return "no input of it was dumped, so whether the inputs agreed is unknown"
    states = []
    for item in first.inputs[-4:]:
        name = item.key.name if item.key.layer == first.layer else f"{item.key._replace(step=None)}"
        name = name.removeprefix(f"{item.pair.a.call.name}.") if item.pair.a.call else name
        state = "suspect" if item.suspect else _WORDS[item.status]
        states.append(f"{name} {state}" + (f" ({percent(item.error)})" if item.error else ""))
    return f"its inputs still agreed: {'; '.join(states)}"


def tensor_lines(item: Comparison) -> Iterator[Line]:
    if item.message:
        yield Line(f"  {item.message}")
    if not (found := item.details):
        return
    row = f"worst row {found.row}, " if found.row else ""
    values = f"A {_number(found.a)}, B {_number(found.b)}"
    yield Line(f"  {row}element {found.element} of {found.shape}: {values}" if found.shape else f"  {values}")
    for side, place in found.cache.items():
        yield Line(
            "  in {}: request {request}, token {token}, page {page}, slot {slot}".format(
                side.upper(), **place
            )
        )
    yield Line(f"  {_figures(found)}")
    counts = f"{found.differing:,} of {found.elements:,} elements differ"
    if item.reason != "recomputed":
        counts = (
            f"mismatches: {found.mismatches:,} in {found.failing_rows:,} of {found.rows:,} rows; {counts}"
        )
    lacking = "; not finite: {:,} in A, {:,} in B".format(*found.non_finite) if any(found.non_finite) else ""
    yield Line(f"  {counts}{lacking}")
    yield from (Line(f"  pattern: {pattern}") for pattern in found.patterns)


def _number(value: Any) -> str:
    return f"{value:.9g}" if isinstance(value, float) and value == float(f"{value:.9g}") else str(value)


def _figures(found: Details) -> str:
    figures = [f"max abs {found.max_abs:.3g}", f"max rel {found.max_rel:.3g}"]
    figures += [] if found.max_ulps is None else [f"{found.max_ulps:,.0f} ULPs"]
    figures += [
        f"rel L2 {found.rel_l2:.3g}",
        *([] if found.cosine is None else [f"cosine {found.cosine:.6f}"]),
    ]
    return ", ".join(figures)


def _unused_slots(report: DiffResult) -> Iterator[Line]:
    found = [(item.key, item.unused) for item in report.comparisons if item.unused]
    if differing := [(key, slots.differing) for key, slots in found if slots.differing]:
        total = sum(count for _, count in differing)
        yield Line(
            f"unused cache slots that differ, which is no failure: {total:,}, first at {differing[0][0]}",
            "aside",
        )
    if poisoned := [(key, slots.with_nan) for key, slots in found if any(slots.with_nan)]:
        counts = "{:,} in A, {:,} in B".format(*(sum(nans[side] for _, nans in poisoned) for side in (0, 1)))
        harm = "harmless unless a kernel reads them"
        yield Line(
            f"unused cache slots hold NaN or infinity ({counts}), first at {poisoned[0][0]}; {harm}",
            "warning",
        )


def _other_tensors(report: DiffResult) -> Iterator[Line]:
    later = [item for item in report.comparisons if item.status == "diverged"][1:]
    shown = later[: max(report.options.details - 1, 0)]
    for item in shown:
        yield Line(f"also diverged: {item.key}", "heading")
        yield from tensor_lines(item)
    if later[len(shown) :]:
        yield Line(f"and {len(later) - len(shown):,} more diverged (see --details and --json)")
    first = report.first_divergence.comparison if report.first_divergence else None
    end = next((at for at, item in enumerate(report.comparisons) if item is first), None)
    suspects = [item for item in report.comparisons[:end] if item.suspect]  # later ones follow from the fault
    for item in suspects[:_LISTED]:
        if item.allowance and item.error:
            figures = f"{percent(item.error)}, against a limit of {percent(item.allowance.limit)}"
            figures += ", but as the tail of many rows' drift" if item.error > item.allowance.limit else ""
            yield Line(f"suspect: {item.key}: a row is off by {figures}", "warning")
            yield from tensor_lines(item)
    if suspects[_LISTED:]:
        yield Line(f"and {len(suspects) - _LISTED:,} more suspects")


def _gaps(report: DiffResult) -> Iterator[Line]:
    for problem in report.problems[: 5 * _LISTED]:
        yield Line(f"not compared: {_file(problem.side, problem.file)}: {problem.cause}", "error")
    if report.problems[5 * _LISTED :]:
        yield Line(f"and {len(report.problems) - 5 * _LISTED:,} more not compared (--json lists all)")
    for side in "ab":
        missing = [lost for lost in report.missing if lost.only_in == side]
        kinds: dict[object, list[Missing]] = defaultdict(list)  # if many, a line serves all layers and steps
        for lost in missing:
            kinds[template_of(lost.key.name, lost.key.layer) if missing[_LISTED:] else lost].append(lost)
        for lost, *alike in list(kinds.values())[:_LISTED]:
            more = f", and {len(alike):,} of that name in other layers or steps" if alike else ""
            yield Line(f"only in {side.upper()}: {lost.key}  ({lost.file}){more}", "warning")
        if rest := sum(map(len, list(kinds.values())[_LISTED:])):
            yield Line(f"and {rest:,} more only in {side.upper()}")
    if report.missing and report.comparisons and not report.options.allow_missing:
        yield Line("--allow-missing lets tensors be on one side only", "aside")


def _totals(report: DiffResult) -> Iterator[Line]:
    counts = [f"{count:,} {_WORDS[status]}" for status, count in report.counts.items() if count]
    counts += [f"{len(report.missing):,} on one side only"] if report.missing else []
    counts += [f"{count:,} set aside ({reason})" for reason, count in report.set_aside.items()]
    yield Line(f"A = {report.a.root}, B = {report.b.root}: {', '.join(counts) or 'no pairs'}")
    yield from recomputed_counts(report)
    yield from (Line(f"note: {note}", "aside") for note in report.notes)
