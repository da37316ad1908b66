"""Runs Hypothesis in helper processes: one process cannot draw cases as fast as many workers run them."""

import math
from collections import deque
from collections.abc import Iterator

from checksame.fuzz.stream import Round
from checksame.problem import Case
from checksame.running.pool import cores
from checksame.running.worker import Worker
from checksame.running.worker_main import Link


def drawers_for(jobs: int, gpu: bool) -> int:
    """Choose the number of helpers. Drawing a case takes a third as long as running it on a GPU."""
    return min(jobs // 2 + 3, max(0, cores() - jobs - 1)) if gpu or jobs > 2 else 0


class Drawers:
    """Draws rounds in `count` processes, one round in each at a time. Results come in the order given."""

    def __init__(self, count: int) -> None:
        self._idle = [Worker(_serve) for _ in range(count)]
        self._busy: deque[Worker] = deque()

    @property
    def idle(self) -> int:
        return len(self._idle)

    def start(self, planned: Round) -> None:
        self._busy.append(drawer := self._idle.pop())
        drawer.send(planned)

    def collect(self) -> list[Case]:
        """Wait for the cases of the earliest round that was started."""
        cases: list[Case] = self._busy[0].receive(math.inf)
        self._idle.append(self._busy.popleft())
        return cases

    def close(self) -> None:
        for drawer in (*self._idle, *self._busy):
            drawer.close()


def _serve(link: Link) -> Iterator[list[Case]]:
    while True:
        yield link.receive().draw()
