"""The results of `checksame check`, with their verdict and their JSON form."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from checksame.checks import CaseResult, Finding, Result
from checksame.problem.case_file import to_table
from checksame.problem.describe import count
from checksame.problem.named import Selected
from checksame.report.check.recorded import Recorded
from checksame.report.files import Verdict
from checksame.report.findings import finding_json, runner_json
from checksame.running.conclusion import Coverage, verdict_of, why_inconclusive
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
        return self.interruption() if self.left_out else why_inconclusive(self.coverage, self.runner.required)

    def interruption(self) -> str:
        return f"interrupted after {len(self.rows)} of {count(len(self.rows) + self.left_out, 'case')}"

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
