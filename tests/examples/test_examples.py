import ctypes
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from checksame import Batch, Case, Request

EXAMPLES = Path(__file__).parents[2] / "examples"


def pytest_in(example, tmp_path, *words):
    """On a copy, in a process of its own: Triton's interpreter is a switch for the whole process."""
    folder = shutil.copytree(EXAMPLES / example, tmp_path / example, dirs_exist_ok=True)
    command = [sys.executable, "-m", "pytest", "--checksame-json=report.json", *words]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=400)
    return done, json.loads((folder / "report.json").read_text())


def test_the_triton_bug_is_found_and_explained_and_the_fix_passes(tmp_path):
    """With the command of the workflow's CPU job."""
    pytest.importorskip("triton")
    job = re.search(r"run: pytest (.*)", (EXAMPLES / "github-actions.yml").read_text())[1]
    words = [word for word in shlex.split(job) if "device" not in word or not torch.cuda.is_available()]
    words += ["--checksame-backend=decode.py:buggy", "--checksame-backend=decode.py:fixed"]
    words += ["--checksame-examples=4", "-k", "decode-edges or test_decode or (fixed and output)"]
    done, report = pytest_in("triton_kernel", tmp_path, *words)
    assert "1 failed, 4 passed" in done.stdout, done.stdout
    (finding,) = report["findings"]
    assert (finding["backend"], finding["cause"]) == ("decode.py:buggy", "missing-keys")
    assert "saw keys 0..15, expected 0..31" in finding["message"]


def test_the_triton_kernel_compiles_for_a_gpu():
    """The interpreter accepts Python that the compiler does not."""
    pytest.importorskip("triton")
    script = """
import torch, triton
torch.cuda.is_available = lambda: True
from decode import attend
types = {p.name: "constexpr" if p.is_constexpr else "i32" for p in attend.params}
types |= dict.fromkeys(["q", "k_cache", "v_cache"], "*bf16")
types |= {"block_table": "*i32", "kv_lens": "*i32", "out": "*fp32", "scale": "fp32"}
source = triton.compiler.ASTSource(attend, types, dict(DIM=64, HEADS=16, KEYS=32, BUG=1))
assert triton.compile(source, target=triton.backends.compiler.GPUTarget("cuda", 90, 32)).asm["cubin"]
"""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run(
        [sys.executable, "-c", script], cwd=EXAMPLES / "triton_kernel", env=environment, check=True
    )


def test_the_cuda_kernel_compiles_and_its_binding_fills_the_struct():
    binding = runpy.run_path(str(EXAMPLES / "cuda_kernel/binding.py"))
    assert binding["library"]("sm_80").launch.restype is ctypes.c_char_p
    batch = Batch(Case([Request(3, 20)], q_heads=4, kv_heads=2, dtype="bf16"))
    call = binding["arguments"](batch, torch.empty(batch.out_shape))
    assert list(call.sizes) == [3, 4, 2, 128, 16, 1, 1]


@pytest.mark.gpu
def test_the_cuda_kernel_passes_the_suite(tmp_path):
    words = ("--checksame-backend=binding.py:Attend", "--checksame-require", "--checksame-examples=5")
    done, report = pytest_in("cuda_kernel", tmp_path, *words)
    assert (done.returncode, report["verdict"]) == (0, "pass"), done.stdout
