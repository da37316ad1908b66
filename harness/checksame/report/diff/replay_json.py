"""A replay's report as JSON fields."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from checksame.dumps.replay.results import DUMPED, Replayed, ReplayReport


def replay_fields(report: ReplayReport) -> dict[str, Any]:
    return {
        **({"error": report.error} if report.error else {}),
        "headline": report.headline(),
        "dump": report.dump.root,
        "first_wrong": _call(report.first_wrong) if report.first_wrong else None,
        "counts": {who: report.counts(who) for who in (DUMPED, *report.backends)},
        "problems": [{"file": item.file, "cause": item.cause} for item in report.problems],
        "notes": report.dump.notes,
        "calls": [_call(call) for call in report.calls],
    }


def _call(call: Replayed) -> dict[str, Any]:
    others = {who: asdict(found) for who, found in call.judgements.items()}
    return {
        **call.site.key._asdict(),
        "file": call.site.file,
        **others.pop(DUMPED),
        **({"backends": others} if others else {}),
        **({"case": str(call.saved)} if isinstance(call.saved, Path) else {}),
    }
