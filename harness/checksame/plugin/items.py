"""The suite's two kinds of test. Each leaves a record of plain values, for the controller's summary."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import pytest

from checksame.checks import Finding
from checksame.checks.table import FUZZED
from checksame.errors import ChecksameError, UnavailableError
from checksame.fuzz import Budget, Campaign, Limits, Scope
from checksame.fuzz.draw.checks import declared_checks, rotation
from checksame.fuzz.draw.space import admits_cases
from checksame.fuzz.saved import earlier_failures
from checksame.fuzz.tally import Tally
from checksame.fuzz.words import scope_from
from checksame.plugin.choices import CHOICES, Choices
from checksame.plugin.fixtures import require_gpu_unless_optional
from checksame.plugin.summary import RECORD, Record
from checksame.problem.named import Selected
from checksame.report.findings import again, finding_json, finding_lines, label
from checksame.report.fuzz.terminal import FuzzReport
from checksame.report.text import printable
from checksame.running.conclusion import Coverage
from checksame.running.runner import Runner

PROPERTIES = ("output", *FUZZED, "steps")
_LACKS = {
    "stream": "needs a GPU",
    "serving": "the backend has no append, step_rope or step_metadata",
}


def scope_of(choices: Choices) -> Scope:
    words = {
        key: choices.get(key) for key in ("dtype", "head_dim", "page_size", "options", "without", "heads")
    }
    settings = [*choices.get("set", []), *(f"window_left={widths}" for widths in choices.get("window", []))]
    return scope_from(**words, options_at_once=choices.get("options_at_once", 2), settings=settings)


class _Test(pytest.Item):
    def __init__(
        self, *, name: str, parent: pytest.Collector, runner: Callable[[], Runner], **node: Any
    ) -> None:
        # An id that pytest derives keeps the brackets in the name, and --lf then fails to match it.
        super().__init__(name, parent, nodeid=f"{parent.nodeid}::{name}", **node)
        self._backend, self._runner, self._choices = parent.name, runner, self.config.stash[CHOICES]

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.config.rootpath / "checksame", 0, f"{self._backend} {self.name}"

    def runtest(self) -> None:
        self._record = self.stash[RECORD] = Record(
            backend=self._backend,
            device="",
            seed=None,
            compared=0,
            declined={},
            tolerated=[],
            unchecked={},
            findings=[],
            files={},
        )
        require_gpu_unless_optional(self._choices)
        try:
            runner = self._runner()
            if runner.broken:
                pytest.fail(runner.broken, pytrace=False)
            emulated = label(runner.backends[0]).removeprefix(runner.backends[0].name)
            self._record["device"] = runner.device_name + emulated
            self._run(runner)
        except UnavailableError as error:
            reason = printable(str(error))
        except ChecksameError as error:
            raise pytest.fail.Exception(printable(f"checksame: {error}"), pytrace=False) from None
        else:
            return
        self._choices.missing(reason)

    def _run(self, runner: Runner) -> None:
        raise NotImplementedError

    def repr_failure(self, excinfo: Any, style: Any = None) -> Any:
        if excinfo.errisinstance(pytest.fail.Exception):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def _skip(self, reason: str) -> NoReturn:
        raise pytest.skip.Exception(printable(reason), _use_item_location=True)

    def _note(self, finding: Finding, lines: Sequence[str], file: Path | None = None) -> None:
        found = finding_json(finding) | {"file": file and str(file), "lines": list(lines)}
        self._record["findings"].append(found)


class CaseTest(_Test):
    def __init__(self, *, selected: Selected, **node: Any) -> None:
        super().__init__(**node)
        self._selected = selected
        if selected.reduced:
            self.user_properties.append(("reduced", "fewer heads or tokens, for a CPU"))

    def _run(self, runner: Runner) -> None:
        case = self._selected.case
        if refusal := runner.backends[0].contract.refusal(case):
            self._skip(f"unsupported: {refusal}")
        try:
            runner.admit(case)
        except ChecksameError as error:
            raise UnavailableError(str(error)) from None
        (result,) = runner.run(case).results.values()
        coverage = Coverage()
        coverage.add(case, result)
        self._record["declined"] = dict(coverage.reasons.get("declined", {}))
        self._record["tolerated"] = [m.tolerated for m in result.measures.values() if m.tolerated]
        self._record["compared"] = int(result.outcome in ("pass", "fail"))
        self._record["unchecked"] = dict.fromkeys(result.measures, "") | result.skipped
        if result.outcome == "unavailable":
            raise ChecksameError(f"{result.backend} could not run: {result.reason}")
        if result.outcome == "unsupported":
            self._skip(f"unsupported: {result.reason}")
        if finding := result.finding:
            lines = finding_lines(finding, command=again(self._selected.source, finding, runner))
            self._note(finding, lines)
            if finding.known:
                pytest.xfail(printable(f"known: {finding.known}"))
            pytest.fail("\n".join(lines), pytrace=False)


class FuzzTest(_Test):
    def __init__(self, *, subject: str, **node: Any) -> None:
        super().__init__(**node)
        self._subject = subject

    def _run(self, runner: Runner) -> None:
        summary = self._campaign(runner).run()
        files, (tally,) = self._record["files"], summary.tallies.values()
        report = FuzzReport(runner, summary, write=lambda path, data: files.update({path.name: data}))
        report.save_new_findings(self._choices.save)
        report.save_scripts_of_mods(self._choices.save)
        self._record["declined"] = dict(tally.coverage.reasons.get("declined", {}))
        self._record["tolerated"] = list(tally.tolerated)
        self._record["compared"] = tally.outcomes["pass"] + tally.outcomes["fail"]
        self._record["unchecked"] = dict.fromkeys(tally.applied, "") | tally.never_applied
        self.user_properties += [("seed", summary.seed), ("examples", summary.examples)]
        for finding in summary.known.values():
            self._note(finding, finding_lines(finding))
        failures = []
        for group in summary.groups:
            failures.append("\n".join(lines := report.group_lines(group)))
            self._note(group.finding, lines, report.files[group.finding])
        if summary.cut_short == "interrupted":
            if not failures:
                raise KeyboardInterrupt
            self.session.shouldstop = "interrupted"
        if failures:
            pytest.fail("\n\n".join(failures), pytrace=False)
        if tally.coverage.unavailable:
            raise ChecksameError(summary.error)
        if not tally.outcomes["pass"] and summary.known:
            pytest.xfail(printable(f"known: {next(iter(summary.known.values())).known}"))
        self._skip_if_idle(tally)

    def _campaign(self, runner: Runner) -> Campaign:
        choices, (info,) = self._choices, runner.backends
        scope, budget = scope_of(choices), choices.budget
        checks = rotation(info.abilities, choices.device != "cpu") + declared_checks(info.contract)
        if self._subject in FUZZED and self._subject not in checks:
            self._skip(_LACKS.get(self._subject, f"the backend has no {self._subject}"))
        if not admits_cases(scope.narrow(info.contract)):
            self._skip("unsupported: the backend serves no case within the limits of [tool.checksame]")
        limits = Limits.on(runner.device.type, runner.free_bytes)
        limits = limits.up_to(choices.get("max_keys"), choices.get("max_queries"))
        self._record["seed"] = seed = choices.seed_for(self._subject)
        spent = Budget(budget["examples"], budget["time"], budget["shrink_time"], budget["max_findings"])
        earlier = earlier_failures(choices.working_folder / choices.save, [info.name])
        return Campaign(runner, spent, seed, scope, limits, only=self._subject, earlier=earlier)

    def _skip_if_idle(self, tally: Tally) -> None:
        """Skip a fuzz test whose check applied to no case, so that a pass means that the check ran."""
        if not tally.outcomes["pass"]:
            reason = next((why for why, _ in tally.declined.most_common(1)), "no example ran")
            self._skip(f"unsupported: {reason}")
        if self._subject in FUZZED and not tally.applied[self._subject]:
            self._skip(f"not checked: {tally.skipped.get(self._subject, 'it applied to no example')}")
