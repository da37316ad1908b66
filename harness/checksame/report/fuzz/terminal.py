"""The report of `checksame fuzz`, and the case files and scripts of its findings."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from checksame.checks import Finding
from checksame.errors import ChecksameError
from checksame.fuzz import Summary
from checksame.fuzz.findings.grouping import Group
from checksame.fuzz.reach import EDGES
from checksame.fuzz.saved import case_path
from checksame.problem.case import FEATURE_NAMES, Case
from checksame.problem.case_file import to_toml
from checksame.problem.describe import briefly, count
from checksame.report.files import Verdict, write_bytes
from checksame.report.findings import (
    again,
    finding_json,
    finding_lines,
    grouped,
    runner_json,
    short_names,
)
from checksame.report.script.write import DATA_SUFFIX, Script, write_script
from checksame.report.summary import Row, backend_table, known_lines, paragraphs, unavailable_lines, wrapped
from checksame.report.text import printable
from checksame.running.conclusion import coverage_line
from checksame.running.runner import Runner

_OUTCOMES = ("pass", "fail", "known", "unsupported")
_IN_ONE_CALL = ("output", "lse", "run", "crash", "hang")
_NOTABLE_COMPILING = 5.0  # seconds


def _in_one_call(finding: Finding) -> bool:
    return finding.check in _IN_ONE_CALL and not (finding.case.checks or finding.case.after)


def _script_by_worker(runner: Runner, case: Case, backend: str, message: str) -> Script | None:
    return write_script(case, backend, message, runner.backend(backend).contract)


@dataclass
class FuzzReport:
    runner: Runner
    summary: Summary
    files: dict[Finding, Path] = field(default_factory=dict)
    scripts: dict[Finding, Path] = field(default_factory=dict)
    write: Callable[[Path, bytes], None] = write_bytes

    def save_new_findings(self, folder: Path) -> None:
        for finding in self.summary.findings:
            if finding not in self.files:
                self._save(finding, folder)

    def _save(self, finding: Finding, folder: Path) -> None:
        """Write the case file, and a script if one plain call shows the fault. Names include the backend."""
        stem = case_path(folder, finding).with_suffix("")
        comment = "".join(f"# {line}\n" for line in finding_lines(finding))
        self.write(path := stem.with_suffix(".toml"), (comment + to_toml(finding.case)).encode())
        self.files[finding] = path
        info = next(info for info in self.runner.backends if info.name == finding.backend)
        if _in_one_call(finding) and not info.contract.own_features:
            script = write_script(finding.case, info.name, finding.message, info.contract, info.version)
            self._save_script(finding, folder, script)

    def save_scripts_of_mods(self, folder: Path) -> None:
        """Write reproducer scripts for the failures of backends that define a `mask_mod` or `score_mod`.

        Those functions exist only in the backend's worker process, so call this when the worker is idle.
        """
        with_mods = {info.name for info in self.runner.backends if info.contract.own_features}
        for finding in self.summary.findings:
            if finding.backend in with_mods and _in_one_call(finding):
                try:
                    script = self.runner.call(
                        _script_by_worker, finding.case, finding.backend, finding.message
                    )
                except ChecksameError as error:
                    raise ChecksameError(f"no script was written for {finding.backend}: {error}") from error
                self._save_script(finding, folder, script)

    def _save_script(self, finding: Finding, folder: Path, script: Script | None) -> None:
        if script:
            stem = case_path(folder, finding).with_suffix("")
            self.write(stem.with_suffix(DATA_SUFFIX), script.data)
            self.write(path := stem.with_suffix(".py"), script.text.encode())
            self.scripts[finding] = path

    def progress(self) -> str:
        summary = self.summary
        found = count(len(summary.groups), "finding")
        if summary.known:
            found += f", {len(summary.known)} known"
        return f"seed {summary.seed}: {count(summary.examples, 'example')}, {found}"

    @property
    def verdict(self) -> Verdict:
        return "fail" if self.summary.findings else "error" if self.error else "pass"

    @property
    def error(self) -> str:
        return "" if self.summary.findings else self.summary.error

    def lines(self, verbose: bool = False) -> list[str]:
        summary, names = self.summary, short_names(self.runner)
        sections = [self._table(names)]
        if verbose:
            sections += [self._notes(names, verbose), self._reach()]
            sections += [finding_lines(finding, names=names) for finding in summary.known.values()]
        else:
            sections.append(wrapped(known_lines(summary.known.values(), names) + self._notes(names, verbose)))
        sections += map(self.group_lines, summary.groups)
        total = (
            f"{count(summary.examples, 'example')} in {summary.seconds:.1f} s on {self.runner.device_name}"
        )
        compared = coverage_line(tally.coverage for tally in summary.tallies.values())
        outcome = "; ".join(filter(None, (compared, self.error)))
        return paragraphs(
            *sections, [printable(f"{self.verdict.upper()}: {total}, seed {summary.seed}: {outcome}")]
        )

    def group_lines(self, group: Group) -> list[str]:
        finding, path = group.finding, self.files.get(group.finding)
        command = again(str(path), finding, self.runner) if path else ""
        lines = finding_lines(finding, group.witnesses, command, short_names(self.runner))
        if finding in self.scripts:
            lines.append(
                printable(f"  without checksame: {shlex.join(['python', str(self.scripts[finding])])}")
            )
        lines.append(f"  seen in {count(group.count, 'example')}, first in example {group.example}")
        return lines if path else lines + [f"  {line}" for line in to_toml(finding.case).splitlines()]

    def _group_json(self, group: Group) -> dict[str, Any]:
        paths = {"file": self.files.get(group.finding), "script": self.scripts.get(group.finding)}
        seen = {"count": group.count, "first_example": group.example, "first_seconds": group.seconds}
        return finding_json(group.finding) | {key: path and str(path) for key, path in paths.items()} | seen

    def _stale(self) -> list[str]:
        """Warn of known faults that never showed, though the backend passed cases with their features."""
        seen = {title for _, title in self.summary.known}
        return [
            f"{title!r} never showed in {count(passes, 'example')} with its features: is it mended?"
            for title, passes in self.summary.spared.items()
            if title not in seen
        ]

    def _table(self, names: dict[str, str]) -> list[str]:
        tallies = ((backend, self.summary.tallies[backend.name]) for backend in self.runner.backends)
        rows = [Row(b, t.coverage, t.share if t.coverage.passed else None, t.lse_share) for b, t in tallies]
        return backend_table(rows, names)

    def _notes(self, names: dict[str, str], verbose: bool) -> list[str]:
        said: dict[str, list[tuple[str, str]]] = defaultdict(list)  # by title: a backend, and the text
        for backend, tally in self.summary.tallies.items():
            name = names[backend]
            said["note"] += [(name, f"{what}; --strict fails that") for what in tally.tolerated]
            if tally.lower_precision:
                examples = count(tally.lower_precision, "example")
                said["lower precision"].append((name, f"16-bit scores in {examples}; --strict fails that"))
            if tally.unconfirmed:
                examples = count(tally.unconfirmed, "example")
                said["unconfirmed"].append((name, f"{examples} just past the bound, but not on fresh values"))
            if verbose or len(names) <= 2:
                said["not checked"] += [
                    (name, f"{check} ({why})") for check, why in tally.never_applied.items()
                ]
            if not (tally.applied or tally.coverage.failed):
                why = next((why for why, _ in tally.declined.most_common(1)), "outside the limits")
                said["never ran"].append((name, why))
            if tally.avoided:
                settings = ", ".join(tally.avoided) if verbose else briefly(tally.avoided)
                said["always declined, so seldom drawn"].append((name, settings))
            if tally.left_early:
                said["left early"].append((name, "it has as many findings as --max-findings allows"))
        notes = unavailable_lines(self.runner, verbose)
        notes += [line for title, reasons in said.items() for line in grouped(title, reasons)]
        notes += [printable(f"stale known fault: {warning}") for warning in self._stale()]
        if verbose or self.summary.compile_seconds >= _NOTABLE_COMPILING:
            notes.append(self._compiling())
        if missed := [name for name in EDGES if not self.summary.edges[name]]:
            notes.append(f"not reached: {', '.join(missed) if verbose else briefly(missed)}")
        if self.summary.cut_short:
            notes.append(printable(f"ended early: {self.summary.cut_short}"))
        return (
            notes
            if verbose
            else [*notes, "--verbose counts the features, edges and checks that were reached"]
        )

    def _compiling(self) -> str:
        summary = self.summary
        share = summary.compile_seconds / summary.busy_seconds if summary.busy_seconds else 0.0
        return f"{count(summary.specialisations, 'specialisation')}; compiling took {share:.0%} of the time"

    def _reach(self) -> list[str]:
        """Return report lines that count the examples by feature, by edge condition and by check."""
        summary = self.summary
        applied = sum((tally.applied for tally in summary.tallies.values()), Counter())
        counts = {
            "reached": [
                f"{name} {summary.features[name]}" for name in FEATURE_NAMES if summary.features[name]
            ],
            "edges": [f"{name}: {summary.edges[name]}" for name in EDGES if summary.edges[name]],
            "checks": [f"{name} {number}" for name, number in applied.most_common()],
        }
        return [f"{title}: {', '.join(items)}" for title, items in counts.items() if items]

    def json(self) -> dict[str, Any]:
        summary = self.summary
        return {
            **({"error": self.error} if self.error else {}),
            **runner_json(self.runner),
            "seed": summary.seed,
            "examples": summary.examples,
            "compared": summary.compared,
            "drawn": summary.drawn,
            "coverage": {name: tally.coverage.counts() for name, tally in summary.tallies.items()},
            "seconds": summary.seconds,
            "specialisations": summary.specialisations,
            "compile_seconds": summary.compile_seconds,
            "busy_seconds": summary.busy_seconds,
            "ended_early": summary.cut_short or None,
            "features": dict(summary.features),
            "edges": dict(summary.edges),
            "findings": [self._group_json(group) for group in summary.groups],
            "stale": self._stale(),
            "known": [finding_json(finding) for finding in summary.known.values()],
            "results": [
                {
                    "backend": name,
                    **{outcome: tally.outcomes[outcome] for outcome in _OUTCOMES},
                    "share": tally.share,
                    "lse_share": tally.lse_share,
                    "lower_precision": tally.lower_precision,
                    "unconfirmed": tally.unconfirmed,
                    "checks": dict(tally.applied),
                    "declined": dict(tally.declined),
                    "avoided": tally.avoided,
                    "skipped": tally.never_applied,
                }
                for name, tally in summary.tallies.items()
            ],
        }
