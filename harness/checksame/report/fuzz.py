"""The report of `checksame fuzz`, and the case files of its findings."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from checksame.checks import Finding, Runner
from checksame.fuzz import Summary
from checksame.problem.case import FEATURES
from checksame.problem.case_file import digest, to_toml
from checksame.problem.describe import count
from checksame.report.files import Verdict, write_text
from checksame.report.findings import again, aligned, finding_json, finding_lines, grouped, label, runner_json
from checksame.report.text import printable

_OUTCOMES = ("pass", "fail", "known", "unsupported")


@dataclass
class FuzzReport:
    runner: Runner
    summary: Summary
    files: dict[Finding, Path] = field(default_factory=dict)

    def save_new_findings(self, folder: Path) -> None:
        for finding in self.summary.findings:
            if finding not in self.files:
                path = folder / f"{digest(finding.case)}.toml"
                comment = "".join(f"# {line}\n" for line in finding_lines(finding))
                write_text(path, comment + to_toml(finding.case))
                self.files[finding] = path

    @property
    def verdict(self) -> Verdict:
        return "fail" if self.summary.findings else "error" if self.error else "pass"

    @property
    def error(self) -> str:
        tallies = self.summary.tallies
        if self.summary.findings or any(tally.outcomes["pass"] for tally in tallies.values()):
            return ""
        reasons = [f"{name}: {why}" for name, t in tallies.items() for why, _ in t.declined.most_common(1)]
        return f"nothing was compared ({'; '.join(reasons) or 'no case passed or failed'})"

    def lines(self) -> list[str]:
        summary = self.summary
        sections = [self._table(), self._notes()]
        sections += [finding_lines(finding) for finding in summary.known.values()]
        for finding in summary.findings:
            path = self.files.get(finding)
            command = again(str(path), finding, self.runner) if path else ""
            sections.append(finding_lines(finding, (), command))
            if path is None:
                sections.append([f"  {line}" for line in to_toml(finding.case).splitlines()])
        total = (
            f"{count(summary.examples, 'example')} in {summary.seconds:.1f} s on {self.runner.device_name}"
        )
        sections.append([f"{self.verdict.upper()}: {total}, seed {summary.seed}"])
        return [line for section in sections if section for line in (*section, "")][:-1]

    def _table(self) -> list[str]:
        rows = [["backend", *_OUTCOMES, "largest share of the bound (output/LSE)"]]
        for backend in self.runner.backends:
            tally = self.summary.tallies[backend.name]
            shares = f"{tally.share:.2f}" if tally.outcomes["pass"] else "-"
            shares += "" if tally.lse_share is None else f"/{tally.lse_share:.2f}"
            shares += f", {tally.lower_precision} at lower precision" if tally.lower_precision else ""
            rows.append([label(backend), *(str(tally.outcomes[outcome]) for outcome in _OUTCOMES), shares])
        return aligned(rows)

    def _notes(self) -> list[str]:
        summary, tallies = self.summary, self.summary.tallies.items()
        notes = grouped("unavailable", self.runner.unavailable.items())
        skipped = (
            (name, f"{check} ({why})") for name, t in tallies for check, why in t.never_applied.items()
        )
        notes += grouped("not checked", skipped)
        idle = [
            (name, t.declined.most_common(1)) for name, t in tallies if not (t.applied or t.outcomes["fail"])
        ]
        notes += grouped(
            "never ran", ((name, why[0][0] if why else "outside the limits") for name, why in idle)
        )
        if reached := [f"{name} {summary.features[name]}" for name in FEATURES if summary.features[name]]:
            notes.append(f"reached: {', '.join(reached)}")
        if summary.cut_short:
            notes.append(printable(f"ended early: {summary.cut_short}"))
        return notes

    def json(self) -> dict[str, Any]:
        summary = self.summary
        files = {finding: str(path) for finding, path in self.files.items()}
        return {
            **({"error": self.error} if self.error else {}),
            **runner_json(self.runner),
            "seed": summary.seed,
            "examples": summary.examples,
            "seconds": summary.seconds,
            "ended_early": summary.cut_short or None,
            "features": dict(summary.features),
            "findings": [finding_json(f) | {"file": files.get(f)} for f in summary.findings],
            "known": [finding_json(finding) for finding in summary.known.values()],
            "results": [
                {
                    "backend": name,
                    **{outcome: tally.outcomes[outcome] for outcome in _OUTCOMES},
                    "share": tally.share,
                    "lse_share": tally.lse_share,
                    "lower_precision": tally.lower_precision,
                    "declined": dict(tally.declined),
                    "skipped": tally.never_applied,
                }
                for name, tally in summary.tallies.items()
            ],
        }
