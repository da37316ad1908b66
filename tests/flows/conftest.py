from dataclasses import replace

import pytest
import torch

from checksame.problem.named import select
from checksame.running.runner import Runner


@pytest.fixture
def outcome():
    """Runs a named case, with changes, on one kernel on the CPU."""

    def run(kernel, name, **changes):
        (selected,) = select([name], torch.device("cpu"))
        ran = Runner([kernel], "cpu").run(replace(selected.case, **changes), explain=False)
        (result,) = ran.results.values()
        return result

    return run


@pytest.fixture
def caught(outcome):
    """As `outcome`, for a kernel that must fail: its check and message."""

    def run(kernel, name, **changes):
        result = outcome(kernel, name, **changes)
        assert result.outcome == "fail"
        return f"{result.finding.check}: {result.finding.message}"

    return run
