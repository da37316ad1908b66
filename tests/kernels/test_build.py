"""The build cache, and what the emulator notices."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import checksame_kernels as ck
from checksame_kernels import prebuild
from checksame_kernels.families import sm80
from checksame_kernels.ops.merging import merge_kernel
from checksame_kernels.planning.planner import planner_build
from checksame_kernels.runtime import build, cache, params
from checksame_kernels.runtime.chips import EMULATED, Chip
from checksame_kernels.runtime.launcher import launcher_build

ANSWER = 'extern "C" __attribute__((visibility("default"))) int answer() { return 42; }'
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


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda old: old[: len(old) // 2], lambda old: old[:99] + b"!" + old[100:]]
)
def test_a_damaged_library_is_built_again(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("CHECKSAME_CACHE", str(tmp_path))
    library = build.Build.of_library("answer", [ANSWER], [])
    library.built().write_bytes(damage(library.path.read_bytes()))
    assert library.load(lambda path: ctypes.CDLL(str(path))).answer() == 42


def test_a_library_for_another_machine_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("CHECKSAME_CACHE", str(tmp_path))
    library = build.Build.of_library("answer", [ANSWER], [])
    cache.store(library.path, lambda output: str(output.write_bytes(b"intact, but no library")))
    with monkeypatch.context() as without_compiler:
        without_compiler.setenv("CXX", "/absent/c++")
        with pytest.raises(ck.BuildError, match=r"answer-.* does not load .*/absent/c\+\+` does not run"):
            library.load(lambda path: ctypes.CDLL(str(path)))
    assert library.load(lambda path: ctypes.CDLL(str(path))).answer() == 42


def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CHECKSAME_CACHE", str(tmp_path / "file/cache"))
    assert re.search(r"cannot build in .*file/cache: .* set CHECKSAME_CACHE", ck.unavailable_reason("cpu"))


@pytest.mark.parametrize(
    "wrong",
    [
        params.fields(ctypes.c_int32, "multiplier value shift"),
        [*params.fields(ctypes.c_int32, "value multiplier"), ("shift", ctypes.c_float)],
        params.fields(ctypes.c_int32, "value multiplier"),
    ],
    ids=["order", "type", "size"],
)
def test_a_struct_that_differs_from_its_header_fails_the_build(wrong):
    checks = params.layout_checks([type("Divisor", (ctypes.Structure,), {"_fields_": wrong})], {})
    with pytest.raises(ck.BuildError, match=r"Python has another .*Divisor"):
        build.Build.of_library("wrong", ['#include "common/params.h"', *checks], []).built()


WITHOUT_COMPILERS = """
import torch, checksame_kernels as ck
print(ck.unavailable_reason("cpu"))
table = ck.PageTable.from_block_table([[0]], [3], [3], 16)
x, pool = torch.ones(3, 1, 64).half(), torch.zeros(1, 2, 16, 1, 64).half()
attention = ck.PagedAttention("cpu")
ck.apply_rope(x.clone(), x.clone(), table.positions()[1])
ck.append_kv_slots(x, x, ck.slot_mapping(table), pool)
attention.plan(table, q_heads=1, kv_heads=1, qk_dim=64, dtype=x.dtype, chunk_size=2)
print(ck.merge(*(result[None] for result in attention.run(x, pool)))[0].sum().item())
attention.plan(table, q_heads=1, kv_heads=1, qk_dim=192, dtype=x.dtype)
"""


def test_prebuilt_kernels_run_without_compilers_and_others_name_the_cure(tmp_path, capsys):
    prebuild.main(["--arch", "host", "--dtype", "fp16", "--head-dim", "64", "--option", "masks"])
    assert capsys.readouterr().out.count("sm80/attention.cu Half 64 64") == 4
    kernels = prebuild.attention_kernels(
        EMULATED, prebuild.operands_for(["fp16"], ["64"], ["masks"]), [], ["auto"]
    )
    builds = [
        build.Build.of_kernel(each, build.HOST)
        for each in (*kernels, *prebuild.small_kernels([torch.float16]))
    ]
    for each in (*builds, planner_build(), launcher_build()):
        shutil.copy(each.path, tmp_path)
    environment = os.environ | {"PATH": "", "CXX": "", "CHECKSAME_CACHE": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_COMPILERS], env=environment, capture_output=True, text=True
    )
    assert result.stdout == "None\n192.0\n", result.stderr
    assert "BuildError: no C++ compiler: install g++" in result.stderr


def test_a_run_never_builds(device, family, table_of, monkeypatch):
    """Not even for heads too far apart to be a part of a tensor map's channel."""
    q, near = (
        torch.randn(40, 2, 128, device=device).bfloat16(),
        torch.randn(4, 2, 16, 128, device=device).bfloat16(),
    )
    far = torch.empty(2, 2**20, 16, 128, dtype=q.dtype, device=device).transpose(0, 1)
    far[:4] = near
    attention = ck.PagedAttention(device)
    attention.plan(table_of((40, 60)), q_heads=2, kv_heads=2, qk_dim=128, dtype=q.dtype, kernel=family)
    expected = attention.run(q, near, near, "HND")[0]
    monkeypatch.setattr(build.Build, "built", None)
    assert torch.equal(attention.run(q, far, far, "HND")[0], expected)


@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (8, 9), (9, 0), (12, 0)])
def test_every_problem_has_a_tile_that_fits_the_chip(capability):
    for operands in prebuild.operands_of("all"):
        assert sm80.variant_for(operands, sm80.NARROW_ROWS, Chip.of(capability, 1)), operands


UNDER_SANITIZER = """
import torch, checksame_kernels as ck
table = ck.PageTable.from_block_table(torch.tensor([[2, 0, 0], [1, 3, 4]]), [30, 131], [40, 1], 50)
pool = torch.randn(5, 2, 50, 1, 64).half()
attention = ck.PagedAttention("cpu")
attention.plan(table, q_heads=3, kv_heads=1, qk_dim=64, dtype=pool.dtype, splits=2)
attention.run(torch.randn(41, 3, 64).half(), pool)
print("clean", flush=True)
attention._buffers.words[: attention._plan.schedule.words][-1] = 5  # one page past the pool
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
