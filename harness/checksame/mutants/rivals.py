"""Runs the other projects' suites on mutants, in a process that may crash or hang."""

import multiprocessing
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection

import torch

from checksame.backends.kernel import Backend
from checksame.backends.registry import choose_device, resolve
from checksame.errors import ChecksameError
from checksame.fuzz import Limits
from checksame.fuzz.cases import Space, draw_case
from checksame.mutants.kinds import Mutant
from checksame.mutants.suites import SUITES, Example, Suite, plain

HANG_SECONDS = 5.0


def run_suite(
    suite: str,
    mutants: Sequence[Mutant],
    examples: int,
    seed: int,
    device: torch.device,
    on_example: Callable[[int], None] = lambda number: None,
) -> dict[str, int]:
    """For each mutant that the suite catches, the number of the example. A crash or a hang is a catch."""
    caught: dict[str, int] = {}
    context, number = multiprocessing.get_context("spawn"), 1
    while left := [mutant for mutant in mutants if mutant.name not in caught]:
        receiver, sender = context.Pipe(duplex=False)
        arguments = (sender, suite, left, range(number, examples + 1), seed, str(device))
        process = context.Process(target=_work, args=arguments, daemon=True)
        process.start()
        sender.close()
        try:
            stuck = _follow(receiver, caught, on_example)
        finally:
            process.kill()
            process.join()
            receiver.close()
        if stuck is None:
            break
        name, number = stuck
        caught[name] = number
    return caught


def _follow(
    receiver: Connection, caught: dict[str, int], on_example: Callable[[int], None]
) -> tuple[str, int] | None:
    """None at the end; else the mutant and the example on which the process was lost."""
    running: tuple[str, int] | None = None
    with suppress(EOFError):
        while running is None or receiver.poll(HANG_SECONDS):
            match receiver.recv():
                case ("running", name, number):
                    running = (name, number)
                    on_example(number)
                case ("ran",):
                    running = None
                case ("caught", name, number):
                    caught[name] = number
                case ("done",):
                    return None
    if running is None:
        raise ChecksameError("the process that runs the suites ended outside any mutant")
    return running


def _work(
    sender: Connection, name: str, mutants: list[Mutant], numbers: range, seed: int, where: str
) -> None:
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
                sender.send(("running", mutant.name, number))
                accepted = _accepts(suite, backend, example)
                sender.send(("ran",))
                if not accepted:
                    sender.send(("caught", mutant.name, number))
                    mutants.remove(mutant)
    sender.send(("done",))


def _accepts(suite: Suite, backend: Backend, example: Example) -> bool:
    try:
        return suite.accepts(backend, example)
    except Exception:
        if backend.device.type == "cuda":
            torch.cuda.synchronize()  # after an illegal access this ends the process, as it must
        return False
