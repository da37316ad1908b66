"""Kernels whose first result on a plain case is right, or that take their process down."""

import ctypes
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import torch

import checksame
from checksame.backends.loading import load_target

_RIGHT = Path(__file__).with_name("cpu_kernels.py")
Flash, plain = (load_target(f"{_RIGHT}:{name}") for name in ("Flash", "plain"))
promises = checksame.backend(same_bits=("rerun", "pages", "twins", "batch"))


def nudged(out, where=slice(None)):
    """The largest element of those rows moves by one step: within the bounds, but other bits."""
    out = out.contiguous()
    out[where].view(torch.int16).view(-1)[out[where].abs().argmax()] ^= 1
    return out


def writes_past_out(batch, out):
    out.copy_(plain(batch))
    out.as_strided((3,), (1,), out.storage_offset() + out.numel()).zero_()


def scales_q_in_place(batch):
    out = plain(batch)
    batch.q.mul_(batch.sm_scale)
    return out


def sorts_the_table(batch):
    out = plain(batch)
    batch.kv_indices.copy_(batch.kv_indices.sort(descending=True).values)
    return out


def multiplies_the_tail_by_0(batch):
    return plain(batch) + 0 * batch.v_cache[batch.kv_indices[-1], -1].sum()


def assumes_consecutive_pages(batch):
    pages = torch.arange(batch.block_table.shape[1]) + batch.block_table[:, :1]
    batch.block_table = pages.clamp(max=len(batch.k_cache) - 1)
    return plain(batch)


@checksame.backend(workspace_bytes=16)
def needs_zeros(batch, workspace):
    return plain(batch) + workspace[0]


@promises
class OtherBitsEachRun:
    runs = 0

    def run(self, batch):
        self.runs += 1
        return nudged(plain(batch)) if self.runs % 2 else plain(batch)


@promises
def other_bits_by_place(batch):
    return nudged(plain(batch), slice(-1, None)) if len(batch.kv_lens) > 1 else plain(batch)


def wrong_in_decode(batch):
    return plain(batch) * (2 if batch.max_qo_len == 1 else 1)


def wrong_lse_without_a_mask(batch):
    out, lse = Flash().run(batch)
    return out, lse + (0 if batch.causal else 1)


class FiniteMinusInfinity(Flash):
    def scores(self, batch, q, k):
        return super().scores(batch, q, k).clamp(min=-5e4)


class Graphs(Flash):
    """Right. Its graph holds the first batch's cache, as a real one holds addresses."""

    def capture(self, first, capacity):
        def replay(batch):
            assert batch.k_cache.data_ptr() == first.k_cache.data_ptr() or batch.case.kind == "mla"
            assert len(batch.kv_lens) <= capacity.requests
            assert len(batch.q) <= capacity.tokens
            assert len(batch.kv_indices) <= capacity.pages
            return self.replay(first, batch)

        return replay

    def replay(self, first, batch):
        return self.run(batch)


class KeepsTheCapturedBatchSize(Graphs):
    def replay(self, first, batch):
        out, lse = self.run(batch)
        out[batch.qo_indptr[min(len(first.kv_lens), len(batch.kv_lens))] :] = 0
        return out, lse


def segfaults(batch):
    if batch.case.group == 3:
        ctypes.string_at(0)
    return plain(batch)


def exits(batch):
    os._exit(0)


def is_killed(batch):
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(batch):
    while batch.case.group == 3:
        time.sleep(0.01)
    return plain(batch)


def compiles(batch):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "nvcc").write_text("#!/bin/sh\nsleep 2\n")
        Path(folder, "nvcc").chmod(0o755)
        subprocess.run([f"{folder}/nvcc"], check=True)
    return plain(batch)


def copies_the_pool(batch):
    batch.k_cache.float()
    return plain(batch)


def wraps_offsets(batch):
    stride = batch.k_cache.stride(0)
    batch.block_table = (batch.block_table.long() * stride % 2**31 // stride).int()
    return plain(batch)
