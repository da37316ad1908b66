"""Measures how many examples a fuzzing campaign compares.

    python benchmarks/fuzz_rate.py vllm-unified 180 --cold --jobs 1
    python benchmarks/fuzz_rate.py checksame 30 --warm-up 60

Runs `checksame fuzz`, and passes any further flags on to it. Compiling and shrinking count as time.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

# Where the compilers keep their kernels. FlashAttention-4 keeps its own only in memory, unless asked to.
_CACHES = ("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "CUTE_DSL_CACHE_DIR", "CUDA_CACHE_PATH")


def campaign(backend: str, seconds: float, folder: Path, flags: list[str]) -> dict[str, Any]:
    """Run one campaign, and return its JSON report. The folder gets that, and the findings."""
    report = folder / "report.json"
    report.unlink(missing_ok=True)
    command = [sys.executable, "-m", "checksame", "fuzz", "-b", backend, "--time", str(seconds)]
    subprocess.run([*command, "--save", str(folder), "--json", str(report), *flags], check=False)
    result: dict[str, Any] = json.loads(report.read_text()) if report.exists() else {}
    if not result.get("examples"):
        sys.exit(f"{backend} was compared on no example")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backend")
    parser.add_argument("seconds", type=float)
    caches = parser.add_mutually_exclusive_group()
    caches.add_argument("--cold", action="store_true", help="start with empty compiler caches")
    caches.add_argument("--warm-up", type=float, metavar="SECONDS", help="first fill them, from another seed")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a folder for the report and the findings")
    options, flags = parser.parse_known_args()
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C ends the campaign, which still reports
    with tempfile.TemporaryDirectory() as scratch:
        if options.cold:
            os.environ.update({name: str(Path(scratch, name)) for name in _CACHES})
        if options.warm_up:
            seed = ["--seed", str(options.seed + 1)]
            campaign(options.backend, options.warm_up, Path(scratch, "warm-up"), seed + flags)
        folder = options.keep or Path(scratch, "measured")
        ran = campaign(options.backend, options.seconds, folder, ["--seed", str(options.seed), *flags])
    print(
        f"\n{options.backend}: {ran['examples']} examples in {ran['seconds']:.1f} s, "
        f"{ran['examples'] / ran['seconds']:.1f} a second; {ran['specialisations']} specialisations; "
        f"compiling took {ran['compile_seconds'] / ran['busy_seconds']:.0%} of the workers' time; "
        f"{len(ran['findings'])} findings"
    )


if __name__ == "__main__":
    main()
