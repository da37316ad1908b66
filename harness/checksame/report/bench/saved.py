"""Reads a benchmark's JSON report back, to show or draw it on another machine."""

import json
from collections.abc import Mapping
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from checksame.bench.results import Benchmark, Decode, Machine, Timing, Work
from checksame.bench.study import Study, Tile
from checksame.errors import ChecksameError
from checksame.report.bench.study import study_text
from checksame.report.bench.table import bench_text
from checksame.report.files import SCHEMA


def read_saved(path: Path) -> tuple[Benchmark, Study | None]:
    try:
        report = json.loads(path.read_bytes())
        if report["schema"] > SCHEMA:
            raise ChecksameError(f"{path} has schema {report['schema']}; this checksame reads up to {SCHEMA}")
        if "error" in report:
            raise ChecksameError(f"{path} holds no times, as its run ended with: {report['error']}")
        benchmark, study = _benchmark(report), _study(report["study"]) if "study" in report else None
        # Uses every value, so that one of the wrong type is reported as the file's fault.
        study_text(benchmark, study) if study else bench_text(benchmark)
    except OSError as error:
        raise ChecksameError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise ChecksameError(f"{path} is no report of checksame bench: {cause}") from error
    return benchmark, study


def _benchmark(report: Mapping[str, Any]) -> Benchmark:
    return Benchmark(
        _restored(Machine, report["machine"]),
        report["backends"],
        [_restored(Work, shape) for shape in report["shapes"]],
        [_restored(Timing, timing) for shape in report["shapes"] for timing in shape["timings"]],
        report.get("unavailable", {}),
        report.get("interrupted", False),
    )


def _study(saved: Mapping[str, Any]) -> Study:
    return Study(
        _restored(Decode, saved["base"]),
        {axis: tuple(values) for axis, values in saved["axes"].items()},
        {name: _restored(Tile, tile) for name, tile in saved["tiles"].items()},
    )


def _restored(kind: Any, saved: Mapping[str, Any]) -> Any:
    """Builds the dataclass from its fields. One with a default may be absent, as in an older report."""
    names = (item.name for item in fields(kind) if item.name in saved or item.default is MISSING)
    return kind(**{name: saved[name] for name in names})
