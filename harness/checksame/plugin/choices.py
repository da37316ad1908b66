"""What a pytest run asks for: its flags, over `[tool.checksame]`, over the profile's defaults."""

import argparse
import math
import secrets
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import pytest

from checksame.errors import ChecksameError
from checksame.settings import PROFILES, find_settings

_BUDGETS: dict[str, dict[str, Any]] = {
    "quick": {"examples": 20, "seed": 0, "shrink_time": 5, "max_findings": 1},
    "nightly": {"time": 120, "seed": None, "shrink_time": 30, "max_findings": 5},
}
_HYPOTHESIS_EXAMPLES = {"quick": 50, "nightly": 2000}


def _positive(convert: Callable[[str], float]) -> Callable[[str], float]:
    def positive(text: str) -> float:
        if not (value := convert(text)) > 0:
            raise argparse.ArgumentTypeError(f"must be positive, not {text}")
        return value

    return positive


def add_options(group: pytest.OptionGroup) -> None:
    def add(flag: str, text: str, key: str = "", **how: Any) -> None:
        name = f"checksame_{key or flag.replace('-', '_')}"
        group.addoption(f"--checksame-{flag}", dest=name, default=None, help=text, **how)

    group.addoption(
        "--checksame", action="store_true", help="Collect the suite for the backends of [tool.checksame]."
    )
    several = {"action": "append", "metavar": "NAME"}
    add(
        "backend", "Collect the suite for a name, module:function or file.py:function.", "backends", **several
    )
    add("case", "A named case, group, file or folder, in place of all named cases.", "cases", **several)
    add("profile", "quick (the default; repeatable) or nightly.", type=str.lower, choices=PROFILES)
    add("require", "Fail on a missing GPU or backend, or one that declines most cases.", action="store_true")
    add("device", "cpu, cuda or cuda:N. By default, a GPU for each xdist worker.", metavar="DEVICE")
    add("strict", "Fail what is otherwise only noted, such as lower precision.", action="store_true")
    add(
        "in-process",
        "No worker process: for debuggers. Crashes and hangs are not caught.",
        action="store_true",
    )
    add("examples", "For each fuzzed property.", type=_positive(int), metavar="N")
    add("time", "For each fuzzed property.", type=_positive(float), metavar="SECONDS")
    add("seed", "Repeats a run's fuzzing.", type=int, metavar="N")
    add("save", "The folder for failing cases and scripts (failures).", type=Path, metavar="DIR")
    add("json", "Write the findings of all workers to this file.", type=Path, metavar="FILE")


@contextmanager
def as_usage_error() -> Iterator[None]:
    try:
        yield
    except ChecksameError as error:
        raise pytest.UsageError(f"checksame: {error}") from None


class Choices:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._from_controller = getattr(config, "workerinput", {}).get("checksame", {})
        self.settings = find_settings(config.invocation_params.dir)
        if not self.settings.values:
            self.settings = find_settings(config.rootpath)
        self.collects_suite = bool(config.getoption("checksame") or self._flag("backends"))
        self.profile = self.get("profile", "quick")
        self.budget = self._budget()
        self.seed: int = self._from_controller.get("seed", self.budget["seed"])
        if self.seed is None:
            self.seed = secrets.randbelow(10**6)
        self.save = Path(self.get("save", "failures"))
        self.working_folder = config.invocation_params.dir

    def _flag(self, key: str) -> Any:
        return self._config.getoption(f"checksame_{key}", None)

    def get(self, key: str, default: Any = None) -> Any:
        return self.settings.get(key, default) if self._flag(key) is None else self._flag(key)

    @property
    def backends(self) -> dict[str, str]:
        """Map each backend as the user wrote it to the same with its file path resolved.

        The written form names the backend's tests, so that the names are the same on every machine.
        """
        if flags := self._flag("backends"):
            return {spec: spec for spec in flags}
        return {spec: self.settings.backend(spec) for spec in self.settings.values.get("backends", [])}

    def _budget(self) -> dict[str, Any]:
        """Merge the fuzzing budget from the profile's defaults, the settings and the flags, in that order.

        A later source that sets either `time` or `examples` overrides both of the earlier one's.
        """
        flags = {key: self._flag(key) for key in ("time", "examples", "seed") if self._flag(key) is not None}
        budget: dict[str, Any] = {}
        for layer in (_BUDGETS[self.profile], self.settings.get(self.profile, {}), flags):
            if layer.keys() & {"time", "examples"}:
                budget |= {"time": math.inf, "examples": math.inf}
            budget |= layer
        return budget

    def seed_for(self, name: str) -> int:
        """Return a fuzz test's seed. Under `--dist each` all workers run all tests, so each gets its own."""
        return zlib.crc32(f"{self.seed} {name} {self._from_controller.get('stream', '')}".encode())

    @cached_property
    def device(self) -> str:
        import torch

        wanted = self.get("device", "cuda" if torch.cuda.is_available() else "cpu").lower()
        if wanted == "cuda" and "rank" in self._from_controller and torch.cuda.device_count():
            return f"cuda:{self._from_controller['rank'] % torch.cuda.device_count()}"
        return str(wanted)

    @property
    def lacks_gpu(self) -> bool:
        """Whether the run fell back to the CPU, without being asked to."""
        return self.device == "cpu" and self.get("device") is None

    def missing(self, reason: str) -> NoReturn:
        __tracebackhide__ = True
        if self.get("require"):
            pytest.fail(f"{reason} (--checksame-require)", pytrace=False)
        raise pytest.skip.Exception(reason, _use_item_location=True)

    def load_hypothesis_profile(self) -> None:
        """Apply a named profile to the user's own Hypothesis tests. By default, leave them alone."""
        if self.get("profile") is None or self._config.getoption("hypothesis_profile", None):
            return
        from hypothesis import HealthCheck, settings

        quick = self.profile == "quick"
        settings.register_profile(
            f"checksame-{self.profile}",
            max_examples=_HYPOTHESIS_EXAMPLES[self.profile],
            derandomize=quick,
            database=None,
            deadline=None,
            print_blob=not quick,
            suppress_health_check=list(HealthCheck),
        )
        settings.load_profile(f"checksame-{self.profile}")


CHOICES = pytest.StashKey[Choices]()
