"""checksame replay"""

from contextlib import closing
from typing import Annotated

import typer

from checksame.cli import dump_options as shared
from checksame.cli.dump_options import keep_out_of_dumps
from checksame.cli.exits import errors_reported, exit_with
from checksame.cli.options import (
    REPORTS,
    RUNNING,
    Device,
    Json,
    Texts,
    backend_option,
    option,
)
from checksame.report.files import write_json

_CHOOSING = "Choosing calls"


def replay(
    dump: Annotated[str, typer.Argument(metavar="DUMP", help="A folder of dumped attention calls.")],
    backend: Annotated[Texts, backend_option("It runs on the same inputs.", RUNNING)] = None,
    device: Device = None,
    layers: Annotated[str | None, option("RANGES", "Only these layers, such as 3,8-11.", _CHOOSING)] = None,
    steps: Annotated[str | None, option("RANGES", "Only these steps.", _CHOOSING)] = None,
    include: Annotated[Texts, option("GLOB", "Only calls of these names.", _CHOOSING)] = None,
    exclude: Annotated[Texts, option("GLOB", "Leave out calls of these names.", _CHOOSING)] = None,
    sm_scale: shared.SmScale = None,
    kv_len: shared.KvLen = None,
    kv_cache: shared.KvCache = None,
    kv_layout: Annotated[
        str | None, option("LAYOUT", "NHD or HND, where the log does not say.", shared.RECOMPUTING)
    ] = None,
    causal: shared.Causal = False,
    precision: Annotated[
        str | None, option("TYPE", "What the kernel computed in, such as bf16 or fp8.", shared.RECOMPUTING)
    ] = None,
    assume: shared.Assume = None,
    strict: shared.Strict = False,
    save: shared.Save = None,
    details: Annotated[int, option("N", "How many wrong calls are explained and saved (5).", REPORTS)] = 5,
    json_path: Json = None,
) -> None:
    """Recompute a dump's attention calls from their own inputs, and say what a wrong one did instead."""
    with errors_reported():
        keep_out_of_dumps([json_path, save], [dump, *(kv_cache or [])])
    with errors_reported(json_path, {"first_wrong": None, "calls": []}):
        from checksame.dumps import replay as replaying
        from checksame.report.diff.replay_json import replay_fields
        from checksame.report.diff.terminal import ProgressLine, print_lines

        with closing(ProgressLine()) as progress:
            report = replaying.replay(
                dump,
                backends=backend or [],
                device=device,
                progress=progress,
                layers=layers,
                steps=steps,
                include=include,
                exclude=exclude,
                sm_scale=sm_scale,
                kv_len=kv_len,
                kv_cache=kv_cache,
                kv_layout=kv_layout,
                causal=causal,
                precision=precision,
                assume=assume,
                strict=strict,
                save=save,
                details=details,
            )
        try:
            print_lines(report.lines())
        finally:  # also when a pipe was closed early
            if json_path is not None:
                write_json(json_path, report.verdict, replay_fields(report))
    exit_with(report.verdict)


def register(app: typer.Typer) -> None:
    app.command()(replay)
