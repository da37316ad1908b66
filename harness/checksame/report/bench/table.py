"""A benchmark run as tables for a terminal, and as the fields of its JSON report."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from checksame.bench.results import Benchmark, Timing, Work
from checksame.report.text import printable

_HEADINGS = (
    "shape",
    "backend",
    "us",
    "GB/s",
    "TFLOP/s",
    "of floor",
    "speed-up",
    "plan us",
    "host us",
    "error",
)


def bench_fields(benchmark: Benchmark) -> dict[str, Any]:
    return {
        "machine": asdict(benchmark.machine),
        "backends": benchmark.versions,
        "unavailable": benchmark.unavailable,
        "interrupted": benchmark.interrupted,
        "shapes": [
            {
                **asdict(work),
                "floor_us": benchmark.machine.floor_us(work),
                "timings": [{**asdict(t), **_figures(benchmark, work, t)} for t in benchmark.on(work)],
            }
            for work in benchmark.works
        ],
        "summaries": [asdict(summary) for summary in benchmark.summaries()],
    }


def bench_text(benchmark: Benchmark) -> str:
    return framed(benchmark, _times(benchmark), _summaries(benchmark))


def framed(benchmark: Benchmark, *tables: list[str]) -> str:
    """Return the tables between the machine's description and the notes on what was not timed."""
    machine = benchmark.machine
    limits = (
        f"{machine.gb_per_s:.0f} GB/s, {machine.tflop_per_s:.4g} TFLOP/s, {machine.launch_us:.1f} us a launch"
    )
    versions = ", ".join(f"{name} {version}".strip() for name, version in benchmark.versions.items())
    parts = [[f"{machine.device}: {limits}", versions], *tables, _notes(benchmark)]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in parts if lines)


def _figures(benchmark: Benchmark, work: Work, timing: Timing) -> dict[str, Any]:
    if not timing.run_us:
        return {}
    peer = benchmark.fastest_peer(timing)
    return {
        "gb_per_s": work.bytes / timing.run_us / 1e3,
        "tflop_per_s": work.flops / timing.run_us / 1e6,
        "share_of_floor": benchmark.machine.floor_us(work) / timing.run_us,
        "speedup": benchmark.speedup(timing),
        "fastest_peer": peer and peer.backend,
    }


def _times(benchmark: Benchmark) -> list[str]:
    rows: list[Sequence[str]] = []
    for work in benchmark.works:
        rows.append((work.shape, "(floor)", f"{benchmark.machine.floor_us(work):.1f}"))
        rows += [_row(benchmark, work, t) for t in benchmark.on(work) if t.status in ("pass", "fail")]
    return aligned([_HEADINGS, *rows], text_columns=2)


def _row(benchmark: Benchmark, work: Work, timing: Timing) -> Sequence[str]:
    if not (figures := _figures(benchmark, work, timing)):
        return ("", timing.backend, "FAIL")
    return (
        "",
        timing.backend + ("" if timing.graphed else " *"),
        f"{timing.run_us:.1f}",
        f"{figures['gb_per_s']:.0f}",
        f"{figures['tflop_per_s']:.1f}",
        f"{figures['share_of_floor']:.0%}",
        "-" if figures["speedup"] is None else f"{figures['speedup']:.3f}",
        *("-" if us is None else f"{us:.0f}" for us in (timing.plan_us, timing.host_us)),
        f"{timing.error_share:.2f}",
    )


def _summaries(benchmark: Benchmark) -> list[str]:
    rows = [
        (
            s.group,
            s.backend,
            f"{s.shapes} of {s.of_shapes}",
            f"{s.geometric_mean:.3f}",
            f"{s.worst:.3f}",
            s.worst_shape,
        )
        for s in benchmark.summaries()
    ]
    headings = ("group", "backend", "shapes", "mean speed-up", "worst", "on")
    return aligned([headings, *rows], text_columns=2) if rows else []


def _notes(benchmark: Benchmark) -> list[str]:
    notes = ["interrupted: the remaining shapes were not timed"] * benchmark.interrupted
    notes += [f"unavailable: {name}: {reason}" for name, reason in benchmark.unavailable.items()]
    if any(timing.run_us and not timing.graphed for timing in benchmark.timings):
        notes.append("* timed outside a CUDA graph, so with the host's share of each call")
    declined: dict[tuple[str, str], list[str]] = {}
    for timing in benchmark.timings:
        if timing.status in ("unsupported", "unavailable"):
            declined.setdefault((timing.backend, timing.message), []).append(timing.shape)
    for (backend, reason), shapes in declined.items():
        where = shapes[0] if len(shapes) == 1 else f"{len(shapes)} shapes"
        notes.append(f"not timed: {backend} on {where}: {reason}")
    return notes + [
        f"FAIL {t.backend} on {t.shape}: {t.message}" for t in benchmark.timings if t.status == "fail"
    ]


def aligned(rows: Sequence[Sequence[str]], text_columns: int) -> list[str]:
    """Pad the cells to columns, whatever the terminal's width. Numbers align right; a row may end early."""
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(len(rows[0]))]
    return [
        "  ".join(
            cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i]) for i, cell in enumerate(row)
        ).rstrip()
        for row in rows
    ]
