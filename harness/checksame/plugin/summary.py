"""Merges the tests' records into one report. Only the controller writes files; workers may be far away."""

from collections import Counter
from pathlib import Path
from typing import Any, TypedDict

import pytest

from checksame.errors import ChecksameError
from checksame.plugin.choices import Choices
from checksame.report.files import Verdict, remove_stale, write_bytes, write_json
from checksame.report.text import printable


class Record(TypedDict):
    """What one test saw."""

    backend: str
    device: str
    seed: int | None
    compared: int  # cases that passed or failed
    declined: dict[str, int]  # cases inside the contract that it declined, by reason
    tolerated: list[str]  # departures that only a strict run fails
    unchecked: dict[str, str]  # by check: why it did not apply; empty if it did
    findings: list[dict[str, Any]]  # as in the JSON report, with their `lines`
    files: dict[str, bytes]  # to save, by name


RECORD = pytest.StashKey[Record]()


class Summary:
    def __init__(self, choices: Choices) -> None:
        self._choices = choices
        self._records: list[Record] = []
        self._tests: list[dict[str, Any]] = []
        self._findings: dict[tuple[str, ...], dict[str, Any]] = {}
        self._errors: list[str] = []

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        if (path := self._choices.get("json")) and not session.config.getoption("collectonly"):
            remove_stale(self._choices.working_folder / path)

    def pytest_report_header(self) -> str:
        return f"checksame: profile {self._choices.profile}, seed {self._choices.seed}"

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._errors.append(f"{report.nodeid}: {report.longreprtext.strip().splitlines()[-1]}")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        record: Record | None = getattr(report, "checksame", None)
        if report.failed and report.nodeid.startswith("checksame::") and not (record and record["findings"]):
            self._errors.append(report.longreprtext.strip().splitlines()[-1])
        if record is None:
            return
        self._records.append(record)
        facts = {key: record[key] for key in ("backend", "device", "seed", "compared")}
        worker = getattr(report, "worker_id", None)
        self._tests.append({"id": report.nodeid, "outcome": report.outcome, "worker": worker, **facts})
        for found in record["findings"]:
            self._merge(found, report.nodeid)
        for name, data in record["files"].items():
            try:
                write_bytes(self._choices.working_folder / self._choices.save / Path(name).name, data)
            except ChecksameError as error:
                self._errors.append(str(error))

    def _merge(self, found: dict[str, Any], test: str) -> None:
        """Merge the findings into one for each backend and cause, preferring a shrunk case."""
        key = (found["backend"], found.get("title") or found["cause"])
        merged = self._findings.setdefault(key, {**found, "tests": []})
        if found["file"] and not merged["file"]:
            merged |= found
        merged["tests"].append(test)

    def _compared(self) -> Counter[str]:
        compared = Counter[str]()
        for record in self._records:
            compared[record["backend"]] += record["compared"]
        return compared

    def _declined(self, backend: str) -> Counter[str]:
        return sum((Counter(r["declined"]) for r in self._records if r["backend"] == backend), Counter[str]())

    def _listed(self, known: bool) -> list[dict[str, Any]]:
        return [found for found in self._findings.values() if ("title" in found) == known]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.config.getoption("collectonly"):
            return
        idle = [name for name, number in self._compared().items() if not number]
        if self._choices.get("require") and (idle or not self._records):
            self._errors.append(f"nothing was compared on {', '.join(idle) or 'any backend'}")
        for backend, compared in self._compared().items():
            declined = self._declined(backend)
            if declined.total() > compared and (self._choices.get("require") or self._choices.get("strict")):
                self._errors.append(
                    f"{backend} declined {declined.total()} of {declined.total() + compared} cases "
                    f"inside its own contract, most often with: {declined.most_common(1)[0][0]}"
                )
        if session.exitstatus == pytest.ExitCode.INTERRUPTED and not self._errors:
            self._errors.append("interrupted")
        if path := self._choices.get("json"):
            try:
                write_json(self._choices.working_folder / path, self._verdict(), self._json())
            except ChecksameError as error:
                self._errors.append(str(error))
        if self._errors and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _verdict(self) -> Verdict:
        if self._listed(known=False):
            return "fail"
        return "error" if self._errors or not self._compared().total() else "pass"

    def _json(self) -> dict[str, Any]:
        error = next(iter(self._errors), "nothing was compared")
        return {
            **({"error": error} if self._verdict() == "error" else {}),
            "profile": self._choices.profile,
            "seed": self._choices.seed,
            "compared": dict(self._compared()),
            "findings": self._listed(known=False),
            "known": self._listed(known=True),
            "tests": self._tests,
        }

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not (self._records or self._errors):
            return
        lines = [line for backend in self._compared() for line in self._backend_lines(backend)]
        for found in self._listed(known=True):
            lines += ["", *found["lines"]]
        for found in self._listed(known=False):
            shown = len(found["tests"]) == 1 and terminalreporter.config.getoption("tbstyle") != "no"
            lines += ["", *found["lines"][: 1 if shown else None], f"  failed {_tests(found['tests'])}"]
        lines += [f"error: {error}" for error in dict.fromkeys(self._errors)]
        if self._choices.profile != "quick":
            lines.append(f"to draw the same cases again: --checksame-seed={self._choices.seed}")
        terminalreporter.section("checksame")
        for line in lines:
            terminalreporter.line(printable(line))

    def _backend_lines(self, backend: str) -> list[str]:
        records = [record for record in self._records if record["backend"] == backend]
        if not (compared := self._compared()[backend]):
            return [f"{backend}: NOTHING WAS COMPARED; -rs says why"]
        devices = ", ".join(dict.fromkeys(record["device"] for record in records if record["device"]))
        reasons = [item for record in records for item in record["unchecked"].items()]
        applied = {check for check, why in reasons if not why}
        never = {check: why for check, why in reasons if check not in applied}
        lines = [f"{backend}: {compared} case{'s' if compared > 1 else ''} compared on {devices}"]
        if declined := self._declined(backend).total():
            lines.append(f"  declined inside its contract: {declined}")
        tolerated = dict.fromkeys(note for record in records for note in record["tolerated"])
        lines += [f"  note: {note}; --checksame-strict fails that" for note in tolerated]
        return lines + [f"  not checked: {check} ({why})" for check, why in never.items()]


def _tests(ids: list[str]) -> str:
    first = ids[0].rpartition("::")[2]
    return first if len(ids) == 1 else f"{len(ids)} tests, first {first}"
