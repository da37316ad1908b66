"""Examples a second of a fuzzing campaign.

    python benchmarks/fuzz_rate.py [BACKEND] [SECONDS] [HEAD_DIM] [JOBS]

The backend runs in worker processes, as under `checksame fuzz`. Only examples that it ran are counted.
"""

import os
import sys

from checksame.fuzz import Budget, Campaign, Scope
from checksame.running.isolation import IsolatedRunner
from checksame.running.pool import default_jobs


def main(backend: str = "torch", seconds: str = "20", head_dim: str = "", jobs: str = "") -> None:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # for the worker, as the command does
    scope = Scope(head_dims=[(int(head_dim), int(head_dim))] if head_dim else ())
    with IsolatedRunner([backend]) as runner:
        workers = int(jobs) if jobs else default_jobs(runner)
        Campaign(runner, Budget(examples=100), 0, scope).run()  # loads libraries and fills caches
        summary = Campaign(runner, Budget(seconds=float(seconds)), 1, scope, jobs=workers).run()
    print(
        f"{backend} on {runner.device_name}: {summary.compared / summary.seconds:.1f} examples a second "
        f"({summary.compared} in {summary.seconds:.1f} s, {workers} jobs, {len(summary.findings)} findings)"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
