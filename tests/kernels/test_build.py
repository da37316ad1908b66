"""The build cache, and what the emulator notices."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import checksame_kernels as ck
from checksame_kernels.families import sm80
from checksame_kernels.ops.merging import merge_kernel
from checksame_kernels.prebuild import operands_of
from checksame_kernels.runtime import build
from checksame_kernels.runtime.chips import Chip

SHAPE = {"q_heads": 1, "kv_heads": 1, "qk_dim": 64, "dtype": torch.float16}


@pytest.fixture
def edited(tmp_path, monkeypatch):
    def edit(file, old, new):
        monkeypatch.setenv("CHECKSAME_CACHE", str(tmp_path / "cache"))
        path = shutil.copytree(build.SOURCES, tmp_path / "csrc") / file
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
        return build.using_sources(tmp_path / "csrc")

    return edit


def attend(table):
    attention = ck.PagedAttention("cpu")
    attention.plan(table, **SHAPE, splits=1)
    return attention.run(torch.ones(1, 1, 64).half(), torch.ones(20, 2, 16, 1, 64).half())[0]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("wait_copies<kStages - 2>();", "wait_copies<kStages - 1>();"),
        ("__syncthreads();  // this step's", "//"),
    ],
    ids=["wait", "barrier"],
)
def test_the_emulator_shows_missing_synchronisation(edited, table_of, old, new):
    assert (attend(table_of((1, 300))) == 1).all()
    with edited("sm80/attention.cu", old, new):
        try:
            assert attend(table_of((1, 300))).isnan().any()
        except ck.LaunchError as error:
            assert "copies in flight" in str(error)  # noqa: PT017


def test_a_compile_error_is_reported_with_the_compilers_words(edited):
    with edited("common/softmax.cuh", "DEVICE float row_max", "no_such_type row_max"):  # noqa: SIM117
        with pytest.raises(ck.BuildError, match="no_such_type"):
            build.build_kernel(merge_kernel(torch.float32), build.HOST)


def test_two_builds_at_once_publish_one_library(tmp_path, monkeypatch):
    monkeypatch.setenv("CHECKSAME_CACHE", str(tmp_path))
    with ThreadPoolExecutor() as pool:
        paths = set(pool.map(build.build_kernel, [merge_kernel(torch.float32)] * 2, [build.HOST] * 2))
    assert paths == set(tmp_path.glob("*.so"))
    assert len(paths) == 1


def test_without_a_compiler_the_kernels_say_so(monkeypatch, tmp_path):
    assert ck.unavailable_reason("cpu") is None
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "no C++ compiler" in ck.unavailable_reason("cpu")


@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (8, 9), (9, 0), (12, 0)])
def test_every_problem_has_a_tile_that_fits_the_chip(capability):
    for operands in operands_of("all"):
        assert sm80.variant_for(operands, sm80.NARROW_ROWS, Chip.of(capability, 1)), operands


UNDER_SANITIZER = """
import torch, checksame_kernels as ck
table = ck.PageTable.from_block_table(torch.tensor([[2, 0, 0], [1, 3, 4]]), [30, 131], [40, 1], 50)
pool = torch.randn(5, 2, 50, 1, 64).half()
attention = ck.PagedAttention("cpu")
attention.plan(table, q_heads=3, kv_heads=1, qk_dim=64, dtype=pool.dtype, splits=2)
attention.run(torch.randn(41, 3, 64).half(), pool)
print("clean", flush=True)
attention._words[: attention._plan.schedule.words][-1] = 5  # one page past the pool
attention.run(torch.randn(41, 3, 64).half(), pool)
"""


def test_address_sanitizer_passes_a_ragged_batch_and_catches_a_stray_page():
    runtime = subprocess.run(
        ["g++", "-print-file-name=libasan.so"], capture_output=True, text=True
    ).stdout.strip()
    if not os.path.isabs(runtime):
        pytest.skip("g++ has no AddressSanitizer")
    environment = {
        "CXX": "g++",
        "LD_PRELOAD": f"{runtime} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0",
        "CHECKSAME_HOST_FLAGS": "-fsanitize=address -O1",
    }
    result = subprocess.run(
        [sys.executable, "-c", UNDER_SANITIZER], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.stdout == "clean\n", result.stderr
    assert "AddressSanitizer" in result.stderr
