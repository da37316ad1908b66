"""Faults around attention that short, plain cases would hide: the named cases and the fuzzer find each."""

import copy
from dataclasses import replace

import pytest
import torch

import checksame_kernels as ck
from checksame.backends.adapters.own_kernels import OwnKernels
from checksame.fuzz import Budget, Campaign, Limits, Scope
from checksame.problem import Case, Request, Serving
from checksame.running.known import KnownFault
from checksame.running.runner import Runner


def changed(batch, **attributes):
    other = copy.copy(batch)
    vars(other).update(attributes)
    return other


class RopePositionsInBf16(OwnKernels):
    def step_rope(self, batch):
        super().step_rope(changed(batch, positions=batch.positions.bfloat16().int()))


class RopeOnlyByHalves(OwnKernels):
    def step_rope(self, batch):
        rope = batch.case.serving.rope
        ck.apply_rope(batch.q, batch.k_new, batch.positions, ck.Rope(rope.base, rope.scale, rope.dim))


class MetadataInFp16(OwnKernels):
    def step_metadata(self, batch):
        return changed(batch, kv_lens=batch.cached_lens.half().int() + batch.new_lens)


class AppendOverflows(OwnKernels):
    def append(self, batch):
        batch.k_new.masked_fill_(batch.k_new.abs() > 464 * batch.k_scale, torch.nan)
        super().append(batch)


def ignoring(**defaults):
    class FusedRopeIgnoresASetting(OwnKernels):
        def plan(self, batch):
            super().plan(changed(batch, rope=replace(batch.rope, **defaults)))

    return FusedRopeIgnoresASetting


class KeepsTheFirstLayersCache(OwnKernels):
    def plan(self, batch):
        super().plan(batch)
        self._cache = None

    def run(self, batch):
        self._cache = self._cache or copy.deepcopy(batch.cache)
        return super().run(changed(batch, cache=self._cache))


class MergesInBase2(OwnKernels):
    def merge_parts(self, batch, outs, lses):
        return super().merge_parts(batch, outs, lses * 0.6931472)[0]


@pytest.mark.parametrize(
    ("kernel", "name", "message"),
    [
        (RopePositionsInBf16, "serving-step/long-decode", "stage rope"),
        (RopeOnlyByHalves, "serving-step/long-decode", "stage rope"),
        (MetadataInFp16, "serving-step/long-decode", "kv_lens[0] is 2049, expected 2050"),
        (AppendOverflows, "serving-step/fp8-saturates", "448"),
        (ignoring(base=1e4), "pointer-pages/scaled-rope", "output"),
        (ignoring(scale=1.0), "pointer-pages/scaled-rope", "output"),
        (ignoring(dim=None), "pointer-pages/partial-rope", "output"),
        (ignoring(interleaved=False), "pointer-pages/partial-rope", "output"),
        (KeepsTheFirstLayersCache, "prefill-parity", "it is right on a fresh plan"),
    ],
)
def test_a_named_case_finds_it(caught, kernel, name, message):
    assert message in caught(kernel, name)


@pytest.mark.parametrize(
    ("kernel", "options", "check"),
    [
        (RopeOnlyByHalves, [], "serving"),
        (AppendOverflows, ["fp8_cache"], "serving"),
        (MergesInBase2, [], "merge"),
    ],
)
def test_a_campaign_finds_it(kernel, options, check):
    scope = Scope(dtypes=["bf16"], head_dims=[(128, 128)], options=options, without=["mla"])
    budget, limits = (
        Budget(examples=300, shrink_seconds=0, findings=1),
        Limits(keys=60, queries=6, requests=3),
    )
    (group,) = Campaign(Runner([kernel], "cpu"), budget, 0, scope, limits).run().groups
    assert group.finding.check == check


def test_a_listed_fault_is_known_where_only_a_decode_step_meets_it():
    class WrongInDecode(OwnKernels):
        def run(self, batch):
            return super().run(batch)[0] + (batch.max_qo_len == 1)

    listed = [KnownFault("decode", ("*",), checks=("output",))]
    case = Case((Request(3, 9),), dtype="bf16", serving=Serving(1))
    (result,) = Runner([WrongInDecode], "cpu", known=listed).run(case).results.values()
    assert (result.outcome, result.finding.check) == ("known", "serving")


def test_twins_bits_are_reported_where_they_are_not_promised(outcome):
    result = outcome("torch", "mla/twins")
    assert result.measures["twins"].notes == ("the same bits, though it does not promise them",)
