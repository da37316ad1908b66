"""JUnit XML for `check` and `fuzz`: a suite for each backend, a test for each case or finding."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal
from xml.etree import ElementTree

from checksame.report.files import write_text
from checksame.report.text import printable

if TYPE_CHECKING:
    from checksame.checks import Finding
    from checksame.report.check.results import CheckReport
    from checksame.report.fuzz.terminal import FuzzReport

_COUNTED = {"failures": "failure", "errors": "error", "skipped": "skipped"}


@dataclass(frozen=True)
class Entry:
    suite: str
    name: str
    outcome: Literal["passed", "failure", "error", "skipped"] = "passed"
    message: str = ""
    lines: Sequence[str] = ()


def write_junit(path: Path, entries: Iterable[Entry]) -> None:
    root = ElementTree.Element("testsuites", name="checksame")
    suites: dict[str, list[Entry]] = {}
    for entry in entries:
        suites.setdefault(entry.suite, []).append(entry)
    for name, members in suites.items():
        suite = ElementTree.SubElement(root, "testsuite", name=printable(name))
        suite.extend(map(_element, members))
        _count(suite, members)
    _count(root, [entry for members in suites.values() for entry in members])
    ElementTree.indent(root)
    write_text(path, f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n')


def _element(entry: Entry) -> ElementTree.Element:
    test = ElementTree.Element("testcase", classname=printable(entry.suite), name=printable(entry.name))
    text = "\n".join(map(printable, entry.lines)) or None
    if entry.outcome != "passed":
        ElementTree.SubElement(test, entry.outcome, message=printable(entry.message)).text = text
    elif text:
        ElementTree.SubElement(test, "system-out").text = text
    return test


def _count(element: ElementTree.Element, entries: Sequence[Entry]) -> None:
    outcomes = Counter[str](entry.outcome for entry in entries)
    element.set("tests", str(len(entries)))
    for attribute, outcome in _COUNTED.items():
        element.set(attribute, str(outcomes[outcome]))


def error_entries(message: str) -> list[Entry]:
    """Return an error entry, so that CI does not show a job that could not be done as green."""
    return [Entry("checksame", "run", "error", message)] if message else []


def check_entries(report: "CheckReport") -> Iterator[Entry]:
    from checksame.report.findings import again, finding_lines

    for selected, ran in report.rows:
        witnesses = [result.backend for result in ran.with_outcome("pass")]
        for result in ran.results.values():
            if found := result.finding:
                lines = finding_lines(found, witnesses, again(selected.source, found, report.runner))
                yield _of_finding(ran.case.name, found, lines)
            elif result.outcome == "pass":
                yield Entry(result.backend, ran.case.name, lines=["reduced for a CPU"] * selected.reduced)
            else:
                yield Entry(result.backend, ran.case.name, "skipped", f"{result.outcome}: {result.reason}")
    for found in report.refusals:
        yield _of_finding("declined", found, finding_lines(found))
    for found in report.recorded.findings if report.recorded else []:
        yield _of_finding(f"{found.case.name} (recorded)", found, finding_lines(found))
    yield from _unavailable(report)
    yield from error_entries(report.error)


def fuzz_entries(report: "FuzzReport") -> Iterator[Entry]:
    from checksame.problem.case_file import digest, to_toml
    from checksame.report.findings import finding_lines

    summary = report.summary
    for group in summary.groups:
        found = group.finding
        case = ["", *to_toml(found.case).splitlines()] if found in report.files else []
        name = f"fuzz: {found.cause or found.check} ({digest(found.case)})"
        yield _of_finding(name, found, [*report.group_lines(group), *case])
    for found in summary.known.values():
        yield _of_finding(f"fuzz: {found.known}", found, finding_lines(found))
    for name, tally in summary.tallies.items():
        if any(found.backend == name for found in summary.findings):
            continue
        if passes := tally.outcomes["pass"]:
            yield Entry(name, "fuzz", lines=[f"{passes} passed, seed {summary.seed}"])
        else:
            why = next((f": {reason}" for reason, _ in tally.declined.most_common(1)), "")
            yield Entry(name, "fuzz", "skipped", f"nothing was compared{why}")
    yield from _unavailable(report)
    yield from error_entries(report.error)


def _of_finding(name: str, finding: "Finding", lines: Sequence[str]) -> Entry:
    if finding.known:
        return Entry(finding.backend, name, "skipped", f"known: {finding.known}", lines)
    first_line = finding.message.partition("\n")[0]
    return Entry(finding.backend, name, "failure", f"{finding.check}: {first_line}", lines)


def _unavailable(report: "CheckReport | FuzzReport") -> Iterator[Entry]:
    for name, reason in report.runner.unavailable.items():
        yield Entry(name, "load", "skipped", f"unavailable: {reason}")
