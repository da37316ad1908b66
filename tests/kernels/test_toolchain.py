"""Which compiler is chosen, and what is said of a bad one. The stand-ins only answer --version."""

import sys

import pytest
import torch

import checksame_kernels as ck
from checksame_kernels.errors import BuildError
from checksame_kernels.runtime import build, chips, toolchain


@pytest.fixture
def install(tmp_path, monkeypatch):
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "system/bin"))
    monkeypatch.setattr(toolchain, "USUAL_NVCC", "")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])

    def place(folder, release):
        nvcc = tmp_path / folder / "bin/nvcc"
        nvcc.parent.mkdir(parents=True)
        nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'\n")
        nvcc.chmod(0o755)
        return (str(nvcc),)

    return place


def test_without_nvcc_the_message_says_how_to_get_one(install):
    with pytest.raises(BuildError, match="pip install 'cuda-toolkit"):
        toolchain.cuda_compiler()


def test_the_version_of_torch_decides_unless_cuda_home_does(install, monkeypatch, tmp_path):
    system, extra = install("system", "12.4"), install("site/nvidia/cu13", "13.0")
    for cuda, chosen in ((None, system), ("12.8", system), ("13.0", extra), ("14.0", system)):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        assert toolchain.cuda_compiler().command == chosen
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "system"))
    assert toolchain.cuda_compiler().command == system


@pytest.mark.parametrize(
    ("release", "arch", "driver", "message"),
    [
        ("11.8", "sm_90a", None, r"nvcc is CUDA 11\.8, too old for sm_90a, which needs 12\.0: .*CUDA_HOME"),
        ("12.4", "sm_120", None, r"too old for sm_120, which needs 12\.8"),
        (
            "13.0",
            "sm_80",
            (12, 4),
            r"13\.0, too new for this driver, which serves CUDA 12\.4: update the driver",
        ),
        ("13.0", "sm_80", None, r"nvcc` cannot build even an empty C\+\+17 program .*CUDA_HOME"),
    ],
)
def test_an_unsuitable_nvcc_is_named_with_the_cure(install, release, arch, driver, message):
    install("system", release)
    with pytest.raises(BuildError, match=message):
        build.check_compiler(arch, driver)


def test_a_suitable_nvcc_wins_over_the_first(install):
    old, new = install("system", "12.4"), install("site/nvidia/cu13", "13.0")
    assert toolchain.cuda_compiler("sm_120").command == new
    assert toolchain.cuda_compiler("sm_90a", (12, 0)).command == old


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "no C++ compiler"),
        ("exit 1", "does not run"),
        (
            '[ "$1" = --version ] || { echo "cc1plus: not found" >&2; exit 1; }',
            "program (cc1plus: not found)",
        ),
        ("exit 0", "it wrote no output"),
    ],
)
def test_a_missing_or_failing_cpp_compiler_is_named_with_the_cure(monkeypatch, tmp_path, script, message):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CHECKSAME_CACHE", str(tmp_path / "cache"))
    if script:
        (tmp_path / "g++").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "g++").chmod(0o755)
    reason = ck.unavailable_reason("cpu")
    assert message in reason
    assert reason.endswith("install g++ or clang++, or set CXX")


def test_rocm_is_not_taken_for_hopper(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.2")
    assert "built for ROCm" in ck.unavailable_reason("cuda")
    with pytest.raises(ValueError, match="built for ROCm"):
        chips.chip_of(torch.device("cuda", 99))
