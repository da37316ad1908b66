"""Binds attend.cu as a backend, with nvcc and ctypes. Any other way to call a kernel from Python does too.

pytest --checksame-backend binding.py:Attend
"""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

import checksame
from checksame.backends import Unavailable
from checksame_kernels.runtime.toolchain import cuda_compiler


class Call(ctypes.Structure):
    _fields_ = (
        ("pointers", ctypes.c_void_p * 8),
        ("strides", ctypes.c_int64 * 9),
        ("sizes", ctypes.c_int * 7),
        ("scale", ctypes.c_float),
    )


@cache
def library(arch: str) -> ctypes.CDLL:
    nvcc = Path(cuda_compiler().command[0])
    flags = ["-O2", f"-arch={arch}", "-shared", "-Xcompiler=-fPIC", f"-L{nvcc.parents[1] / 'lib'}"]
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "attend.so")
        command = [nvcc, *flags, Path(__file__).with_name("attend.cu"), "-o", target]
        compiled = subprocess.run(command, capture_output=True, text=True, check=False)
        if compiled.returncode:
            raise RuntimeError(f"nvcc failed: {compiled.stdout}{compiled.stderr}")
        loaded = ctypes.CDLL(str(target))
    loaded.launch.restype = ctypes.c_char_p
    return loaded


def arguments(batch, out: torch.Tensor) -> Call:
    q, k, v, table = batch.q, batch.k_cache, batch.v_cache, batch.block_table
    tensors = (q, k, v, out, batch.batch_indices, batch.positions, batch.kv_lens, table)
    sizes = (len(q), batch.q_heads, batch.case.group, batch.qk_dim, batch.page_size)
    return Call(
        tuple(tensor.data_ptr() for tensor in tensors),
        (*q.stride()[:2], *k.stride()[:3], *v.stride()[:3], table.stride(0)),
        (*sizes, batch.causal, q.dtype == torch.bfloat16),
        batch.sm_scale,
    )


@checksame.backend(same_bits=("rerun", "pages", "twins", "batch"))
class Attend:
    def __init__(self, device: torch.device) -> None:
        if device.type != "cuda":
            raise Unavailable("needs a CUDA device")
        self.arch = "sm_{}{}".format(*torch.cuda.get_device_capability(device))

    def run(self, batch, out: torch.Tensor) -> torch.Tensor:
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        if error := library(self.arch).launch(ctypes.byref(arguments(batch, out)), stream):
            raise RuntimeError(error.decode())
        return out
