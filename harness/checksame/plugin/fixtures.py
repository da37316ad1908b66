"""Fixtures and markers for users' own tests. Fixtures are session-scoped, to suit Hypothesis's `@given`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

import pytest

from checksame.errors import ChecksameError, UnavailableError
from checksame.plugin.choices import CHOICES, Choices

if TYPE_CHECKING:
    import torch

    from checksame.checks import Result
    from checksame.problem import Batch, Case
    from checksame.problem.named import Selected

__tracebackhide__ = True


@pytest.fixture(scope="session")
def checksame_device(pytestconfig: pytest.Config) -> "torch.device":
    """This worker's GPU, made the current one; or the CPU."""
    from checksame.backends.registry import choose_device

    choices = pytestconfig.stash[CHOICES]
    require_gpu_unless_optional(choices)
    return choose_device(choices.device)


@pytest.fixture(scope="session")
def checksame_batch(checksame_device: "torch.device") -> Callable[..., "Batch"]:
    """Builds a Batch on that device: from a Case, the keys of a case file, or a Case and changes."""
    from checksame.backends.triton_interpreter import correct_triton_interpreter
    from checksame.problem import Batch
    from checksame.problem.case_file import from_table, settings_from_table
    from checksame.problem.size import require_room

    def build(case: "Case | None" = None, **keys: Any) -> Batch:
        if "requests" in keys:
            keys["requests"] = [list(r) if isinstance(r, tuple) else r for r in keys["requests"]]
        case = from_table(keys) if case is None else replace(case, **settings_from_table(keys))
        require_room(case, checksame_device)
        correct_triton_interpreter()  # the test will call its kernel directly
        return Batch(case, checksame_device)

    return build


@pytest.fixture(scope="session")
def checksame_check(pytestconfig: pytest.Config, checksame_device: "torch.device") -> Callable[..., "Result"]:
    """Gives `assert_backend(kernel, case)` on that device.

    A declined case is skipped, or under `@given` rejected.
    """
    import hypothesis

    from checksame.assertions import assert_backend
    from checksame.backends import Unsupported

    choices = pytestconfig.stash[CHOICES]

    def check(kernel: Any, case: "Case") -> "Result":
        try:
            return assert_backend(kernel, case, device=checksame_device, strict=choices.get("strict", False))
        except UnavailableError as error:
            choices.missing(str(error))
        except Unsupported as error:
            if hypothesis.currently_in_test_context():
                hypothesis.reject()
            pytest.skip(f"unsupported: {error}")

    return check


def select_cases(words: Sequence[str], choices: Choices) -> "list[Selected]":
    import torch

    from checksame.checks.table import checks_of
    from checksame.problem.named import select

    device = torch.device("cpu" if choices.device == "cpu" else "cuda")
    chosen = select(words, device, choices.get("full", False))
    for selected in chosen:
        checks_of(selected.case)
    return chosen


def parametrize_cases(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("checksame_cases")
    try:
        chosen = select_cases(
            [str(word) for word in marker.args] if marker else [], metafunc.config.stash[CHOICES]
        )
    except ChecksameError as error:
        raise pytest.Collector.CollectError(f"checksame: {error}") from None
    metafunc.parametrize("checksame_case", [pytest.param(each.case, id=each.case.name) for each in chosen])


def require_gpu_unless_optional(choices: Choices) -> None:
    if choices.get("require") and choices.lacks_gpu:
        choices.missing("torch sees no GPU, and --checksame-device=cpu is not given")


def meet_needs(needs: Sequence[str], choices: Choices) -> None:
    for name in needs:
        if reason := _lack(name, choices.device):
            choices.missing(reason)


@cache
def _lack(name: str, device: str) -> str | None:
    import torch

    from checksame.backends.registry import choose_device, resolve

    if name == "gpu":
        if not torch.cuda.is_available():
            return "needs a CUDA device"
        choose_device(device)
        return None
    try:
        resolve([name], choose_device(device))
    except UnavailableError as error:
        return str(error)
    return None
