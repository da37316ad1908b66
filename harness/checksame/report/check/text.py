"""The text that `checksame check` prints. A run that passes fits one screen, unless detail is asked for."""

from collections import Counter
from collections.abc import Sequence

from checksame.checks import CaseResult, Result
from checksame.problem.describe import briefly, count
from checksame.report.check.results import CheckReport
from checksame.report.findings import again, aligned, finding_lines, grouped, label, short_names
from checksame.report.summary import Row, backend_table, known_lines, paragraphs, unavailable_lines, wrapped
from checksame.report.text import printable
from checksame.running.conclusion import coverage_line

_FEW_CASES, _FEW_BACKENDS = 6, 2


def check_lines(report: CheckReport, verbose: bool = False) -> list[str]:
    return _CheckText(report, verbose).lines()


class _CheckText:
    def __init__(self, report: CheckReport, verbose: bool) -> None:
        self._report, self._runner, self._rows = report, report.runner, report.rows
        self._results = [result for _, ran in report.rows for result in ran.results.values()]
        self._names, self._verbose = short_names(report.runner), verbose
        self._by_case = verbose or len(report.rows) <= _FEW_CASES
        self._by_backend = self._by_case or len(report.runner.backends) <= _FEW_BACKENDS

    def lines(self) -> list[str]:
        recorded, backends = self._report.recorded, self._runner.backends
        sections = [self._matrix() if self._by_case else [], self._differences() if self._by_backend else []]
        if recorded and backends and (self._by_case or recorded.asked_for):
            sections += [recorded.table(_cell), recorded.differences(backends[0].name)]
        sections += [self._steps() if self._by_case else [], self._backends()]
        notes = self._notes()
        return paragraphs(
            *sections, notes if self._verbose else wrapped(notes), *self._findings(), [self._total()]
        )

    def _backends(self) -> list[str]:
        rows = []
        for backend in self._runner.backends:
            passes = [r for r in self._results if r.backend == backend.name and r.outcome == "pass"]
            columns = ([_shares(result)[i] for result in passes] for i in (0, 1))
            largest = (max((x for x in column if x is not None), default=None) for column in columns)
            rows.append(Row(backend, self._report.coverage[backend.name], *largest))
        return [printable(f"On {self._runner.device_name}"), *backend_table(rows, self._names)]

    def _matrix(self) -> list[str]:
        """Tabulate every case against every backend, with the more numerous of the two as rows."""
        backends = self._runner.backends
        rows = [["", *(label(backend, self._names) for backend in backends)]]
        for selected, ran in self._rows:
            results = (ran.results.get(backend.name) for backend in backends)
            rows.append([selected.key, *(_cell(result) if result else "" for result in results)])
        table = list(zip(*rows, strict=True)) if len(self._rows) < len(backends) else rows
        return ["Largest error as a share of its bound (output/LSE); - is unsupported", *aligned(table)]

    def _differences(self) -> list[str]:
        """Tabulate each pair of backends at the case where they differ most, with each one's own error."""
        worst: dict[tuple[str, str], CaseResult] = {}
        for _, ran in self._rows:
            for pair, difference in ran.differences.items():
                listed = any(ran.results[name].outcome == "known" for name in pair)
                if not listed and (pair not in worst or difference > worst[pair].differences[pair]):
                    worst[pair] = ran
        if not worst:
            return []
        rows = [["a", "b", "|a - b|", "|a - ref|", "|b - ref|", "case"]]
        order = [backend.name for backend in self._runner.backends]
        for pair in sorted(worst, key=lambda pair: [order.index(name) for name in pair]):
            ran = worst[pair]
            sizes = [ran.differences[pair], *(ran.results[name].measures["output"].error for name in pair)]
            rows.append([*(self._names[name] for name in pair), *(f"{x:.2e}" for x in sizes), ran.case.name])
        return ["Largest difference between each pair of backends", *aligned(rows)]

    def _steps(self) -> list[str]:
        """Say what the flow checks did, or could not do here."""
        graph = "replayed from one CUDA graph"
        if self._runner.device.type == "cpu":
            graph = "replayed from an emulated graph; a CUDA graph needs a GPU"
        cases: dict[str, list[str]] = {}
        for _, ran in self._rows:
            measures = [(r.backend, *item) for r in ran.results.values() for item in r.measures.items()]
            said = [
                (who, f"{check}: {note}") for who, check, m in measures for note in m.notes if not m.tolerated
            ]
            said += [(who, graph) for who, check, _ in measures if check == "graph"]
            for line in self._grouped("step", said):
                cases.setdefault(line, []).append(ran.case.name)
        return [printable(f"{line} [{briefly(names)}]") for line, names in cases.items()]

    def _grouped(self, title: str, reasons: Sequence[tuple[str, str]]) -> list[str]:
        return grouped(title, ((self._names[who], why) for who, why in reasons))

    def _notes(self) -> list[str]:
        results, recorded = self._results, self._report.recorded
        notes = [] if self._verbose else known_lines((r.finding for r in results if r.finding), self._names)
        notes += unavailable_lines(self._runner, self._verbose)
        notes += self._grouped(
            "unavailable", [(r.backend, r.reason) for r in results if r.outcome == "unavailable"]
        )
        tolerated = [(r.backend, m.tolerated) for r in results for m in r.measures.values() if m.tolerated]
        notes += self._grouped("note", [(who, f"{what}; --strict fails that") for who, what in tolerated])
        low = "within the bound for 16-bit scores only; --strict fails that"
        notes += self._grouped("lower precision", [(r.backend, low) for r in results if r.lower_precision])
        if self._by_backend:
            notes += self._grouped("not checked", self._skipped())
        if self._verbose or len(self._rows) == 1:
            notes += self._grouped(
                "unsupported", [(r.backend, r.reason) for r in results if r.outcome == "unsupported"]
            )
        if recorded and not (self._by_case or recorded.asked_for):
            notes += recorded.summary()
        elif recorded and (missing := recorded.missing):
            notes.append(printable(f"no recording of: {briefly(missing)}"))
        if reduced := sum(selected.reduced for selected, _ in self._rows):
            notes.append(f"reduced for a CPU: {count(reduced, 'case')}; --full runs the whole case")
        if not (self._verbose or len(self._rows) == 1):
            notes.append("--verbose shows every case and pair of backends, and why anything was not compared")
        return notes

    def _skipped(self) -> list[tuple[str, str]]:
        """List the checks that did not apply. Over many cases, list only those that never did."""
        applied = (
            set() if self._by_case else {(r.backend, name) for r in self._results for name in r.measures}
        )
        skipped = [(r.backend, *item) for r in self._results for item in r.skipped.items()]
        return [(who, f"{check} ({why})") for who, check, why in skipped if (who, check) not in applied]

    def _findings(self) -> list[list[str]]:
        sections, recorded = [], self._report.recorded
        for selected, ran in self._rows:
            witnesses = [result.backend for result in ran.with_outcome("pass")]
            for finding in (result.finding for result in ran.results.values()):
                if finding and (self._verbose or not finding.known):
                    command = again(selected.source, finding, self._runner, *selected.flags)
                    sections.append(finding_lines(finding, witnesses, command, self._names))
        others = [*self._report.refusals, *(recorded.findings if recorded else [])]
        return sections + [finding_lines(finding, names=self._names) for finding in others]

    def _total(self) -> str:
        report, counts = self._report, Counter(result.outcome for result in self._results)
        parts = [f"{counts['fail']} failed"] if counts["fail"] else []
        parts.append(coverage_line(report.coverage.values()))
        if report.recorded and report.recorded.findings:
            parts.append(f"the reference departs from {count(len(report.recorded.findings), 'recording')}")
        if report.left_out or report.error:
            parts.append(report.error or report.interruption())
        size = f"{count(len(self._rows), 'case')} on {count(len(self._runner.backends), 'backend')}"
        return printable(f"{report.verdict.upper()}: {size}: {'; '.join(parts)}")


def _shares(result: Result) -> tuple[float | None, float | None]:
    """Return the largest error / bound of the output, and of the LSE."""
    lse = result.measures.get("lse")
    return result.share, lse.share if lse else None


def _cell(result: Result) -> str:
    if result.outcome in ("unsupported", "unavailable", "known"):
        return "-" if result.outcome == "unsupported" else result.outcome
    shares = [share for share in _shares(result) if share is not None]
    numbers = "/".join(f"{share:.2f}" if share < 100 else f"{share:.0e}" for share in shares)
    if result.finding:
        return f"FAIL {numbers if max(shares, default=0) > 1 else result.finding.check}"
    return numbers + (" low" if result.lower_precision else "")
