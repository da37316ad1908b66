"""The size of the default report on a Hopper host with every peer installed, which CI cannot run."""

from types import SimpleNamespace

import torch

from checksame.backends import Contract
from checksame.backends.adapters import BUILT_IN
from checksame.checks import BackendInfo, CaseResult, Finding, Measure, Result
from checksame.problem.named import select
from checksame.report.check.results import CheckReport
from checksame.report.check.text import check_lines
from checksame.running.known import load_faults

VERSIONS = {
    "flashinfer": "0.7.8",
    "flash-attn": "vllm 0.35.0, FA3",
    "flashmla": "vllm 0.35.0",
    "routed": "flashinfer 0.7.8",
}
# No named case shows these faults, so a default run never prints them.
ONLY_FUZZED = ("sinks-by-row-in-tile", "scores-below-minus-100000", "stray-bytes-without-keys")


def test_a_passing_run_with_its_known_faults_fits_40_lines_of_100_columns():
    chosen = select([], torch.device("cpu"), full=True)
    also = {name for each in chosen for name in each.case.also_on}
    backends = [
        BackendInfo(name, next((v for k, v in VERSIONS.items() if k in name), "2.11.0+cu130"), Contract())
        for name, entry in BUILT_IN.items()
        if entry.default or name in also
    ]
    faults, rows = [fault for fault in load_faults() if fault.signature not in ONLY_FUZZED], []
    measures = {"output": Measure(share=0.5, error=1e-3), "lse": Measure(share=0.4, error=1e-3)}
    for number, selected in enumerate(chosen):
        results = {}
        for backend in backends:
            result = Result(backend.name, "pass", measures=measures)
            if number < len(faults) and faults[number].concerns(backend.name, backend.version):
                finding = Finding(backend.name, "output", "", selected.case, known=faults[number].title)
                result = Result(backend.name, "known", finding=finding)
            elif number % 3:
                result = Result(backend.name, "unsupported", why="outside" if number % 50 else "declined")
            results[backend.name] = result
        rows.append((selected, CaseResult(selected.case, results, {})))
    runner = SimpleNamespace(backends=backends, unavailable={}, required=[], strict=False, device_name="H100")
    lines = check_lines(CheckReport(runner, rows))
    assert lines[-1].startswith("PASS")
    assert sum(line.startswith("known: ") for line in lines) >= 11
    assert (len(lines) <= 40, max(map(len, lines)) <= 100) == (True, True), "\n".join(lines)
