"""The parts that the reports of `check` and `fuzz` share."""

import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from checksame.checks import BackendInfo, Finding
from checksame.checks.results import AGAINST
from checksame.problem.case_file import to_table
from checksame.problem.describe import briefly as first_two
from checksame.problem.describe import describe
from checksame.report.text import printable
from checksame.running.runner import Runner


def short_names(runner: Runner) -> dict[str, str]:
    """Map each backend's name to the one shown: `mine.py:f` for a long path, unless two would be alike."""
    short = {backend.name: backend.name.rpartition("/")[2] for backend in runner.backends}
    alike = Counter(short.values())
    return {name: shown if alike[shown] == 1 else name for name, shown in short.items()}


def label(backend: BackendInfo, names: Mapping[str, str] = {}) -> str:
    name = names.get(backend.name, backend.name)
    return f"{name} (emulated)" if backend.contract.emulated else name


def aligned(rows: Sequence[Sequence[str]], indent: str = "") -> list[str]:
    """Lay rows out in plain columns. Nothing is cut or wrapped, so that a log can be searched."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def again(source: str, finding: Finding, runner: Runner, *flags: str) -> str:
    """Return the command that repeats a finding."""
    words = [
        "checksame",
        "check",
        source,
        "--backend",
        finding.backend,
        *flags,
        *["--strict"] * runner.strict,
    ]
    if finding.check == AGAINST:
        words += ["--against", runner.against]
    return shlex.join(words)


def finding_lines(
    finding: Finding, witnesses: Sequence[str] = (), command: str = "", names: Mapping[str, str] = {}
) -> list[str]:
    """Describe a finding in full. `witnesses` passed the same case, and `names` come from `short_names`."""
    backend, *witnesses = (names.get(name, name) for name in (finding.backend, *witnesses))
    name = f"{finding.case.name}: " if finding.case.name else ""
    lines = [f"{'KNOWN' if finding.known else 'FAIL'} {backend}  {name}{describe(finding.case)}"]
    if finding.known:
        lines.append(f"  {finding.known}")
    first, *rest = finding.message.split("\n")
    lines += [f"  {line}" for line in (f"{finding.check}: {first}", *rest)]
    if witnesses:
        lines.append(f"  agree with the reference: {', '.join(witnesses)}")
    if command:
        lines.append(f"  again: {command}")
    return [printable(line) for line in lines]


def grouped(title: str, reasons: Iterable[tuple[str, str]], briefly: bool = False) -> list[str]:
    """Turn (backend, reason) pairs into a line for each reason. `briefly` names at most two backends."""
    by_reason: dict[str, dict[str, None]] = {}
    for who, why in reasons:
        by_reason.setdefault(why, {})[who] = None
    listed = first_two if briefly else ", ".join
    return [printable(f"{title}: {listed(list(who))}: {why}") for why, who in by_reason.items()]


def finding_json(finding: Finding) -> dict[str, Any]:
    fields = {"backend": finding.backend, "check": finding.check, "message": finding.message}
    fields["cause"] = finding.cause or finding.check
    return fields | {"case": to_table(finding.case)} | ({"title": finding.known} if finding.known else {})


def runner_json(runner: Runner) -> Mapping[str, Any]:
    backends = [
        {"name": b.name, "version": b.version, "emulated": b.contract.emulated} for b in runner.backends
    ]
    return {"device": runner.device_name, "backends": backends, "unavailable": runner.unavailable}
