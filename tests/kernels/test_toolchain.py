"""Which nvcc is chosen. These stand-ins only answer --version."""

import sys

import pytest
import torch

from checksame_kernels.errors import BuildError
from checksame_kernels.runtime import toolchain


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
