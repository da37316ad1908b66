"""`checksame check`"""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from checksame.cli.defaults import with_settings
from checksame.cli.exits import errors_reported, termination_as_interrupt
from checksame.cli.model_options import Model, Tp, layers_of
from checksame.cli.options import (
    JUDGING,
    TIMEOUT,
    WHAT,
    Against,
    Backends,
    Device,
    Html,
    InProcess,
    Json,
    Junit,
    Known,
    NoKnown,
    Strict,
    Texts,
    Timeout,
    Verbose,
    cases_argument,
    option,
)
from checksame.cli.running import finish, start_runner, warm_up
from checksame.report.html import page_on_error
from checksame.report.junit import check_entries

if TYPE_CHECKING:
    import torch

    from checksame.goldens.witness import Goldens
    from checksame.problem.named import Selected


def check(
    cases: Annotated[Texts, cases_argument()] = None,
    backend: Backends = None,
    full: Annotated[bool, option(None, "Do not reduce large named cases on a CPU.", WHAT, "--full")] = False,
    list_only: Annotated[bool, option(None, "Describe the cases, and run nothing.", WHAT, "--list")] = False,
    strict: Strict = False,
    known: Known = None,
    no_known: NoKnown = False,
    recorded: Annotated[
        bool | None, option(None, "Compare recorded peers. By default, on a CPU with no --backend.", JUDGING)
    ] = None,
    golden: Annotated[
        Path | None, option("DIR", "Your goldens, in place of the built-in ones.", JUDGING)
    ] = None,
    device: Device = None,
    timeout: Timeout = TIMEOUT,
    in_process: InProcess = False,
    verbose: Verbose = False,
    json_path: Json = None,
    junit_path: Junit = None,
    html: Html = None,
    against: Against = None,
    model: Model = None,
    tp: Tp = 1,
) -> None:
    """Check backends against the float64 reference on named cases or case files."""
    with (
        errors_reported(json_path, {"findings": []}, junit_path),
        page_on_error(html),
        termination_as_interrupt(not in_process),
    ):
        warm_up(in_process or list_only)
        from checksame.backends.registry import choose_device
        from checksame.problem.describe import describe
        from checksame.report.check.recorded import Recorded
        from checksame.report.check.results import CheckReport
        from checksame.report.check.text import check_lines
        from checksame.report.findings import aligned
        from checksame.report.progress import progress_line

        chosen = _choose(cases or [], choose_device(device), full or list_only, model, tp)
        if list_only:
            print("\n".join(aligned([[selected.case.name, describe(selected.case)] for selected in chosen])))
            return
        on_cpu = choose_device(device).type == "cpu"
        goldens = _goldens(
            golden, bool(golden) or (on_cpu and not (backend or model)) if recorded is None else recorded
        )
        if goldens and (golden or recorded):
            goldens.require_any(chosen)
        also = [] if backend else list(dict.fromkeys(name for each in chosen for name in each.case.also_on))
        rows = []
        with (
            start_runner(
                backend, device, strict, known, no_known, timeout, in_process, also, against
            ) as runner,
            progress_line() as show,
            suppress(KeyboardInterrupt),
        ):
            for selected in chosen:
                runner.admit(selected.case)
                if goldens:
                    goldens.admit(selected)
            for number, selected in enumerate(chosen, start=1):
                show(f"case {number} of {len(chosen)}: {selected.case.name}")
                idle = _not_by_default(also) - set(selected.case.also_on)
                only = [each.name for each in runner.backends if each.name not in idle]
                witness = goldens.witness(selected) if goldens else None
                rows.append((selected, runner.run(selected.case, only, differences=True, witness=witness)))
        report = CheckReport(
            runner,
            rows,
            Recorded(goldens, rows, bool(golden or recorded)) if goldens else None,
            len(chosen) - len(rows),
        )
        found = [result.finding for _, ran in rows for result in ran.results.values() if result.finding]
        found += report.refusals
        junit, whole = (junit_path, check_entries(report)), check_lines(report, verbose=True)
        finish(
            report.verdict, check_lines(report, verbose), report.json(), json_path, html, found, junit, whole
        )


def _choose(
    words: list[str], device: "torch.device", full: bool, model: str | None, tp: int
) -> "list[Selected]":
    from checksame.models.suites import checked_cases, chosen
    from checksame.problem.named import Selected, select

    if not (layers := layers_of(model, tp)):
        return select(words, device, full)
    cases = [case for layer in layers for case in checked_cases(layer, full or device.type != "cpu")]
    flags = ("--model", str(model), "--tp", str(tp))
    return [Selected(case, case.name, flags=flags) for case in chosen(cases, words)]


def _goldens(folder: Path | None, wanted: bool) -> "Goldens | None":
    from checksame.goldens import BUILT_IN_GOLDENS
    from checksame.goldens.witness import Goldens

    return Goldens(folder or BUILT_IN_GOLDENS, named_only=folder is None) if wanted else None


def _not_by_default(names: list[str]) -> set[str]:
    from checksame.backends.adapters import BUILT_IN

    return {name for name in names if name in BUILT_IN and not BUILT_IN[name].default}


def register(app: typer.Typer) -> None:
    app.command()(with_settings(check))
