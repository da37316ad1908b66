"""The findings of `check` or `fuzz` as a page: their page layouts, and the keys seen and expected."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from checksame.attention import Places
from checksame.checks import Finding
from checksame.problem import Case
from checksame.problem.case_file import to_toml
from checksame.problem.describe import count
from checksame.problem.placement import place
from checksame.report.files import Verdict
from checksame.report.findings import finding_lines
from checksame.report.html import write_page
from checksame.report.text import printable

_DRAWN, _REQUESTS, _PAGES, _POOL, _ROWS = 50, 12, 24, 192, 64


class Page(NamedTuple):
    id: int
    first_key: int
    filled: int
    faulty: bool  # it holds a key that was missed, or read where it should not have been


class Span(NamedTuple):
    first: int
    end: int
    kind: str  # "seen", "missing", "extra" or "expected"


@dataclass(frozen=True)
class _Keys:
    request: int
    keys: int
    head: int | None
    source: str | None  # None: what the kernel saw is unknown
    rows: list[tuple[int, list[Span]]]

    def faults(self) -> list[Span]:
        return [span for _, spans in self.rows for span in spans if span.kind in ("missing", "extra")]


def write_findings_page(
    path: Path, verdict: Verdict, findings: Sequence[Finding], report: Sequence[str]
) -> None:
    """Write the page. `report` is the command's terminal output, which goes at the end."""
    ordered = sorted(findings, key=lambda finding: bool(finding.known))
    failing = [finding for finding in ordered if not finding.known]
    headline = {"pass": "all that was compared is right", "error": "the run is inconclusive"}.get(verdict)
    backends = ", ".join(dict.fromkeys(finding.backend for finding in failing))
    write_page(
        path,
        "findings.html",
        verdict,
        headline
        or (f"{count(len(failing), 'finding')} in {backends}" if failing else "see the report below"),
        findings=[_finding(finding) for finding in ordered[:_DRAWN]],
        more=len(ordered[_DRAWN:]),
        report=[printable(line) for line in report],
    )


def _finding(finding: Finding) -> dict[str, Any]:
    case = finding.subject.calls[-1] if finding.subject.steps else finding.subject
    keys = _keys(case, finding)
    title, *lines = finding_lines(finding)
    return {
        "title": title,
        "lines": [line.strip() for line in lines],
        "toml": "\n".join(map(printable, to_toml(finding.case).split("\n")[:200])),
        "page_size": case.page_size,
        "keys": keys,
        **_layout(case, keys),
    }


def _layout(case: Case, keys: _Keys) -> dict[str, Any]:
    host, size = place(case), case.page_size
    faulty = {
        page for span in keys.faults() for page in range(span.first // size, (span.end - 1) // size + 1)
    }
    tables = []
    for number in sorted({*range(min(len(case.requests), _REQUESTS)), keys.request}):
        request, ids = (
            case.requests[number],
            host.kv_indices[host.kv_indptr[number] : host.kv_indptr[number + 1]],
        )
        marked = faulty if number == keys.request else set()
        pages: list[Page | None] = []  # None stands for those left out
        for at in _some(len(ids), sorted(marked)):
            filled = min(size, request.keys - (at or 0) * size)
            pages.append(None if at is None else Page(int(ids[at]), at * size, filled, at in marked))
        tables.append({"number": number, "request": request, "pages": pages})
    owner = np.full(host.pool_pages - case.first_page, -1)
    owner[host.kv_indices[::-1] - case.first_page] = np.repeat(
        np.arange(len(case.requests)), np.diff(host.kv_indptr)
    )[::-1]
    return {
        "tables": tables,
        "other_requests": len(case.requests) - len(tables),
        "pool": list(enumerate(owner[:_POOL].tolist(), case.first_page)),
        "pool_pages": host.pool_pages,
    }


def _some(pages: int, marked: list[int]) -> Iterator[int | None]:
    third = _PAGES // 3
    chosen = (
        {*range(third), *marked[:third], *range(pages - third, pages)} if pages > _PAGES else range(pages)
    )
    before = -1
    for at in sorted(at for at in chosen if at < pages):
        if at > before + 1:
            yield None
        yield (before := at)


def _keys(case: Case, finding: Finding) -> _Keys:
    seen = finding.seen
    number = seen.request if seen else int(np.argmax(np.array(case.qo_lens) > 0))
    queries, keys = case.qo_lens[number], case.kv_lens[number]
    runs = dict(seen.rows) if seen else dict.fromkeys(range(0, queries, -(-queries // _ROWS)))
    if case.attention.lacks_functions:  # the keys to expect are unknown in this process
        runs = {}
    places = Places.in_request(
        number, queries, keys, torch.tensor(list(runs), dtype=torch.long), seen.head if seen else 0
    )
    visible = case.attention.visible(places).numpy() if runs else np.empty((0, keys))
    rows = [(row, _spans(visible[at], read)) for at, (row, read) in enumerate(runs.items())]
    return _Keys(number, keys, seen.head if seen else None, seen.source if seen else None, rows)


def _spans(wanted: np.ndarray, read: Sequence[tuple[int, int, int]] | None) -> list[Span]:
    """Divide a row's keys into runs of one kind. `wanted` says which of them it should read, once each."""
    times = np.zeros(len(wanted), int)
    for start, stop, often in read or ():
        times[start:stop] = often
    kinds = np.select([times > wanted, times == 1, wanted], ["extra", "seen", "missing"], "")
    spans, start = [], 0
    for kind, run in groupby(np.where(wanted, "expected", "") if read is None else kinds):
        stop = start + sum(1 for _ in run)
        if kind:
            spans.append(Span(start, stop, str(kind)))
        start = stop
    return spans
