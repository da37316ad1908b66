"""Times `checksame diff` against a loop of torch.load and assert_close, and measures its memory.

    python benchmarks/diff_speed.py SCRATCH [--only large|single|many]...

Needs Linux, and 9 GB under SCRATCH, which is emptied again. Every run is a process of its own on two
cores, with the files in the page cache. Times leave out the imports, which would only favour checksame.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

ROW = 128
REPEATS = 3


def loop(a: Path, b: Path) -> Callable[[], str]:
    import torch

    def run() -> str:
        for file in sorted(a.iterdir()):  # with tolerances that pass, since a failure is slower still
            torch.testing.assert_close(torch.load(file), torch.load(b / file.name), rtol=2e-2, atol=1e-3)
        return "pass"

    return run


def checksame_diff(a: Path, b: Path) -> Callable[[], str]:
    from checksame import diff

    return lambda: str(diff(a, b)).split()[0].lower()


def anonymous_mb() -> float:
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure_here(tool: str, a: Path, b: Path) -> None:
    run = {"loop": loop, "diff": checksame_diff}[tool](a, b)
    samples, done = [anonymous_mb()], threading.Event()

    def sample() -> None:
        while not done.wait(0.02):
            samples.append(anonymous_mb())

    threading.Thread(target=sample, daemon=True).start()
    wall, cpu = time.perf_counter(), time.process_time()
    verdict = run()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    done.set()
    print(json.dumps({"wall": wall, "cpu": cpu, "mb": max(samples) - samples[0], "verdict": verdict}))


def measure(tool: str, a: Path, b: Path, repeats: int) -> dict:
    """The quickest of some runs."""
    command = [sys.executable, __file__, "--measure", tool, str(a), str(b)]
    environment = {**os.environ, "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "2")}
    runs = [json.loads(subprocess.check_output(command, env=environment)) for _ in range(repeats)]
    return min(runs, key=lambda run: run["wall"])


def write(folder: Path, files: int, megabytes: float, rounded: bool) -> Path:
    """bf16. `rounded` flips the last bit of a third of the values."""
    import torch

    rows = int(megabytes * 2**20) // (2 * ROW)
    generator = torch.Generator().manual_seed(0)
    block = torch.randn(min(rows, 1 << 16), ROW, generator=generator).bfloat16()
    if rounded:
        block.view(torch.int16).bitwise_xor_(torch.rand(block.shape, generator=generator) < 1 / 3)
    values = block.repeat(rows // len(block), 1).view(-1, 16, ROW)
    folder.mkdir()
    for at in range(files):
        torch.save(values, folder / f"layer_{at % 32}_forward_{at // 32}_attn_output.pt")
    return folder


def scenario(scratch: Path, files: int, megabytes: float, rounded: bool, with_loop: bool = True) -> None:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        a = write(Path(folder, "a"), files, megabytes, False)
        b = write(Path(folder, "b"), files, megabytes, rounded)
        ours = measure("diff", a, b, REPEATS)
        line = f"{files:>6} x {megabytes:g} MB, {'rounding' if rounded else 'identical'}: {ours['verdict']}, "
        line += f"diff {ours['wall']:.2f} s ({ours['cpu']:.2f} CPU), {ours['mb']:.0f} MB"
        if with_loop:
            theirs = measure("loop", a, b, 1 if files > 5000 else 2)
            line += f"; loop {theirs['wall']:.2f} s ({theirs['cpu']:.2f} CPU)"
            line += f"; {theirs['wall'] / ours['wall']:.1f} times ({theirs['cpu'] / ours['cpu']:.1f} by CPU)"
        print(f"{line}; load {os.getloadavg()[0]:.1f}", flush=True)


def main() -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    if sys.argv[1:2] == ["--measure"]:
        measure_here(sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]))
        return
    scenarios = {
        "large": [(128, 16, True), (128, 16, False)],
        "single": [(1, 4096, True, False)],
        "many": [(2000, 1 / 8, True), (20000, 1 / 8, True)],
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--only", action="append", choices=scenarios)
    args = parser.parse_args()
    for name in args.only or scenarios:
        for sizes in scenarios[name]:
            scenario(args.scratch, *sizes)


if __name__ == "__main__":
    main()
