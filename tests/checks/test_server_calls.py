"""Faults that only a server's habits bring out: a cached plan, an idle rank, padded or unaligned tensors."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import checksame
from checksame.backends.loading import load_target
from checksame.fuzz import Budget, Campaign, Limits
from checksame.problem import Batch, Case, Request
from checksame.problem.named import select
from checksame.running.runner import Runner

KERNELS = Path(__file__).with_name("cpu_kernels.py")
Flash, plain = (load_target(f"{KERNELS}:{name}") for name in ("Flash", "plain"))
CASE = Case((Request(3, 20), Request(1, 32)), q_heads=4, kv_heads=2, head_dim=64)
FP8 = replace(CASE, fp8_cache=True, k_scale=0.5, v_scale=0.3)


def result_of(kernel, case):
    (result,) = Runner([kernel], "cpu").run(case).results.values()
    return result


def caches_by_shape(read, write):
    """A kernel that keeps `read(batch)` of the first call with some shapes, and applies it with `write`."""
    kept = {}

    @checksame.backend(fp8_cache=True)
    def kernel(batch):
        write(batch, kept.setdefault((batch.q.shape, batch.k_cache.shape), read(batch)))
        return Flash().run(batch)

    return kernel


def restride_q(batch, strides):
    batch.q = batch.q.as_strided(batch.q.shape, strides)


@pytest.mark.parametrize(
    ("case", "read", "write", "words"),
    [
        (CASE, lambda b: b.q.stride(), restride_q, "other strides"),
        (CASE, lambda b: b.sm_scale, lambda b, x: setattr(b, "sm_scale", x), "half the sm_scale"),
        (FP8, lambda b: b.v_scale, lambda b, x: setattr(b, "v_scale", x), "and v_scale"),
    ],
)
def test_a_plan_cached_by_shape_is_caught_and_its_finding_holds_both_calls(case, read, write, words):
    assert result_of(caches_by_shape(read, write), case).outcome == "pass"
    finding = result_of(caches_by_shape(read, write), replace(case, checks=("same-shapes",))).finding
    assert (finding.check, finding.variant.after) == ("same-shapes", (case,))
    assert words in finding.message
    assert result_of(caches_by_shape(read, write), finding.variant).outcome == "fail"
    assert result_of(caches_by_shape(read, write), replace(finding.variant, after=())).outcome == "pass"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda b, out: 132 // len(b.q), "no query at all, run raised ZeroDivisionError"),
        (lambda b, out: 132 // b.max_kv_len, "no query and no key at all, run raised"),
        (lambda b, out: out.as_strided((64,), (1,)).zero_(), "wrote 64 elements after its output buffer"),
        (lambda b, out: None, None),
    ],
)
def test_a_batch_without_any_query(fault, message):
    @checksame.backend(no_queries=True, no_keys=True)
    def kernel(batch, out):
        fault(batch, out)
        out.copy_(plain(batch))

    result = result_of(kernel, replace(CASE, checks=("no-queries",)))
    assert message in result.finding.message if message else "no-queries" in result.measures
    assert result.outcome == ("fail" if message else "pass")


def test_an_idle_batch_is_given_only_to_a_backend_that_declares_it():
    case = replace(CASE, checks=("no-queries",))
    assert "declares neither" in result_of(plain, case).skipped["no-queries"]

    def joining(**flags):
        return checksame.backend(**flags)(lambda b: torch.cat(list(plain(b)[:, None])))

    assert "run raised" in result_of(joining(no_queries=True), case).skipped["no-queries"]
    assert "no query at all, run raised" in result_of(joining(idle_batches=True), case).finding.message
    declare = checksame.backend(idle_batches=True, declines=lambda c: None if c.total_queries else "idle")
    assert result_of(declare(lambda b: plain(b)), case).skipped["no-queries"] == "idle"


def in_float64(batch):
    """Rounds only once, so that a row's bits do not depend on the other rows."""
    k, v = (x.double().repeat_interleave(batch.case.group, 1) for x in batch.unpaged())
    outs = []
    for i in range(len(batch.kv_lens)):
        rows, keys = (slice(*ends[i : i + 2].tolist()) for ends in (batch.qo_indptr, batch.cu_seqlens_k))
        scores = torch.einsum("mhd,nhd->hmn", batch.q[rows].double(), k[keys]) * batch.sm_scale
        weights = scores.masked_fill(~batch.mask(i), -torch.inf).softmax(-1).nan_to_num()
        outs.append(torch.einsum("hmn,nhd->mhd", weights, v[keys]))
    return torch.cat(outs)


@pytest.mark.parametrize("more", [{}, {"causal": False}, {"values": "needle"}, {"custom_mask": True}])
def test_the_promise_chunks_holds_decode_to_the_bits_of_prefill(more):
    case = replace(CASE, requests=(Request(1, 9), Request(12, 40)), checks=("chunks",), seed=4, **more)
    promises = checksame.backend(same_bits="chunks", custom_mask=True)
    assert result_of(promises(lambda b: in_float64(b).to(b.dtype)), case).outcome == "pass"
    if not more:

        def rounds_decode_otherwise(b):
            return (in_float64(b) * (1 + 1e-4 * (b.max_qo_len == 1))).to(b.dtype)

        assert result_of(rounds_decode_otherwise, case).outcome == "pass"
        message = result_of(promises(rounds_decode_otherwise), case).finding.message
        assert message.startswith("as a decode step, the output changes")


@pytest.mark.parametrize("q_layout", ["contiguous", "fused", "padded"])
def test_rows_past_the_last_query_are_ignored(q_layout):
    checks = ("plan-reuse", "poison", "chunks", "serving")
    case = replace(CASE, q_padding=3, unused="nan", q_layout=q_layout, checks=checks)
    declare = checksame.backend(padded_q=True)

    def fills_out(batch, out):
        out[: batch.qo_indptr[-1]] = plain(batch)

    def takes_the_last_row_of_q(batch):
        batch.q[batch.qo_indptr[-1] - 1] = batch.q[-1]
        return plain(batch)

    assert result_of(plain, case).reason == "does not declare padded_q"
    assert result_of(declare(lambda batch: plain(batch)), case).outcome == "pass"
    assert result_of(declare(fills_out), case).outcome == "pass"
    assert "NaN" in result_of(declare(takes_the_last_row_of_q), case).finding.message
    checksame.assert_attention(plain(batch := Batch(case)), batch)


@pytest.mark.parametrize(
    "more", [{}, {"fp8_cache": True}, {"kind": "mla", "kv_heads": 1, "head_dim": 576, "pools": 1}]
)
def test_unaligned_tensors_start_at_no_multiple_of_16(more):
    @checksame.backend(unaligned=True, fp8_cache=True, mla=True)
    def kernel(batch, out):
        q = batch.q_nope if batch.case.kind == "mla" else batch.q
        assert all(x.data_ptr() % 16 for x in (q, batch.k_cache, batch.v_cache, out))
        out.copy_(Flash().run(batch)[0])

    result = result_of(kernel, replace(CASE, unaligned=True, **more))
    assert result.outcome == "pass", result.finding.message
    assert result_of(kernel, replace(CASE, **more)).outcome == "fail"


@pytest.mark.parametrize("flag", ["padded_q", "unaligned"])
def test_a_campaign_draws_what_is_declared(flag):
    @checksame.backend(padded_q=True, unaligned=True)
    def kernel(batch):
        return plain(batch) + (flag in batch.case.features)

    limits = Limits(keys=40, queries=8, requests=3, page_size=16, elements=2**16, skipped_elements=0)
    (finding,) = Campaign(Runner([kernel], "cpu"), Budget(60, findings=1), 0, limits=limits).run().findings
    assert flag in finding.case.features


def test_the_named_cases_pass_a_right_kernel_that_declares_everything():
    @checksame.backend(
        no_queries=True, idle_batches=True, no_keys=True, padded_q=True, unaligned=True, same_bits="chunks"
    )
    def kernel(batch):
        return in_float64(batch).to(batch.dtype)

    for selected in select(["server-calls"], torch.device("cpu"), False):
        result = result_of(kernel, selected.case)
        assert (result.outcome, set(selected.case.checks) - set(result.measures)) == ("pass", set())
