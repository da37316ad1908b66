"""Counts the false alarms and the located faults of `checksame diff`, over many architectures.

    python benchmarks/diff_models SCRATCH [--model NAME]... [--pair GLOB]

Needs transformers, 5 GB of downloads and 4 GB under SCRATCH. Dumps that already lie there are used again.
A fault counts as located if the first divergence is in its layer.
"""

import argparse
import json
import shutil
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path

from models import ARCHITECTURES

import checksame


def score(name: str, folder: Path, glob: str) -> Counter:
    if not (folder / "pairs.json").exists():
        from pairs import WideProducts, record_pairs

        shutil.rmtree(folder, ignore_errors=True)
        with WideProducts():
            record_pairs(ARCHITECTURES[name], folder)
    counts: Counter = Counter()
    for pair, (a, b, layer) in json.loads((folder / "pairs.json").read_text()).items():
        if not fnmatch(pair, glob):
            continue
        report = checksame.diff(folder / a, folder / b, allow_missing=b.startswith(("engine", "renamed")))
        first = report.first_divergence
        good = report.ok if layer is None else bool(first and first.layer == layer)
        counts.update(
            {"right": 1, "alarms": 1 - good} if layer is None else {"faults": 1, "located": int(good)}
        )
        if not good or (report.ok and report.caveats):
            kind = "right" if layer is None else f"fault in layer {layer}"
            print(f"  {name} {pair} ({kind}): {str(report).splitlines()[0]}")
            print(f"    {first.comparison.message}\n" if first else "", end="")
    return counts


def summary(counts: Counter) -> str:
    alarms = f"{counts['alarms']} false alarms in {counts['right']} right pairs"
    return f"{alarms}, {counts['located']} of {counts['faults']} faults located"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--model", action="append", choices=ARCHITECTURES)
    parser.add_argument("--pair", default="*")
    args = parser.parse_args()
    totals: dict[str, Counter] = {}
    for name in args.model or ARCHITECTURES:
        counts = score(name, args.scratch / name, args.pair)
        group = "held out" if ARCHITECTURES[name].held_out else "used to choose the rule"
        totals.setdefault(group, Counter()).update(counts)
        print(f"{name}: {summary(counts)}", flush=True)
    for group, counts in totals.items():
        print(f"all {group}: {summary(counts)}")


if __name__ == "__main__":
    main()
