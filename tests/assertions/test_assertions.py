import math
import runpy
from pathlib import Path

import pytest
import torch

import checksame
from checksame import Batch, Case, PageTable, Request
from checksame.assertions import LowerPrecisionWarning, WrongAttention
from checksame.problem import Rope

KERNELS = runpy.run_path(str(Path(__file__).parents[1] / "checks/cpu_kernels.py"))
REQUESTS = (Request(1, 33), Request(5, 48))


def batch_of(requests=REQUESTS, **fields):
    return Batch(Case(requests, **{"q_heads": 4, "page_order": "shuffled", "unused": "nan"} | fields))


def result_of(batch, kernel="Flash"):
    """(out, lse in base e)"""
    instance = KERNELS[kernel]()
    if hasattr(instance, "plan"):
        instance.plan(batch)
    return instance.run(batch)


def table_of(batch):
    return PageTable.from_block_table(batch.block_table, batch.kv_lens, batch.case.qo_lens, batch.page_size)


def on_bare_tensors(result, batch, **changes):
    if batch.case.kind == "mla":
        tensors = (batch.q_nope, batch.q_pe, batch.ckv, batch.k_pe)
        return checksame.assert_mla_attention(result, *tensors, table_of(batch), sm_scale=batch.sm_scale)
    names = ("causal", "layout", "window_left", "logits_soft_cap", "sinks", "rope", "k_scale", "v_scale", "q")
    caches = (batch.kv_cache, None) if batch.case.pools == 1 else batch.kv_cache
    arguments = {name: getattr(batch, name) for name in names} | {"table": table_of(batch)}
    arguments |= dict(zip(("k_cache", "v_cache"), caches, strict=True))
    return checksame.assert_paged_attention(result, **arguments | changes)


both = pytest.mark.parametrize("check", [checksame.assert_attention, on_bare_tensors])


@both
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "fields",
    [
        {"kv_heads": 2},
        {"layout": "HND", "pools": 1, "dtype": "bf16", "causal": False},
        {"window_left": 20, "logits_soft_cap": 30.0, "sinks": True, "q_layout": "fused"},
        {"fp8_cache": True, "k_scale": 0.5, "v_scale": 0.25},
        {"rope": Rope(), "head_dim": 192, "v_head_dim": 128},
        {"kind": "mla", "pools": 2},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_a_right_result_passes_and_a_lost_key_is_named(check, fields):
    batch = batch_of(**fields)
    assert 0 < check(result_of(batch), batch) < 1
    with pytest.raises(WrongAttention, match=r"(?s)the output is wrong in .*leaves out the newest key"):
        check(result_of(batch, "DropsLastKey"), batch)


@both
def test_rows_without_keys_are_not_judged(check):
    batch = batch_of((Request(1, 0), Request(0, 5), Request(4, 2)))
    out, lse = result_of(batch)
    out[:3], lse[:3] = math.nan, math.inf
    assert check((out, lse), batch) < 1


@both
def test_an_lse_in_another_base_is_named_or_declared(check):
    batch = batch_of()
    out, lse = result_of(batch)
    with pytest.raises(WrongAttention, match="gives the LSE in base 2"):
        check(out, batch, lse=lse / math.log(2))
    check(out, batch, lse=lse / math.log(2), lse_base=2)


@both
def test_16_bit_scores_warn_unless_declared_and_fail_when_strict(check, recwarn):
    batch = batch_of(values="sharp", dtype="bf16")
    result = result_of(batch, "Eager")
    check(result, batch, precision="low", strict=True)
    assert not recwarn
    with pytest.warns(LowerPrecisionWarning):
        check(result, batch)
    with pytest.raises(WrongAttention, match='pass precision="low"'):
        check(result, batch, strict=True)


@both
def test_an_output_of_another_shape_or_type_fails(check):
    batch = batch_of()
    out, _ = result_of(batch)
    with pytest.raises(WrongAttention, match=r"shape \[4, 6, 128\], expected .* \[6, 4, 128\]"):
        check(out.transpose(0, 1), batch)
    with pytest.raises(WrongAttention, match="NoneType"):
        check(None, batch)


def test_edited_inputs_are_pointed_out_and_bare_tensors_take_them():
    batch = batch_of()
    batch.q.mul_(2)
    with pytest.raises(WrongAttention, match="the batch's q changed"):
        checksame.assert_attention(result_of(batch), batch)
    on_bare_tensors(result_of(batch), batch)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b: {"layout": "HND"}, "pages hold 16 tokens, the cache's 4"),
        (lambda b: {"q": b.q[:2]}, "q has 2 rows, but the table has 6"),
        (lambda b: {"q": b.q[..., :64]}, "does not fit K"),
        (lambda b: {"q": b.q[:, :3]}, "multiple of kv_heads"),
        (lambda b: {"q": b.q[None]}, "q must be a tensor with 3 axes"),
        (lambda b: {"q": b.q * math.inf}, "q holds NaN or infinity"),
        (lambda b: {"k_cache": b.k_cache[:2], "v_cache": b.v_cache[:2]}, "outside the pool of 2 pages"),
        (lambda b: {"table": b.block_table}, "expected a PageTable"),
        (lambda b: {"sm_scale": math.nan}, "sm_scale must be positive"),
        (lambda b: {"window_right": 2}, "pass causal=False"),
    ],
)
def test_bad_arguments_are_no_verdict_on_the_kernel(change, message):
    batch = batch_of()
    with pytest.raises(ValueError, match=message):
        on_bare_tensors(result_of(batch), batch, **change(batch))


def test_a_backend_goes_through_the_cases_checks():
    case = Case(REQUESTS, q_heads=2, checks=("append",))
    assert "append" in checksame.assert_backend(KERNELS["Flash"], case, device="cpu").measures
    with pytest.raises(WrongAttention, match="append"):
        checksame.assert_backend(KERNELS["AppendsToSlot0"], case, device="cpu")
    with pytest.raises(checksame.Unsupported):
        checksame.assert_backend(KERNELS["declines"], case, device="cpu")


@both
@pytest.mark.gpu
def test_on_a_gpu(check):
    batch = batch_of(kv_heads=2)
    on_gpu = Batch(batch.case, "cuda")
    assert check([each.cuda() for each in result_of(batch)], on_gpu) < 1
    with pytest.raises(WrongAttention, match="leaves out the newest key"):
        check(result_of(batch, "DropsLastKey")[0], on_gpu)


@pytest.mark.parametrize("precision", ["fp32", "low"])
@pytest.mark.parametrize("garbage", [lambda out: torch.full_like(out, 100), lambda out: out.flip(1)])
def test_a_bound_as_wide_as_the_output_passes_nothing(garbage, precision):
    batch = batch_of(dtype="bf16")
    batch.q[..., -1], batch.k_cache[..., -1] = -1024, 128  # every score is near -12000
    right = result_of(batch)[0]
    on_bare_tensors(right, batch, precision=precision)
    with pytest.raises(WrongAttention):
        on_bare_tensors(garbage(right), batch, precision=precision)
