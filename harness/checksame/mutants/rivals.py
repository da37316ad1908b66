"""Runs other projects' test suites on the mutants, in a worker process that may crash or hang."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cache, partial

import torch

from checksame.backends.kernel import Backend
from checksame.backends.registry import choose_device, resolve
from checksame.errors import ChecksameError
from checksame.fuzz import Limits
from checksame.fuzz.cases import draw_case
from checksame.fuzz.draw.space import Space
from checksame.mutants.edited import Edited
from checksame.mutants.kinds import Mutant
from checksame.mutants.model import Model
from checksame.mutants.suites import SUITES, Example, Suite, plain
from checksame.running.worker import WorkerLost, run_in_worker
from checksame.running.worker_main import Link

HANG_SECONDS = 5.0


def within_reach(mutant: Mutant) -> bool:
    """Return whether the mutant is one of plain paged attention or MLA, which the suites were written for."""
    return mutant.original in (Model, Edited)


def run_suite(
    suite: str,
    mutants: Sequence[Mutant],
    examples: int,
    seed: int,
    device: torch.device,
    on_example: Callable[[int], None] = lambda number: None,
) -> dict[str, int]:
    """Return the number of the example at which the suite catches each mutant. A crash or a hang counts."""
    caught: dict[str, int] = {}
    number = 1
    while left := [mutant for mutant in mutants if mutant.name not in caught]:
        job = partial(_try_mutants, suite, left, range(number, examples + 1), seed, str(device))
        name, state = "", "passed"
        try:
            with closing(run_in_worker(job, HANG_SECONDS)) as messages:
                for name, number, state in messages:
                    on_example(number)
                    if state == "caught":
                        caught[name] = number
            break
        except WorkerLost as lost:
            if state != "running":
                raise ChecksameError(f"outside any mutant, {lost}") from None
            caught[name] = number
    return caught


def _try_mutants(
    name: str, mutants: list[Mutant], numbers: range, seed: int, where: str, link: Link
) -> Iterator[tuple[str, int, str]]:
    """Runs in the worker. Yields (mutant, example, state) before and after each test."""
    suite, device = SUITES[name], choose_device(where)

    @cache
    def loaded(kernel: type) -> Backend:
        return resolve([kernel], device).backends[0]

    for number in numbers:
        for original in dict.fromkeys(mutant.original for mutant in mutants):
            space = Space(loaded(original).contract, Limits())
            example = suite.recipe(plain(draw_case(random.Random(f"{seed} {number}").randint, space)), device)
            if not suite.accepts(loaded(original), example):  # a suite would not keep such a case
                continue
            for mutant in [mutant for mutant in mutants if mutant.original is original]:
                backend = loaded(mutant.kernel)
                yield mutant.name, number, "running"
                link.note_call("the test")
                accepted = _accepts(suite, backend, example)
                link.note_call(None)
                yield mutant.name, number, "passed" if accepted else "caught"
                if not accepted:
                    mutants.remove(mutant)


def _accepts(suite: Suite, backend: Backend, example: Example) -> bool:
    try:
        return suite.accepts(backend, example)
    except Exception:
        if backend.device.type == "cuda":
            torch.cuda.synchronize()  # after an illegal access this ends the process, as it must
        return False
