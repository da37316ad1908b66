"""A fault in one stage of the serving step is laid at that stage's door."""

import copy

import pytest
import torch

import checksame_kernels as ck
from checksame.backends.adapters.own_kernels import OwnKernels
from checksame.checks.flows import stages
from checksame.problem import Request, Rope, Serving

CASE = "serving-step/group-4"


class LateDecodePosition(OwnKernels):
    def step_metadata(self, batch):
        built = copy.copy(batch)
        built.positions = batch.positions + (batch.max_qo_len == 1)
        return built


class LongIndices(OwnKernels):
    def step_metadata(self, batch):
        built = copy.copy(batch)
        built.kv_indices = batch.kv_indices.long()
        return built


class ForgetsThePrefix(OwnKernels):
    def step_rope(self, batch):
        ck.apply_rope(batch.q, batch.k_new, batch.positions - batch.cached_lens[batch.batch_indices])


class Interleaves(OwnKernels):
    def step_rope(self, batch):
        ck.apply_rope(batch.q, batch.k_new, batch.positions, ck.Rope(interleaved=True))


class RotatesV(OwnKernels):
    def step_rope(self, batch):
        super().step_rope(batch)
        batch.v_new[-1, 0, 0] += 1


class MissesNewPages(OwnKernels):
    def append(self, batch):
        if batch.max_qo_len > 1 or batch.kv_last_page_len[0] > 1:
            super().append(batch)


class CastsWithoutScale(OwnKernels):
    def append(self, batch):
        unscaled = copy.copy(batch)
        unscaled.v_scale = 1.0
        super().append(unscaled)


class DecodeForgetsOutScale(OwnKernels):
    def run(self, batch):
        batch = copy.copy(batch)
        batch.out_scale = batch.out_scale if batch.max_qo_len > 1 else 1.0
        return super().run(batch)


@pytest.mark.parametrize(
    ("kernel", "changes", "message"),
    [
        (LateDecodePosition, {}, "stage metadata, in decode step 1: positions[0] is 15, expected 14"),
        (LongIndices, {}, "stage metadata, in the first step: kv_indices has the dtype torch.int64"),
        (ForgetsThePrefix, {}, "stage rope, in the first step: Q is wrong for 10 of 24 new tokens"),
        (Interleaves, {}, "stage rope, in the first step: Q is wrong"),
        (RotatesV, {}, "stage rope, in the first step: V, which must stay as it is, is wrong for 1 of"),
        (MissesNewPages, {}, "stage append, in decode step 3: K in the cache is wrong"),
        (CastsWithoutScale, {"fp8_cache": True, "v_scale": 0.9}, "stage append, in the first step: V in the"),
        (DecodeForgetsOutScale, {"fp8_out": True, "out_scale": 2.0}, "stage fp8-output, in decode step 1"),
    ],
)
def test_a_failure_names_its_stage(caught, kernel, changes, message):
    assert message in caught(kernel, CASE, **changes)


def test_a_lost_bias_is_a_fault_of_the_qkv_stage(caught, monkeypatch):
    split = stages.split_qkv
    monkeypatch.setattr(stages, "split_qkv", lambda *arguments: split(*arguments[:-1]))
    assert "stage qkv" in caught(OwnKernels, CASE)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_rope_with_fp32_angles_passes_far_into_a_sequence(outcome, dtype):
    class PlainRope(OwnKernels):
        def step_rope(self, batch):
            angles = batch.positions[:, None, None] * 1e4 ** (-torch.arange(64) / 64)
            for x in (batch.q, batch.k_new):
                a, b = x.float().chunk(2, dim=-1)
                x.copy_(
                    torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)
                )

    far = {"requests": (Request(2, 9000),), "serving": Serving(0, rope=Rope()), "kv_heads": 1, "q_heads": 4}
    assert outcome(PlainRope, CASE, dtype=dtype, **far).measures["serving"].fault is None


def test_the_harness_does_the_stages_that_a_backend_lacks(outcome):
    result = outcome("torch", "pointer-pages/fp16", rope=None, serving=Serving(rope=Rope()))
    assert result.outcome == "pass"
    assert [note.split(",")[0] for note in result.measures["serving"].notes] == [
        "has no step_rope",
        "has no append",
    ]


def test_routing_does_without_backends_that_are_switched_off(outcome):
    def routed(*off):
        return outcome("routed", CASE, serving=Serving(decode_steps=1, off=off))

    assert routed("flashinfer").measures["serving"].notes == ("prefill by checksame", "decode by triton")
    assert routed("flashinfer", "triton").measures["serving"].notes[1] == "decode by checksame"
    assert routed("checksame").reason == "no backend can serve the step: flashinfer-fa2 needs a CUDA device"


def test_routed_passes_mla_and_an_fp8_output(outcome):
    assert outcome("routed", "serving-step/mla").outcome == "pass"
    assert outcome("routed", CASE, fp8_out=True, out_scale=200.0, serving=Serving(1)).outcome == "pass"
