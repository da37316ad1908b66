"""Examples a second of a fuzzing campaign: python benchmarks/fuzz_rate.py [BACKEND] [SECONDS]"""

import sys
import time

from checksame.checks import Runner
from checksame.fuzz import Budget, Campaign


def main(backend: str = "torch", seconds: str = "20") -> None:
    runner = Runner([backend])
    Campaign(runner, Budget(examples=20), seed=0).run()  # loads libraries and fills caches
    start = time.process_time()
    summary = Campaign(runner, Budget(seconds=float(seconds)), seed=1).run()
    busy = time.process_time() - start
    print(
        f"{backend} on {runner.device_name}: {summary.examples / summary.seconds:.1f} examples a second "
        f"({summary.examples} in {summary.seconds:.1f} s, {busy:.1f} s of CPU time, "
        f"{len(summary.findings)} findings)"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
