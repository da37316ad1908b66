"""`checksame mutants`"""

import math
import os
from functools import partial
from typing import Annotated

import typer

from checksame.cli.exits import errors_reported
from checksame.cli.options import (
    WHAT,
    Device,
    Json,
    Texts,
    option,
)
from checksame.cli.running import finish
from checksame.errors import ChecksameError


def mutants(
    names: Annotated[
        Texts,
        typer.Argument(
            metavar="MUTANT", help="Names or shell patterns. By default, all.", show_default=False
        ),
    ] = None,
    time: Annotated[float, option("SECONDS", "Of fuzzing for each mutant (20).", WHAT)] = 20,
    seed: Annotated[int, option("N", "For the fuzzer and the suites (0).", WHAT)] = 0,
    suite_examples: Annotated[
        int, option("N", "Examples for each other project's suite (100); 0 skips them.", WHAT, min=0)
    ] = 100,
    listing: Annotated[bool, option(None, "Only list the mutants and their faults.", WHAT, "--list")] = False,
    device: Device = None,
    json_path: Json = None,
) -> None:
    """Test the tester: fuzz kernels with planted faults, and count what other suites would catch."""
    with errors_reported(json_path, {"mutants": []}):
        if not 0 < time < math.inf:
            raise ChecksameError(f"--time must be positive and finite, not {time}")

        os.environ.setdefault("OMP_NUM_THREADS", "1")  # as in `fuzz`
        from checksame.backends.registry import choose_device
        from checksame.mutants import catalogue
        from checksame.mutants.hunt import hunt, require_runnable
        from checksame.mutants.rivals import run_suite, within_reach
        from checksame.mutants.suites import SUITES
        from checksame.report.mutants import MutantsReport, catalogue_lines
        from checksame.report.progress import progress_line

        chosen = catalogue.mutants(names or ())
        if listing:
            print("\n".join(catalogue_lines(chosen)))
            return
        where = choose_device(device)
        require_runnable(chosen, where)
        report = MutantsReport(seed, str(where), time, suite_examples)
        with progress_line() as show:
            for number, mutant in enumerate(chosen, 1):
                show(f"mutant {number} of {len(chosen)}: {mutant.name}")
                report.hunts.append(hunt(mutant, where, time, seed))

            def on_example(suite: str, number: int) -> None:
                show(f"the suite of {suite}: example {number} of {suite_examples}")

            for suite in SUITES if suite_examples else ():
                report.suites[suite] = run_suite(
                    suite,
                    list(filter(within_reach, chosen)),
                    suite_examples,
                    seed,
                    where,
                    partial(on_example, suite),
                )
        finish(report.verdict, report.lines(), report.json(), json_path)


def register(app: typer.Typer) -> None:
    app.command()(mutants)
