"""What the planner and the build need to know of a device, and whether the kernels can run on it."""

from dataclasses import dataclass
from functools import cache

import torch

from checksame_kernels.errors import BuildError
from checksame_kernels.runtime import driver
from checksame_kernels.runtime.build import HOST, check_compiler
from checksame_kernels.runtime.cache import cache_folder, is_intact
from checksame_kernels.runtime.launcher import launcher, launcher_build

HOPPER = "sm_90a"

# Shared memory of a multiprocessor (SM), in KB, by compute capability. All others have 100.
_SHARED_KB = {(8, 0): 164, (8, 7): 164, (9, 0): 228, (10, 0): 228, (10, 3): 228}
_RESERVED_BYTES = 1024  # of shared memory, for each block


@dataclass(frozen=True)
class Chip:
    arch: str
    multiprocessors: int
    shared_bytes: int  # of a multiprocessor

    @classmethod
    def of(cls, capability: tuple[int, int], multiprocessors: int) -> "Chip":
        arch = HOPPER if capability == (9, 0) else "sm_{}{}".format(*capability)
        return cls(arch, multiprocessors, _SHARED_KB.get(capability, 100) * 1024)

    def shared_for_each(self, blocks: int) -> int:
        """The shared memory that a block may take if `blocks` of them are to share a multiprocessor."""
        return self.shared_bytes // blocks - _RESERVED_BYTES


# The emulator has an H100's shared memory, and so its tiles, but so few SMs that small batches fill them.
EMULATED = Chip(HOST, 8, 228 * 1024)


def resolve(device: torch.device | str | None) -> torch.device:
    """Returns the device as its tensors' `.device` spells it. None is the current GPU, or else the CPU."""
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"device is {device}; the kernels run on cuda, or emulated on cpu")
    _refuse_rocm()
    if not torch.cuda.is_available():
        raise ValueError("torch sees no CUDA device")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


@cache
def chip_of(device: torch.device) -> Chip:
    if device.type == "cpu":
        return EMULATED
    _refuse_rocm()
    gpu = torch.cuda.get_device_properties(device)
    if gpu.major < 8:
        raise ValueError(f"{gpu.name} has compute capability {gpu.major}.{gpu.minor}; the kernels need 8.0")
    return Chip.of((gpu.major, gpu.minor), gpu.multi_processor_count)


def unavailable_reason(device: torch.device | str | None = None) -> str | None:
    """Returns why the kernels cannot run on `device`, or None if they can.

    They need working compilers, or else a cache that holds kernels for the device. In that case a plan that
    needs another kernel raises BuildError.
    """
    try:
        arch = chip_of(resolve(device)).arch
        launcher_build().built()
        launcher()
        if not any(
            map(is_intact, cache_folder().glob("*-attention-*.so" if arch == HOST else f"*-{arch}.cubin"))
        ):
            check_compiler(arch, None if arch == HOST else driver.cuda_version())
    except (BuildError, ValueError) as error:
        return str(error)
    return None


def _refuse_rocm() -> None:
    """ROCm's torch calls its GPUs "cuda" too, and reports an MI200 as capability 9.0, like an H100."""
    if torch.version.hip:
        raise ValueError(
            "torch sees no CUDA device: it is built for ROCm, and the kernels need an NVIDIA GPU, "
            'or the device "cpu" to run emulated'
        )
