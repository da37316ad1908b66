"""Right backends, written in ways that differ from ours, are not accused."""

from dataclasses import replace

import pytest
import torch

import checksame_kernels as ck
from checksame.backends.adapters.own_kernels import OwnKernels
from checksame.problem import Case, Request, Rope, Serving
from checksame.running.runner import Runner

CASE = Case((Request(3, 30), Request(2, 9)), q_heads=4, kv_heads=2, dtype="bf16")


def result_of(kernel, strict=False, **changes):
    (result,) = Runner([kernel], "cpu", strict=strict).run(replace(CASE, **changes)).results.values()
    return result


@pytest.mark.parametrize("q_layout", ["contiguous", "fused"])
def test_attention_may_append_the_new_tokens_itself(q_layout):
    class Fused(OwnKernels):
        def run(self, batch):
            self.append(batch)
            return super().run(batch)

    assert result_of(Fused, q_layout=q_layout, checks=("plan-reuse",)).outcome == "pass"


def test_a_plan_may_copy_the_cache():
    class Gathers:
        def plan(self, batch):
            self._k, self._v = (x.float().transpose(0, 1) for x in batch.unpaged())

        def run(self, batch):
            scores = batch.q.float().transpose(0, 1) @ self._k.mT * batch.sm_scale
            return (scores.softmax(-1) @ self._v).transpose(0, 1).to(batch.dtype)

    result = result_of(Gathers, requests=(Request(1, 30),), kv_heads=4, checks=("plan-reuse",))
    assert result.outcome == "pass"
    assert "serves only one layer" in result.measures["plan-reuse"].notes[0]


class SixteenBits(OwnKernels):
    def step_rope(self, batch):
        angles = batch.positions[:, None, None] * 1e4 ** (-torch.arange(64) / 64)
        cos, sin = angles.cos().to(batch.dtype), angles.sin().to(batch.dtype)
        for x in (batch.q, batch.k_new):
            a, b = x.chunk(2, dim=-1)
            x.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], -1))

    def merge_parts(self, batch, outs, lses):
        return (lses.softmax(0).to(batch.dtype)[..., None] * outs).sum(0)


@pytest.mark.parametrize("changes", [{"serving": Serving(1, rope=Rope())}, {"checks": ("merge",)}])
def test_16_bit_arithmetic_around_attention_is_lower_precision(changes):
    result = result_of(SixteenBits, **changes)
    assert (result.outcome, result.lower_precision) == ("pass", True)
    assert 'declare precision="low"' in result_of(SixteenBits, strict=True, **changes).finding.message


def test_no_stage_sees_a_decode_step_that_the_backend_declines():
    class Limited(OwnKernels):
        def __init__(self, device):
            super().__init__(device)
            self.contract = replace(self.contract, declines=lambda c: "too long" * (max(c.kv_lens) > 31))

        def step_rope(self, batch):
            ck.apply_rope(batch.q, batch.k_new, torch.arange(31).int()[batch.positions])

    result = result_of(Limited, serving=Serving(3, rope=Rope()))
    assert (result.outcome, result.skipped["serving"]) == ("pass", "at decode step 2: too long")


def test_no_page_is_freed_that_a_later_steps_span_reaches():
    spanned = {"spans": True, "window_left": 3, "page_size": 2, "freed_pages": True, "unused": "nan"}
    for seed in range(8):
        result = result_of(
            OwnKernels, **spanned, seed=seed, serving=Serving(decode_steps=2), checks=("serving",)
        )
        assert result.outcome == "pass"
        assert "serving" in result.measures
