"""What the planner and the build need to know of a device."""

from dataclasses import dataclass
from functools import cache

import torch

from checksame_kernels.errors import BuildError
from checksame_kernels.runtime.build import HOST
from checksame_kernels.runtime.toolchain import cuda_compiler, host_compiler

HOPPER = "sm_90a"

# Shared memory of a multiprocessor, in KB, by compute capability. All others have 100.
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


# An H100's tiles, on few enough multiprocessors that small batches fill them.
EMULATED = Chip(HOST, 8, 228 * 1024)


def resolve(device: torch.device | str | None) -> torch.device:
    """Gives a device that equals its tensors' `.device`. None is the current GPU, or else the CPU."""
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"device is {device}; the kernels run on cuda, or emulated on cpu")
    if not torch.cuda.is_available() or torch.version.hip:
        raise ValueError("torch sees no CUDA device")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


@cache
def chip_of(device: torch.device) -> Chip:
    if device.type == "cpu":
        return EMULATED
    gpu = torch.cuda.get_device_properties(device)
    if gpu.major < 8:
        raise ValueError(f"{gpu.name} has compute capability {gpu.major}.{gpu.minor}; the kernels need 8.0")
    return Chip.of((gpu.major, gpu.minor), gpu.multi_processor_count)


def unavailable_reason(device: torch.device | str | None = None) -> str | None:
    """Why the kernels cannot run on `device`, or None if they can."""
    try:
        host_compiler()
        if chip_of(resolve(device)).arch != HOST:
            cuda_compiler()
    except (BuildError, ValueError) as error:
        return str(error)
    return None
