"""A whole diff: read, pair, compare, and pick what to report."""

import os
from collections import defaultdict
from dataclasses import replace
from typing import get_args

import numpy as np

from checksame.dumps import names
from checksame.dumps.compare.blame import Blame
from checksame.dumps.compare.causes import input_cause
from checksame.dumps.compare.comparer import Comparer
from checksame.dumps.compare.coverage import add_caveats
from checksame.dumps.compare.details import details_of
from checksame.dumps.compare.report import DiffReport
from checksame.dumps.compare.results import Comparison, Details, Divergence
from checksame.dumps.entries import Dump, DumpProblem, Entry, Key, Side
from checksame.dumps.options import Options, PathLike, matches
from checksame.dumps.pair.aligned import align
from checksame.dumps.pair.mapping import write_mapping
from checksame.dumps.pair.pairing import Pair, pair_up
from checksame.dumps.pair.tokens import AFTER_FORK
from checksame.dumps.read.calls import find_sites
from checksame.dumps.read.formats import DAMAGE, cause_of
from checksame.dumps.read.producers import Progress, key_of_file, read_dump
from checksame.errors import ChecksameError


def compare(a: PathLike, b: PathLike, options: Options, progress: Progress | None = None) -> DiffReport:
    dumps = _read([a, b, *([] if options.baseline is None else [options.baseline])], options, progress)
    if options.replay:
        find_sites(dumps[0], options)
        options.first_step = min((site.key.step or 0 for site in dumps[0].sites), default=None)
        find_sites(dumps[1], options)
    with np.errstate(all="ignore"):
        pairing = pair_up(dumps[0], dumps[1], options)
        report = DiffReport(
            dumps[0], dumps[1], options, [], pairing.missing, pairing.problems, pairing.set_aside
        )
        report.notes = pairing.notes
        _check_options(report, pairing.pairs)
        report.mapping, report.token_forks = pairing.links, pairing.forks
        if options.save_mapping is not None:
            write_mapping(options.save_mapping, pairing.links)
        blame = Blame(report) if options.replay else None
        baseline = _baseline(report, dumps[2]) if dumps[2:] else None
        comparer = Comparer(options, pairing, baseline, blame.clears if blame else lambda item: False)
        _compare_all(report, comparer, pairing.pairs, progress)
    if blame:
        blame.check_results(progress)
    _summarise(report, comparer)
    add_caveats(report, pairing)
    if blame and report.first_divergence:
        blame.name_culprit(report.first_divergence)
    diverged = [item for item in report.comparisons if item.status == "diverged"]
    reported = (diverged or report.suspects)[: max(options.details, 1)]
    for done, item in enumerate(reported):
        if progress:
            progress("examining", done, len(reported))
        item.details = examine(item, options)
    if (first := report.first_divergence) and first.culprit in (None, "neither") and first.comparison.details:
        with np.errstate(all="ignore"):
            first.cause = input_cause(first.comparison, align(first.comparison.pair, options)) or first.cause
    return report


def examine(item: Comparison, options: Options) -> Details | None:
    """The full figures for any comparison, read again from its files. None where it has no elements."""
    if not item.elements:
        return None
    with np.errstate(all="ignore"):
        return details_of(align(item.pair, options), item)


def _read(paths: list[PathLike], options: Options, progress: Progress | None) -> list[Dump]:
    roots = [os.fspath(path) for path in paths]
    for root in roots:
        if not os.path.exists(root):
            raise ChecksameError(f"{root} does not exist")
    if len({os.path.isdir(root) for root in roots}) > 1:
        file = next(root for root in roots if not os.path.isdir(root))
        raise ChecksameError(f"{file} is a file, not a folder: give folders only, or files only")
    key = None  # two files pair whatever they are called
    if not os.path.isdir(roots[0]):
        key = key_of_file(
            os.path.basename(roots[0]), [names.compile_pattern(text) for text in options.patterns]
        )
    dumps = [
        read_dump(root, side, options.patterns, progress, key and key._replace(name=names.UNNAMED))
        for root, side in zip(roots, get_args(Side), strict=False)
    ]
    for entry in (entry for dump in dumps for entry in dump.entries if key and entry.bare):
        entry.key = entry.key._replace(name=key.name if key else entry.key.name)
    return dumps


def _baseline(report: DiffReport, third: Dump) -> dict[Key, Entry]:
    """Return the baseline's entries by key, numbered and laid out as A's are."""
    pairing = pair_up(report.a, third, replace(report.options, step_offset=None, mapping=None))
    report.problems += [problem for problem in pairing.problems if problem.side == "baseline"]
    if not pairing.pairs:
        raise ChecksameError(f"the baseline {third.root} has no tensor in common with {report.a.root}")
    return {pair.key: pair.b for pair in pairing.pairs}


def _compare_all(
    report: DiffReport, comparer: Comparer, pairs: list[Pair], progress: Progress | None
) -> None:
    for done, pair in enumerate(pairs):
        if progress:
            progress("comparing", done, len(pairs))
        if report.fork:
            report.set_aside[AFTER_FORK] += pair.selected
            continue
        try:
            item = comparer.compare(pair)
        except DAMAGE as error:
            if not pair.selected:
                continue
            files = " or ".join(dict.fromkeys([pair.a.file, pair.b.file]))
            report.problems.append(DumpProblem(None, files, cause_of(error), pair.key))
            continue
        if not pair.selected:
            continue
        report.comparisons.append(item)
        step = pair.key.step
        if (
            item.reason == "unequal"
            and not item.precision
            and step is not None
            and names.is_token_ids(pair.key.name)
        ):
            report.fork = item
            later = len(report.missing)
            report.missing = [
                lost for lost in report.missing if lost.key.step is None or lost.key.step <= step
            ]
            report.set_aside[AFTER_FORK] += later - len(report.missing)
    report.set_aside = +report.set_aside


def _summarise(report: DiffReport, comparer: Comparer) -> None:
    items, report.expert_flips = report.comparisons, comparer.routing.flips if comparer.routing else []
    if (at := next((at for at, item in enumerate(items) if item.status == "diverged"), None)) is not None:
        report.first_divergence = _divergence(items[at], items[:at])
    remarked: dict[str, list[Key]] = defaultdict(list)
    for item in items:
        for remark in item.remarks:
            remarked[remark].append(item.key)
    for remark, keys in remarked.items():
        report.notes.append(f"{remark}: {keys[0]}" + (f", and {len(keys) - 1:,} more" if keys[1:] else ""))
    if comparer.without_baseline:
        report.notes.append(
            f"pairs that the baseline lacks, held to its noise so far: {comparer.without_baseline}"
        )
    report.notes += _argument_notes(report.a, report.b)


def _divergence(item: Comparison, earlier: list[Comparison]) -> Divergence:
    key, call = item.key, item.pair.a.call
    earlier = [other for other in earlier if other.key.step == key.step and other.elements]
    if call:
        inputs = [other for other in earlier if other.pair.a.call is call]
        is_input = not key.name.removeprefix(call.name).startswith(".result")
    else:
        earlier = [other for other in earlier if other.key[:3] != key[:3]]  # not its own other ranks
        in_layer = [other for other in earlier if other.key.layer == key.layer is not None]
        inputs = [other for other in in_layer if names.stack_of(other.key) == names.stack_of(key)] or earlier[
            -1:
        ]
        # A module that is called `v` is a projection, and its result is no input of its own.
        is_input = names.is_input(key.name) and not names.is_projection(key.name)
    return Divergence(item, inputs, False if is_input else True if inputs else None)


def _check_options(report: DiffReport, pairs: list[Pair]) -> None:
    """Refuses an option that names no tensor, since the comparison would not be the one asked for."""
    options = report.options
    held = {(entry.key.name, entry.file) for dump in (report.a, report.b) for entry in dump.entries}
    globs = [("--include", glob) for glob in options.includes] + [
        ("--cache", glob) for glob in options.caches
    ]
    for values in (options.slices, options.shards, options.rtols, options.atols):
        globs += [(values.flag, glob) for glob, _ in values.named]
    held |= {(pair.key.name, pair.a.file) for pair in pairs} if globs else set()
    for flag, glob in globs:
        if held and not any(matches(glob, name, file) for name, file in held):
            some = ", ".join(sorted({name for name, _ in held}, key=names.natural)[:5])
            raise ChecksameError(f"{flag} {glob} fits no tensor; their names include {some}")
    given = options.page_table or options.page_table_a or options.page_table_b
    if given and pairs and not report.problems and not any(pair.a.paged or pair.b.paged for pair in pairs):
        raise ChecksameError(
            "a page table was given, but no unsliced cache was found; name the caches with --cache"
        )


def _argument_notes(a: Dump, b: Dump) -> list[str]:
    """List logged calls' plain arguments that differ. That is no fault: `backend` differs on purpose."""
    others = {call.name: call.arguments for call in b.calls}
    notes = {
        f"{call.function} has {name}={value!r} in A and {others[call.name][name]!r} in B": None
        for call in a.calls
        for name, value in call.arguments.items()
        if others.get(call.name, {}).get(name, value) != value
    }
    return list(notes)[:10]
