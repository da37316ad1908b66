"""The part of a check's report that shows recorded peers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from checksame.checks import CaseResult, Finding, Result
from checksame.goldens.witness import RECORDED, Difference, Goldens, RecordedResults
from checksame.problem.named import Selected
from checksame.report.findings import aligned, grouped


@dataclass(frozen=True)
class Recorded:
    goldens: Goldens
    rows: Sequence[tuple[Selected, CaseResult]]
    asked_for: bool = False  # by --recorded or --golden

    @property
    def _compared(self) -> list[tuple[Selected, RecordedResults]]:
        return [(selected, ran.witnessed) for selected, ran in self.rows if ran.witnessed]

    @property
    def findings(self) -> list[Finding]:
        return [r.finding for _, found in self._compared for r in found.results.values() if r.finding]

    @property
    def missing(self) -> list[str]:
        """The cases that lack a recording. Empty if no case has one, as with a user's own case files."""
        return [each.key for each, _ in self.rows if not self.goldens.of(each)] if self._compared else []

    def summary(self) -> list[str]:
        outcomes = [result.outcome for _, found in self._compared for result in found.results.values()]
        agree = f"{outcomes.count('pass')} of {len(outcomes)} outputs agree with the reference"
        return [f"recorded peers, not run here: {agree}"] if outcomes else []

    def table(self, cell: Callable[[Result], str]) -> list[str]:
        names = sorted({name for _, found in self._compared for name in found.results})
        if not names:
            return []
        rows = [
            ["case", *(name.removesuffix(RECORDED) for name in names)],
            ["", *[RECORDED.strip()] * len(names)],
        ]
        for selected, found in self._compared:
            cells = (cell(found.results[name]) if name in found.results else "-" for name in names)
            rows.append([selected.key, *cells])
        recordings = (each for selected, _ in self._compared for each in self.goldens.of(selected))
        sources = ((r.backend, f"{r.versions.get('backend', '')} on {r.device}") for r in recordings)
        title = "Recordings of peers, not run here: sampled rows against the same reference"
        return [title, *aligned(rows), *grouped("recorded", sources)]

    def differences(self, backend: str) -> list[str]:
        worst: dict[str, tuple[Difference, str]] = {}
        for selected, found in self._compared:
            for (live, name), each in found.differences.items():
                if live == backend and (name not in worst or each.largest > worst[name][0].largest):
                    worst[name] = (each, selected.case.name)
        if not worst:
            return []
        rows = [["a", "b", "|a - b|", "|a - ref|", "|b - ref|", "case"]]
        for name, (each, case) in sorted(worst.items()):
            sizes = (each.largest, each.live_error, each.recorded_error)
            rows.append([backend, name, *(f"{size:.2e}" for size in sizes), case])
        return ["Largest difference from each recording", *aligned(rows)]

    def json(self, result_json: Callable[[Result], dict[str, Any]]) -> list[dict[str, Any]]:
        entries = []
        for selected, found in self._compared:
            for recording, (name, result) in zip(
                self.goldens.of(selected), found.results.items(), strict=True
            ):
                apart = {
                    live: each.largest for (live, other), each in found.differences.items() if other == name
                }
                source = {"versions": recording.versions, "device": recording.device}
                case = {"name": recording.name, "reduced": recording.reduced}
                entries.append({**case, **result_json(result), **source, "differences": apart})
        return entries
