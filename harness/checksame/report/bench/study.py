"""The study decode-as-prefill as tables for a terminal, and as fields of its JSON report."""

from collections.abc import Sequence
from dataclasses import asdict
from statistics import geometric_mean
from typing import Any

from checksame.bench.results import Benchmark, Decode, Timing
from checksame.bench.study import Study, Tile
from checksame.report.bench.table import aligned, framed

_HEADINGS = ("shape", "backend", "us", "x best", "GB/s", "read MB", "loaded MB", "written MB", "padding")


def study_fields(benchmark: Benchmark, study: Study) -> dict[str, Any]:
    points = [
        {
            "shape": shape.name,
            **asdict(shape),
            "bytes_read": shape.kv_bytes + shape.row_bytes,
            "bytes_written": shape.row_bytes,
            "backends": {
                name: {"run_us": us, **_tile_figures(study.tiles.get(name), shape)}
                for name, us in times_on(benchmark, shape).items()
            },
        }
        for shape in study.shapes()
    ]
    return {"study": {**asdict(study), "points": points}}


def study_text(benchmark: Benchmark, study: Study) -> str:
    return framed(benchmark, _times(benchmark, study), _summary(benchmark, study))


def times_on(benchmark: Benchmark, shape: Decode) -> dict[str, float]:
    return {t.backend: t.run_us for t in benchmark.timings if t.shape == shape.name and t.run_us}


def tile_words(tile: Tile | None) -> str:
    if tile is None:
        return "unknown tile"
    rows = f", {tile.rows} rows" if tile.rows else ""
    return tile.unit + rows + ("" if tile.packs_heads else " for each head")


def _tile_figures(tile: Tile | None, shape: Decode) -> dict[str, Any]:
    return {
        "bytes_loaded": tile and tile.loaded_bytes(shape),
        "padding": tile and tile.padding(shape.group, shape.cache),
    }


def _times(benchmark: Benchmark, study: Study) -> list[str]:
    rows: list[Sequence[str]] = []
    for shape, work in zip(study.shapes(), benchmark.works, strict=True):
        floor = f"{benchmark.machine.floor_us(work):.1f}"
        read, written = _megabytes(shape.kv_bytes + shape.row_bytes), _megabytes(shape.row_bytes)
        rows.append((shape.name, "(floor)", floor, "", "", read, "", written))
        best = min(times_on(benchmark, shape).values(), default=0.0)
        served = [timing for timing in benchmark.on(work) if timing.status in ("pass", "fail")]
        rows += [_row(t, best, work.bytes, study.tiles.get(t.backend), shape) for t in served]
    return aligned([_HEADINGS, *rows], text_columns=2)


def _row(timing: Timing, best: float, moved: int, tile: Tile | None, shape: Decode) -> Sequence[str]:
    if not (us := timing.run_us):
        return ("", timing.backend, "FAIL")
    name = timing.backend + ("" if timing.graphed else " *")
    loaded = _megabytes(tile.loaded_bytes(shape)) if tile else "-"
    padding = f"{tile.padding(shape.group, shape.cache):.1%}" if tile else "-"
    return ("", name, f"{us:.1f}", f"{us / best:.2f}", f"{moved / us / 1e3:.0f}", "", loaded, "", padding)


def _summary(benchmark: Benchmark, study: Study) -> list[str]:
    times = {shape.name: times_on(benchmark, shape) for shape in study.shapes()}
    rows = []
    for name in benchmark.versions:
        if lags := {shape: on[name] / min(on.values()) for shape, on in times.items() if name in on}:
            worst = max(lags, key=lags.__getitem__)
            counts = (f"{len(lags)} of {len(times)}", str(sum(lag == 1 for lag in lags.values())))
            figures = (f"{geometric_mean(lags.values()):.2f}", f"{lags[worst]:.2f}", worst)
            rows.append((name, tile_words(study.tiles.get(name)), *counts, *figures))
    headings = ("backend", "tile", "shapes", "best on", "mean x best", "worst", "on")
    return aligned([headings, *rows], text_columns=2) if rows else []


def _megabytes(count: int) -> str:
    return f"{count / 1e6:.2f}"
