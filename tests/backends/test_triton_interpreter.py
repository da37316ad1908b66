import subprocess
import sys
from pathlib import Path

import pytest

# The interpreter is a switch for the whole process.
PROGRAM = """
import interpreted_kernels as kernels
from checksame import Case, Request
from checksame.running.runner import Runner

def outcome(kernel, **fields):
    case = Case((Request(1, 40),), q_heads=16, kv_heads=1, head_dim=64, **fields)
    (result,) = Runner([kernel], "cpu").run(case, explain=False).results.values()
    return result.outcome

high = {"first_page": 2**31 // (16 * 64)}
print(outcome(kernels.right, dtype="bf16"), outcome(kernels.right, dtype="bf16", fp8_cache=True, k_scale=0.1))
print(outcome(kernels.right, fp8_out=True, out_scale=900.0), outcome(kernels.right, **high))
print(outcome(kernels.wraps, **high), kernels.bf16_arithmetic(), kernels.logic_on_tensors())
"""


def test_a_kernel_written_for_a_gpu_gets_the_right_verdict_when_interpreted():
    pytest.importorskip("triton")
    command = [sys.executable, "-B", "-c", PROGRAM]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=200)
    assert done.stdout.split() == ["pass"] * 4 + ["fail", "7687.5", "4"], done.stderr
