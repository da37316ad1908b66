"""The report of `checksame check`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from checksame.checks import CaseResult, Finding, Result
from checksame.problem.case_file import to_table
from checksame.problem.describe import briefly, count
from checksame.problem.named import Selected
from checksame.report.check.recorded import Recorded
from checksame.report.files import Verdict
from checksame.report.findings import again, aligned, finding_json, finding_lines, grouped, label, runner_json
from checksame.report.text import printable
from checksame.running.conclusion import Coverage, coverage_line, verdict_of, why_inconclusive
from checksame.running.runner import Runner


@dataclass(frozen=True)
class CheckReport:
    runner: Runner
    rows: Sequence[tuple[Selected, CaseResult]]
    recorded: Recorded | None = None
    left_out: int = 0  # cases that an interrupt kept from running

    @property
    def _results(self) -> list[Result]:
        return [result for _, ran in self.rows for result in ran.results.values()]

    @cached_property
    def coverage(self) -> dict[str, Coverage]:
        coverage = {backend.name: Coverage() for backend in self.runner.backends}
        for _, ran in self.rows:
            for name, result in ran.results.items():
                coverage[name].add(ran.case, result)
        return coverage

    @property
    def refusals(self) -> list[Finding]:
        """Under --strict, a finding for each backend that declined most of its own contract."""
        found = (each.refusal_finding(name) for name, each in self.coverage.items())
        return list(filter(None, found)) if self.runner.strict and not self.left_out else []

    @property
    def verdict(self) -> Verdict:
        failed = any(each.failed for each in self.coverage.values()) or bool(self.refusals)
        return verdict_of(failed or bool(self.recorded and self.recorded.findings), self._inconclusive())

    @property
    def error(self) -> str:
        return self._inconclusive() if self.verdict == "error" else ""

    def _inconclusive(self) -> str:
        return (
            self._interruption() if self.left_out else why_inconclusive(self.coverage, self.runner.required)
        )

    def _interruption(self) -> str:
        return f"interrupted after {len(self.rows)} of {count(len(self.rows) + self.left_out, 'case')}"

    def lines(self, verbose: bool = False) -> list[str]:
        sections = [
            self._table(),
            self._differences(),
            *self._recordings(),
            self._steps(),
            self._notes(verbose),
            *self._findings(),
            [self._total()],
        ]
        return [line for section in sections if section for line in (*section, "")][:-1]

    def _table(self) -> list[str]:
        rows = [["case", *map(label, self.runner.backends)]]
        for selected, ran in self.rows:
            results = (ran.results.get(backend.name) for backend in self.runner.backends)
            rows.append([selected.key, *(_cell(result) if result else "" for result in results)])
        title = f"Largest error as a share of its bound (output/LSE), on {self.runner.device_name}"
        return [title, *aligned(rows)]

    def _differences(self) -> list[str]:
        """Each pair at the case where it differs most, beside each one's own error there."""
        worst: dict[tuple[str, str], CaseResult] = {}
        for _, ran in self.rows:
            for pair, difference in ran.differences.items():
                listed = any(ran.results[name].outcome == "known" for name in pair)
                if not listed and (pair not in worst or difference > worst[pair].differences[pair]):
                    worst[pair] = ran
        if not worst:
            return []
        rows = [["a", "b", "|a - b|", "|a - ref|", "|b - ref|", "case"]]
        order = [backend.name for backend in self.runner.backends]
        for pair in sorted(worst, key=lambda pair: [order.index(name) for name in pair]):
            ran = worst[pair]
            errors = [f"{ran.results[name].measures['output'].error:.2e}" for name in pair]
            rows.append([*pair, f"{ran.differences[pair]:.2e}", *errors, ran.case.name])
        return ["Largest difference between each pair of backends", *aligned(rows)]

    def _recordings(self) -> list[list[str]]:
        if not (self.recorded and self.runner.backends):
            return []
        return [self.recorded.table(_cell), self.recorded.differences(self.runner.backends[0].name)]

    def _steps(self) -> list[str]:
        """What the flows' steps did, or could not do here."""
        graph = "replayed from one CUDA graph"
        if self.runner.device.type == "cpu":
            graph = "replayed from an emulated graph; a CUDA graph needs a GPU"
        cases: dict[str, list[str]] = {}
        for _, ran in self.rows:
            measures = [(r.backend, *item) for r in ran.results.values() for item in r.measures.items()]
            said = [(who, f"{check}: {note}") for who, check, measure in measures for note in measure.notes]
            said += [(who, graph) for who, check, _ in measures if check == "graph"]
            for line in grouped("step", said):
                cases.setdefault(line, []).append(ran.case.name)
        return [printable(f"{line} [{briefly(names)}]") for line, names in cases.items()]

    def _notes(self, verbose: bool) -> list[str]:
        results = self._results
        notes = grouped("unavailable", self.runner.unavailable.items())
        notes += grouped(
            "unavailable", ((r.backend, r.reason) for r in results if r.outcome == "unavailable")
        )
        skipped = ((r.backend, f"{check} ({why})") for r in results for check, why in r.skipped.items())
        notes += grouped("not checked", skipped)
        if self.recorded and (missing := self.recorded.missing):
            notes.append(printable(f"no recording of: {briefly(missing)}"))
        declined = [(r.backend, r.reason) for r in results if r.outcome == "unsupported"]
        if declined and (verbose or len(self.rows) == 1):
            notes += grouped("unsupported", declined)
        elif declined:
            notes.append("-: unsupported; --verbose says why")
        if any(result.lower_precision for result in results):
            notes.append("low: lower precision, within the bound for 16-bit scores only; --strict fails it")
        if any(selected.reduced for selected, _ in self.rows):
            notes.append("reduced: fewer heads or tokens, for a CPU; --full runs the whole case")
        return notes

    def _findings(self) -> list[list[str]]:
        sections = []
        for selected, ran in self.rows:
            witnesses = [result.backend for result in ran.with_outcome("pass")]
            for result in ran.results.values():
                if result.finding:
                    command = again(selected.source, result.finding, self.runner)
                    sections.append(finding_lines(result.finding, witnesses, command))
        sections += map(finding_lines, self.refusals)
        return sections + [finding_lines(each) for each in (self.recorded.findings if self.recorded else [])]

    def _total(self) -> str:
        counts = Counter(result.outcome for result in self._results if result.measures or result.finding)
        outcomes = ", ".join(f"{number} {outcome}" for outcome, number in counts.most_common())
        parts = "; ".join(filter(None, (outcomes, coverage_line(self.coverage.values()))))
        if self.recorded and self.recorded.findings:
            parts += f"; the reference departs from {count(len(self.recorded.findings), 'recording')}"
        if self.left_out:
            parts += f"; {self._interruption()}"
        size = f"{count(len(self.rows), 'case')} on {count(len(self.runner.backends), 'backend')}"
        return printable(f"{self.verdict.upper()}: {size}: {parts}")

    def json(self) -> dict[str, Any]:
        found = [result.finding for result in self._results if result.finding]
        found += self.refusals
        found += self.recorded.findings if self.recorded else []
        return {
            **({"error": self.error} if self.error else {}),
            **runner_json(self.runner),
            "findings": [finding_json(finding) for finding in found if not finding.known],
            "known": [finding_json(finding) for finding in found if finding.known],
            "coverage": {name: each.counts() for name, each in self.coverage.items()},
            "recorded": self.recorded.json(_result_json) if self.recorded else [],
            "cases": [
                {
                    "name": ran.case.name,
                    "reduced": selected.reduced,
                    "case": to_table(ran.case),
                    "results": [_result_json(result) for result in ran.results.values()],
                    "differences": [{"a": a, "b": b, "largest": d} for (a, b), d in ran.differences.items()],
                }
                for selected, ran in self.rows
            ],
        }


def _cell(result: Result) -> str:
    if result.outcome in ("unsupported", "unavailable", "known"):
        return "-" if result.outcome == "unsupported" else result.outcome
    lse = result.measures.get("lse")
    shares = [share for share in (result.share, lse.share if lse else None) if share is not None]
    numbers = "/".join(f"{share:.2f}" if share < 100 else f"{share:.0e}" for share in shares)
    if result.finding:
        return f"FAIL {numbers if max(shares, default=0) > 1 else result.finding.check}"
    return numbers + " low" * result.lower_precision


def _result_json(result: Result) -> dict[str, Any]:
    checks = {
        name: {
            "passed": not m.fault,
            "share": m.share,
            "error": m.error,
            "lower_precision": m.lower_precision,
            "notes": m.notes,
        }
        for name, m in result.measures.items()
    }
    fields = {"backend": result.backend, "outcome": result.outcome, "reason": result.reason}
    if result.outcome == "unsupported":
        fields["why"] = result.why
    return fields | {"checks": checks, "skipped": result.skipped}
