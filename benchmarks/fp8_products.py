"""Measures how much of the bound for products in fp8 each kernel uses. docs/judging.md has the results.

    python benchmarks/fp8_products.py flash-attn flashmla-fp8 flashinfer-xqa sglang-decode sglang-extend

Each cell is the worst error / bound of the output and of the LSE, over the seeds; above 1 fails.
"""

import argparse
from collections.abc import Iterator

from checksame import Case, Request
from checksame.backends.kernel import Backend
from checksame.checks.derived.sums import FLAT_SCALE
from checksame.checks.trial import Problem, Trial
from checksame.problem.case_file import settings_from_table
from checksame.report.findings import aligned
from checksame.running.runner import Runner

KEYS = (17, 300, 4096, 32768, 131072)
VALUES: dict[str, dict[str, object]] = {
    **{name: {"values": name} for name in ("normal", "sharp", "flat", "offset", "outliers", "shifted")},
    **{name: {"values": name} for name in ("needle", "tally", "level")},
    "long sum": {"values": "offset", "sm_scale": FLAT_SCALE},  # as in the check `sums`
}
_CACHE = {"dtype": "bf16", "fp8_cache": True, "k_scale": 0.7, "v_scale": 0.7, "unused": "zeros", "splits": 1}
_HEADS = ({"q_heads": 32, "kv_heads": 8}, {"kind": "mla", "q_heads": 16, "page_size": 64})
_QUERIES = ({"fp8_query": True, "q_scale": 0.7}, {})


def served(backend: Backend, keys: int, **more: object) -> Iterator[Case]:
    """Yield a decode step on an fp8 cache, in each form for which the backend multiplies in fp8."""
    for heads in _HEADS:
        for query in _QUERIES:
            case = Case((Request(1, keys),), **settings_from_table({**_CACHE, **heads, **query, **more}))
            if not backend.contract.refusal(case) and backend.contract.precision_for(case) == "fp8":
                yield case


def worst_shares(backend: Backend, cases: list[Case]) -> str:
    outputs, lses = [], []
    for case in cases:
        problem = Problem(case, backend.device)
        result, judge = Trial(problem, backend, watch_inputs=False).output, problem.judge(backend.contract)
        outputs.append(judge.compare_output(result.out, "fp8").largest()[0])
        if result.lse is not None:
            lses.append(judge.compare_lse(result.lse, "fp8").largest()[0])
    return " / ".join(f"{max(shares):.2f}" for shares in (outputs, lses) if shares) or "-"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backends", nargs="+")
    parser.add_argument("--keys", type=int, nargs="+", default=KEYS)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    runner = Runner(options.backends)
    for info in runner.backends:
        backend, rows = runner.backend(info.name), [["values", *(f"{n:,} keys" for n in options.keys)]]
        for name, values in VALUES.items():
            columns = (
                [case for seed in range(options.seeds) for case in served(backend, keys, seed=seed, **values)]
                for keys in options.keys
            )
            rows.append([name, *(worst_shares(backend, cases) for cases in columns)])
        print(
            f"{info.name}, {info.version}, on {runner.device_name}", *aligned(rows), "", sep="\n", flush=True
        )


if __name__ == "__main__":
    main()
