"""A diff's report as JSON fields."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from checksame.dumps.compare.describe import error_of, headline
from checksame.dumps.compare.results import Comparison, DiffResult, Divergence


def diff_fields(report: DiffResult) -> dict[str, Any]:
    first, nan, fork = report.first_divergence, report.first_nan, report.fork
    return {
        **({"error": error_of(report)} if report.verdict == "error" else {}),
        "headline": headline(report),
        "a": report.a.root,
        "b": report.b.root,
        "first_divergence": _divergence(first) if first else None,
        "first_nan": {**nan.key._asdict(), "element": nan.first_nan, "nans": nan.nans} if nan else None,
        "fork": _tensor(fork) if fork else None,
        "token_forks": [asdict(fork) for fork in report.token_forks],
        "expert_flips": [asdict(flip) for flip in report.expert_flips],
        "mapping": [str(link) for link in report.mapping],
        "share_compared": report.share_compared,
        "caveats": report.caveats,
        "counts": {**report.counts, "suspect": len(report.suspects), "missing": len(report.missing)},
        "missing": [
            {**lost.key._asdict(), "only_in": lost.only_in, "file": lost.file} for lost in report.missing
        ],
        "problems": [{"side": item.side, "file": item.file, "cause": item.cause} for item in report.problems],
        "set_aside": dict(report.set_aside),
        "notes": report.notes,
        "tensors": [_tensor(item) for item in report.comparisons],
    }


def _divergence(first: Divergence) -> dict[str, Any]:
    return {
        **_tensor(first.comparison),
        "inputs_agreed": first.inputs_agreed,
        "inputs": [
            {**item.key._asdict(), "status": item.status, "error": item.error} for item in first.inputs
        ],
        **({"culprit": first.culprit, "cause": first.cause} if first.cause else {}),
        **({"cases": [str(path) for path in first.saved if isinstance(path, Path)]} if first.saved else {}),
    }


def _tensor(item: Comparison) -> dict[str, Any]:
    """Return one tensor's comparison as JSON fields.

    Fields that do not apply are left out, which keeps a report of many tensors small.
    """
    optional = {
        "reason": item.reason,
        "message": item.message,
        "suspect": item.suspect,
        "precision": item.precision,
        "nans": any(item.nans) and item.nans,
        "remarks": item.remarks,
        "unused_slots": item.unused and asdict(item.unused),
        "recomputed": item.recomputed
        and {side: asdict(found) for side, found in zip("ab", item.recomputed, strict=True) if found},
        "details": item.details and asdict(item.details),
    }
    return {
        **item.key._asdict(),
        "status": item.status,
        "files": [item.pair.a.file, item.pair.b.file],
        "error": item.error,
        **({"drift": item.allowance.drift, "limit": item.allowance.limit} if item.allowance else {}),
        **{name: value for name, value in optional.items() if value},
    }
