"""The short parts that the reports of `check` and `fuzz` share: a row for each backend, and notes."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from checksame.checks import BackendInfo, Finding
from checksame.report.findings import aligned, grouped, label
from checksame.running.conclusion import Coverage
from checksame.running.runner import Runner

WIDTH = 100


class Row(NamedTuple):
    backend: BackendInfo
    coverage: Coverage
    share: float | None  # the output's largest error / bound, among the cases that passed
    lse_share: float | None


def backend_table(rows: Sequence[Row], names: Mapping[str, str]) -> list[str]:
    """Tabulate how each backend fared. A count that is 0 for all of them gets no column."""
    headings = {"passed": "pass", "failed": "FAIL", "known": "known", "outside": "outside contract"}
    headings |= {"declined": "declined", "too_large": "too large", "unavailable": "unavailable"}
    shown = [key for key in headings if key == "passed" or any(getattr(row.coverage, key) for row in rows)]
    table = [["backend", "version", *(headings[key] for key in shown), "error/bound"]]
    for backend, coverage, *shares in rows:
        largest = ", ".join(
            f"{what}{share:.2f}"
            for what, share in zip(("", "LSE "), shares, strict=True)
            if share is not None
        )
        counts = (str(getattr(coverage, key) or "") for key in shown)
        table.append([label(backend, names), backend.version, *counts, largest])
    return aligned(table)


def known_lines(findings: Iterable[Finding], names: Mapping[str, str]) -> list[str]:
    """Give a line to each known fault that showed."""
    return grouped("known", ((names[f.backend], f.known) for f in findings if f.known), briefly=True)


def unavailable_lines(runner: Runner, verbose: bool) -> list[str]:
    return grouped("unavailable", runner.unavailable.items(), briefly=not verbose)


def wrapped(lines: Iterable[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(
        WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    return [part for line in lines for part in wrapper.wrap(line)]


def paragraphs(*sections: Sequence[str]) -> list[str]:
    """Join the sections that are not empty, with a blank line between them."""
    return [line for section in sections if section for line in (*section, "")][:-1]
