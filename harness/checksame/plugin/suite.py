"""The collectors of the suite: for each backend, the named cases and then the fuzzed properties."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import pytest

from checksame.backends.registry import names_of, registered
from checksame.errors import ChecksameError, UnavailableError
from checksame.plugin.choices import CHOICES
from checksame.plugin.fixtures import select_cases
from checksame.plugin.items import PROPERTIES, CaseTest, FuzzTest, scope_of
from checksame.problem.named import Selected
from checksame.report.text import printable
from checksame.running.isolation import IsolatedRunner
from checksame.running.known import BUILT_IN_FAULTS, load_faults, warnings_about
from checksame.running.runner import Runner


class Suite(pytest.Collector):
    def collect(self) -> Iterator[pytest.Collector]:
        choices = self.config.stash[CHOICES]
        self.add_marker("checksame")
        try:
            scope_of(choices)
            cases = select_cases(choices.get("cases", []), choices)
            backends = {
                written if ":" in spec else name: name
                for written, spec in choices.backends.items()
                for name in names_of(spec)
            }
        except ChecksameError as error:
            raise self.CollectError(printable(f"checksame: {error}")) from None
        backends = backends or {name: name for name, entry in registered().items() if entry.default}
        for name, spec in backends.items():
            yield BackendTests.from_parent(self, name=printable(name), spec=spec, cases=cases)


class BackendTests(pytest.Collector):
    """Collects one backend's tests. They share one runner, and so one worker process."""

    def __init__(self, *, spec: str, cases: Sequence[Selected], **node: Any) -> None:
        super().__init__(**node)
        self.spec, self._cases = spec, cases
        self._runner: Runner | None = None
        self._unavailable = ""
        self.config.add_cleanup(self.teardown)

    def collect(self) -> Iterator[pytest.Item]:
        if ":" in self.spec:  # a user's module that does not import is one error, not one for each test
            try:
                self.runner()
            except UnavailableError:
                pass
            except ChecksameError as error:
                raise self.CollectError(printable(f"checksame: {error}")) from None
        seen = Counter[str]()
        for selected in self._cases:
            name = printable(selected.case.name)
            seen[name] += 1
            if seen[name] > 1:
                name += f"-{seen[name]}"
            yield CaseTest.from_parent(self, name=f"case[{name}]", runner=self.runner, selected=selected)
        for name in PROPERTIES:
            yield FuzzTest.from_parent(self, name=f"fuzz[{name}]", runner=self.runner, subject=name)

    def runner(self) -> Runner:
        if self._runner is None and not self._unavailable:
            try:
                self._runner = self._start()
            except UnavailableError as error:
                self._unavailable = str(error)
        if self._runner is None:
            raise UnavailableError(self._unavailable)
        return self._runner

    def _start(self) -> Runner:
        choices = self.config.stash[CHOICES]
        built_in = [] if choices.get("no_known") else [BUILT_IN_FAULTS]
        faults = load_faults([*choices.get("known", []), *built_in])
        for warning in warnings_about(faults):
            warnings.warn(f"checksame: {printable(warning)}", pytest.PytestWarning, stacklevel=1)
        options = {"strict": choices.get("strict", False), "known": faults}
        if choices.get("in_process"):
            return Runner([self.spec], choices.device, **options)
        if timeout := choices.get("timeout"):
            options["timeout"] = timeout
        return IsolatedRunner([self.spec], choices.device, **options)

    def teardown(self) -> None:
        if self._runner:
            self._runner.close()
        self._runner = None
