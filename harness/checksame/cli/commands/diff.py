"""checksame diff"""

import os
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from checksame.cli.exits import errors_reported, exit_with
from checksame.errors import ChecksameError
from checksame.report.files import write_json

_PAIRING, _JUDGING, _CACHES = "Pairing", "Judging", "Paged caches"
Texts = list[str] | None


def _option(metavar: str | None, text: str, panel: str | None, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=text, rich_help_panel=panel, show_default=False)


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="A folder of dumped tensors, or one file.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The other run.")],
    pattern: Annotated[
        Texts, _option("TEMPLATE", "How files are named: L{layer}_t{step}_{name}.pt", _PAIRING)
    ] = None,
    rename: Annotated[
        Texts, _option("OLD=NEW", "Rename tensors; OLD is a regular expression.", _PAIRING)
    ] = None,
    step_offset: Annotated[int | None, _option("N", "Step s of A is step s + N of B.", _PAIRING)] = None,
    include: Annotated[Texts, _option("GLOB", "Only these names or files.", _PAIRING)] = None,
    exclude: Annotated[Texts, _option("GLOB", "Leave out these names or files.", _PAIRING)] = None,
    layers: Annotated[str | None, _option("RANGES", "Only these layers, such as 3,8-11.", _PAIRING)] = None,
    steps: Annotated[str | None, _option("RANGES", "Only these steps.", _PAIRING)] = None,
    index: Annotated[
        Texts, _option("NAME=INDEX", "Only a slice: 1:2,:62. NAME= is optional.", _PAIRING, "--slice")
    ] = None,
    shard: Annotated[
        Texts, _option("NAME=HOW", "How ranks combine: an axis, sum or replica.", _PAIRING)
    ] = None,
    allow_missing: Annotated[
        bool, _option(None, "Let a tensor be on one side only.", _PAIRING, "--allow-missing")
    ] = False,
    exact: Annotated[bool, _option(None, "Any difference in value fails.", _JUDGING, "--exact")] = False,
    rtol: Annotated[
        Texts, _option("NAME=X", "Require |a - b| <= atol + rtol |b|. NAME= is optional.", _JUDGING)
    ] = None,
    atol: Annotated[Texts, _option("NAME=X", "See --rtol. The one that is not given is 0.", _JUDGING)] = None,
    baseline: Annotated[
        str | None, _option("DIR", "A known-good third run, as the noise floor.", _JUDGING)
    ] = None,
    precision: Annotated[
        str | None, _option("TYPE", "What wider dumps were computed in, such as bf16.", _JUDGING)
    ] = None,
    raw_dtype: Annotated[
        str | None, _option("TYPE", "The type that a .npy file lost, such as e4m3.", _JUDGING)
    ] = None,
    page_table: Annotated[str | None, _option("FILE", "The page table of both sides.", _CACHES)] = None,
    page_table_a: Annotated[str | None, _option("FILE", "A's own.", _CACHES)] = None,
    page_table_b: Annotated[str | None, _option("FILE", "B's own.", _CACHES)] = None,
    cache: Annotated[
        Texts, _option("GLOB", "Which tensors are caches, if names do not say.", _CACHES)
    ] = None,
    kv_layout: Annotated[
        str | None, _option("LAYOUT", "NHD (the default), HND, or A's,B's.", _CACHES)
    ] = None,
    details: Annotated[int, _option("N", "How many tensors get full figures (5).", None)] = 5,
    json_path: Annotated[
        Path | None, _option("FILE", "Also write the report as JSON.", None, "--json")
    ] = None,
) -> None:
    """Show where two folders of dumped tensors, or two files, first part ways.

    Rounding drift that grows through a model passes. A jump over it, even in one row, or a new NaN fails.
    """
    with errors_reported():
        _keep_out_of_dumps(json_path, [a, b, baseline])
    with errors_reported(json_path, {"first_divergence": None}):
        from checksame import dumps
        from checksame.report.diff_json import diff_fields
        from checksame.report.diff_terminal import ProgressLine, print_diff

        with closing(ProgressLine()) as progress:
            report = dumps.diff(
                a,
                b,
                progress=progress,
                pattern=pattern,
                rename=rename,
                step_offset=step_offset,
                include=include,
                exclude=exclude,
                layers=layers,
                steps=steps,
                slice=index,
                shard=shard,
                allow_missing=allow_missing,
                exact=exact,
                rtol=rtol,
                atol=atol,
                baseline=baseline,
                precision=precision,
                raw_dtype=raw_dtype,
                page_table=page_table,
                page_table_a=page_table_a,
                page_table_b=page_table_b,
                cache=cache,
                kv_layout=kv_layout,
                details=details,
            )
        try:
            print_diff(report)
        finally:  # also when a pipe was closed early
            if json_path is not None:
                write_json(json_path, report.verdict, diff_fields(report))
    exit_with(report.verdict)


def _keep_out_of_dumps(output: Path | None, dumps: list[str | None]) -> None:
    for dump in filter(None, dumps if output else []):
        if Path(os.path.realpath(output or "")).is_relative_to(os.path.realpath(dump)):
            raise ChecksameError(f"{output} lies in the dump {dump}, and nothing is written there")


def register(app: typer.Typer) -> None:
    app.command()(diff)
