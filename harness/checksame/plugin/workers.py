"""The controller's side of pytest-xdist: each worker gets a rank on its machine, and the run's seed."""

from itertools import count
from typing import Any

import pytest

from checksame.plugin.choices import Choices, as_usage_error

_THIS_MACHINE = ("", "localhost", "127.0.0.1")


def machine_of(spec: Any) -> str:
    """Return the host of an execnet specification. `ssh` may hold options, and `socket` ends in a port."""
    host = spec.ssh.split()[-1].rpartition("@")[2] if spec.ssh else (spec.socket or "").rpartition(":")[0]
    host = host or spec.via or ""
    return "" if host in _THIS_MACHINE else str(host)


class Workers:
    def __init__(self, choices: Choices) -> None:
        self._choices = choices
        self._places: dict[str, tuple[str, int]] = {}  # by worker: its machine and rank

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        machine = machine_of(node.gateway.spec)
        rank = next(rank for rank in count() if (machine, rank) not in self._places.values())
        self._places[node.gateway.id] = (machine, rank)
        stream = node.gateway.id if node.config.getoption("dist") == "each" else ""
        node.workerinput["checksame"] = {"rank": rank, "seed": self._choices.seed, "stream": stream}

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Free a crashed worker's rank, so that its replacement takes its GPU."""
        self._places.pop(node.gateway.id, None)


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    """With the suite, `-n auto` is one worker for each GPU."""
    with as_usage_error():
        choices = Choices(config)
    if not choices.collects_suite or choices.device != "cuda":
        return None
    import torch

    return torch.cuda.device_count() or None
