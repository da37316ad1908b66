"""checksame diff"""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from checksame.cli.dump_options import (
    RECOMPUTING,
    Assume,
    Causal,
    KvCache,
    KvLen,
    Save,
    SmScale,
    Strict,
    keep_out_of_dumps,
)
from checksame.cli.exits import errors_reported, exit_with
from checksame.cli.options import (
    REPORTS,
    Html,
    Json,
    Texts,
    option,
)
from checksame.report.files import write_json
from checksame.report.html import page_on_error

_PAIRING, _JUDGING, _CACHES = "Pairing", "Judging", "Paged caches"


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="A folder of dumped tensors, or one file.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The other run.")],
    pattern: Annotated[
        Texts, option("TEMPLATE", "How files are named: L{layer}_t{step}_{name}.pt", _PAIRING)
    ] = None,
    rename: Annotated[
        Texts, option("OLD=NEW", "Rename tensors; OLD is a regular expression.", _PAIRING)
    ] = None,
    mapping: Annotated[
        Path | None, option("FILE", "Which tensors correspond, in place of the search for that.", _PAIRING)
    ] = None,
    save_mapping: Annotated[
        Path | None, option("FILE", "Write the mapping that was found.", _PAIRING)
    ] = None,
    step_offset: Annotated[int | None, option("N", "Step s of A is step s + N of B.", _PAIRING)] = None,
    include: Annotated[Texts, option("GLOB", "Only these names or files.", _PAIRING)] = None,
    exclude: Annotated[Texts, option("GLOB", "Leave out these names or files.", _PAIRING)] = None,
    layers: Annotated[str | None, option("RANGES", "Only these layers, such as 3,8-11.", _PAIRING)] = None,
    steps: Annotated[str | None, option("RANGES", "Only these steps.", _PAIRING)] = None,
    index: Annotated[
        Texts, option("NAME=INDEX", "Only a slice: 1:2,:62. NAME= is optional.", _PAIRING, "--slice")
    ] = None,
    shard: Annotated[
        Texts, option("NAME=HOW", "How ranks combine: an axis, sum or replica.", _PAIRING)
    ] = None,
    allow_missing: Annotated[
        bool, option(None, "Let a tensor be on one side only.", _PAIRING, "--allow-missing")
    ] = False,
    exact: Annotated[bool, option(None, "Any difference in value fails.", _JUDGING, "--exact")] = False,
    rtol: Annotated[
        Texts, option("NAME=X", "Require |a - b| <= atol + rtol |b|. NAME= is optional.", _JUDGING)
    ] = None,
    atol: Annotated[Texts, option("NAME=X", "See --rtol. The one that is not given is 0.", _JUDGING)] = None,
    baseline: Annotated[
        str | None, option("DIR", "A known-good third run, as the noise floor.", _JUDGING)
    ] = None,
    precision: Annotated[
        str | None, option("TYPE", "What wider dumps were computed in, such as bf16.", _JUDGING)
    ] = None,
    raw_dtype: Annotated[
        str | None, option("TYPE", "The type that a .npy file lost, such as e4m3.", _JUDGING)
    ] = None,
    page_table: Annotated[str | None, option("FILE", "The page table of both sides.", _CACHES)] = None,
    page_table_a: Annotated[str | None, option("FILE", "A's own.", _CACHES)] = None,
    page_table_b: Annotated[str | None, option("FILE", "B's own.", _CACHES)] = None,
    cache: Annotated[Texts, option("GLOB", "Which tensors are caches, if names do not say.", _CACHES)] = None,
    kv_layout: Annotated[str | None, option("LAYOUT", "NHD (the default), HND, or A's,B's.", _CACHES)] = None,
    details: Annotated[int, option("N", "How many tensors get full figures (5).", REPORTS)] = 5,
    sm_scale: SmScale = None,
    kv_len: KvLen = None,
    kv_cache: KvCache = None,
    causal: Causal = False,
    assume: Assume = None,
    strict: Strict = False,
    save: Save = None,
    no_replay: Annotated[bool, option(None, "Only compare.", RECOMPUTING, "--no-replay")] = False,
    json_path: Json = None,
    html: Html = None,
) -> None:
    """Show where two folders of dumped tensors, or two files, first part ways.

    Rounding drift that grows through a model passes. A jump over it, even in one row, or a new NaN fails.
    Attention calls whose inputs were dumped are recomputed, to say which side is wrong and how.
    """
    with errors_reported():
        keep_out_of_dumps([json_path, html, save, save_mapping], [a, b, baseline, *(kv_cache or [])])
    with errors_reported(json_path, {"first_divergence": None}), page_on_error(html):
        from checksame import dumps
        from checksame.dumps.compare.describe import lines
        from checksame.report.diff.diff_json import diff_fields
        from checksame.report.diff.terminal import ProgressLine, print_lines

        with closing(ProgressLine()) as progress:
            report = dumps.diff(
                a,
                b,
                progress=progress,
                pattern=pattern,
                rename=rename,
                mapping=mapping,
                save_mapping=save_mapping,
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
                replay=not no_replay,
                sm_scale=sm_scale,
                kv_len=kv_len,
                kv_cache=kv_cache,
                causal=causal,
                assume=assume,
                strict=strict,
                save=save,
            )
        try:
            print_lines(lines(report))
        finally:  # also when a pipe was closed early
            if json_path is not None:
                write_json(json_path, report.verdict, diff_fields(report))
            if html is not None:
                from checksame.report.diff.page import write_diff_page

                write_diff_page(html, report)
    exit_with(report.verdict)


def register(app: typer.Typer) -> None:
    app.command()(diff)
