"""Right kernels that round or report as real ones do. None is accused, or the report says what to declare."""

from dataclasses import replace

import pytest
import torch

import checksame
from checksame.assertions import WrongAttention
from checksame.problem import Batch, Case, Request, Serving
from checksame.running.runner import Runner

CASE = Case((Request(1, 70), Request(1, 2)), q_heads=4, kv_heads=2, head_dim=128, dtype="bf16")


def exact_dots(q, k):
    return torch.einsum("hd,nhd->hn", q.double(), k.double())


def decode(batch, dots=exact_dots, new_keys=False, lse_sinks=True, keep=slice(None)):
    k, v = (
        x.double() * scale for x, scale in zip(batch.unpaged(), (batch.k_scale, batch.v_scale), strict=True)
    )
    if new_keys:
        last = batch.cu_seqlens_k[1:].long() - 1
        k[last], v[last] = batch.k_new.double(), batch.v_new.double()
    outs, lses = [], []
    for i, q in enumerate(batch.q):
        keys = slice(*batch.cu_seqlens_k[i : i + 2].tolist())
        own_k, own_v = (x[keys][keep].repeat_interleave(batch.case.group, 1) for x in (k, v))
        scores = dots(q, own_k) * batch.sm_scale
        of_keys = scores.logsumexp(-1)
        total = of_keys if batch.sinks is None else torch.logaddexp(of_keys, batch.sinks.double())
        outs.append(torch.einsum("hn,nhd->hd", (scores - total[:, None]).exp(), own_v))
        lses.append(total if lse_sinks else of_keys)
    return torch.stack(outs).to(batch.dtype), torch.stack(lses).float()


def result_of(kernel, case, strict=False, **declared):
    backend = checksame.backend(prefill=False, **declared)(lambda batch: kernel(batch))
    (result,) = Runner([backend], "cpu", strict=strict).run(case).results.values()
    return result


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize(
    "more", [{"values": v} for v in ("sharp", "shifted", "level", "needle")] + [{"serving": Serving(2)}]
)
def test_the_newest_key_may_come_from_k_new(dtype, more):
    case = replace(CASE, dtype=dtype, fp8_cache=True, k_scale=0.037, v_scale=0.3, **more)
    result = result_of(lambda batch: decode(batch, new_keys=True), case, strict=True, fp8_cache=True)
    assert result.outcome == "pass", result.finding


def test_that_allowance_does_not_hide_a_lost_newest_key():
    case = replace(CASE, fp8_cache=True, k_scale=0.037)
    assert result_of(lambda batch: decode(batch, keep=slice(-1)), case, fp8_cache=True).outcome == "fail"


@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize("values", ["normal", "shifted"])
def test_an_lse_with_or_without_the_sinks_passes_as_declared(counted, values):
    def kernel(batch):
        return decode(batch, lse_sinks=counted)

    case = replace(CASE, sinks=True, values=values, checks=("plan-reuse", "poison", "alone"))
    assert result_of(kernel, case, sinks=True, lse_sinks=counted).outcome == "pass"
    finding = result_of(kernel, case, sinks=True, lse_sinks=not counted).finding
    assert f"declare lse_sinks={counted}" in finding.message


def summed_in_order(q, k):
    total = torch.zeros(k.shape[:2], dtype=q.dtype)
    for product in (q * k.to(q.dtype)).unbind(-1):
        total += product
    return total.T.double()


def summed_in_a_tree(q, k):
    terms = q * k.to(q.dtype)
    while terms.shape[-1] > 1:
        terms = terms[..., ::2] + terms[..., 1::2]
    return terms[..., 0].T.double()


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("dots", [summed_in_order, summed_in_a_tree])
def test_scores_summed_in_16_bits_are_named_and_can_be_declared(dots, dtype):
    def kernel(batch):
        return decode(batch, dots)

    causes = set()
    for values in ("normal", "sharp", "outliers", "shifted", "needle", "level", "offset"):
        case = replace(CASE, q_heads=32, dtype=dtype, values=values)
        assert result_of(kernel, case, strict=True, precision="low-sums").outcome == "pass"
        if finding := result_of(kernel, case, precision="low").finding:
            causes.add(finding.cause)
    assert causes <= {"score-sums"}
    assert causes or dots is summed_in_a_tree


def test_noise_that_is_not_from_a_sum_is_not_named_so():
    def noisy(q, k):
        scores = exact_dots(q, k)
        return scores + 0.9 * torch.randn(scores.shape, generator=torch.Generator().manual_seed(0))

    finding = result_of(lambda batch: decode(batch, noisy), replace(CASE, q_heads=32)).finding
    assert finding.cause != "score-sums"


def test_bits_lost_from_k_are_not_named_a_16_bit_sum():
    def coarse(q, k):  # in channels that no probe of one channel meets
        k = k.clone()
        k[..., 1:60] = k[..., 1:60].to(torch.float8_e4m3fn).double()
        return exact_dots(q, k)

    finding = result_of(
        lambda batch: decode(batch, coarse), replace(CASE, q_heads=32, values="sharp")
    ).finding
    assert finding.cause != "score-sums"


def test_declared_16_bit_sums_do_not_hide_a_lost_key():
    case = replace(CASE, requests=(Request(1, 900),), checks=("census",))
    result = result_of(lambda batch: decode(batch, keep=slice(1, None)), case, precision="low-sums")
    assert result.finding.cause == "missing-keys"


def test_an_assertion_mentions_16_bit_sums():
    batch = Batch(replace(CASE, q_heads=32, values="outliers", dtype="fp16"))
    result = decode(batch, summed_in_order)
    with pytest.raises(WrongAttention, match="low-sums"):
        checksame.assert_attention(result, batch)
    checksame.assert_attention(result, batch, precision="low-sums")


def test_assertions_and_recordings_take_an_lse_without_the_sinks(tmp_path):
    batch = Batch(replace(CASE, sinks=True))
    out, lse = decode(batch, lse_sinks=False)
    checksame.assert_attention((out, lse), batch, lse_sinks=False)
    for wrong, declared in ((lse, True), (lse + 0.1, False)):
        with pytest.raises(WrongAttention, match="LSE"):
            checksame.assert_attention((out, wrong), batch, lse_sinks=declared)
    with checksame.record(tmp_path) as recorder:
        named = {name: getattr(batch, name) for name in ("sm_scale", "sinks", "block_table", "kv_lens")}
        recorder.attention(batch.q, batch.k_cache, batch.v_cache, out, lse=lse, lse_sinks=False, **named)
    other = checksame.backend(sinks=True, lse_sinks=False)(lambda batch: decode(batch, lse_sinks=False))
    (call,) = checksame.replay(tmp_path, backends=other).calls
    assert [verdict.standing for verdict in call.judgements.values()] == ["right", "right"]
