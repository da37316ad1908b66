"""Users' kernels on top-k lists and quantised caches: right ones pass, and faulty ones are found."""

import runpy
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

import checksame
from checksame.assertions import WrongAttention
from checksame.attention.description import UNUSED_ARGUMENTS
from checksame.attention.formats.own_format import Int4WithOffset
from checksame.backends import Contract
from checksame.backends.adapters.own_kernels import page_table
from checksame.cli.main import app
from checksame.fuzz import Budget, Campaign
from checksame.mutants.faults.gather import GatherScalesUnpadded
from checksame.problem import Batch, Case, CaseError, Request, Tokens
from checksame.problem.case_file import read_cases
from checksame.reference import Call, expected, softmax, truth_of
from checksame.running.runner import Runner

plain = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("quantised_kernel.py"))))
REQUESTS = (Request(5, 200), Request(1, 70))
DS_MLA = Case(
    REQUESTS, kind="mla", dtype="bf16", top_k=96, topk_lists="holes", cache_format="fp8_ds_mla", unused="nan"
)
V4 = replace(
    DS_MLA, cache_format="fp8_v4", head_dim=512, sinks=True, topk_lens=True, extra_top_k=20, extra_page_size=2
)
FP8 = Case(REQUESTS, q_heads=4, kv_heads=2, dtype="bf16", fp8_cache=True, k_scale=0.3, v_scale=2.5)
PER_TOKEN = Case(REQUESTS, q_heads=4, kv_heads=2, cache_format="int8_per_token_head")


def campaign(kernel, examples, seed=0):
    with Runner([kernel], "cpu", known=[], strict=True) as runner:
        return Campaign(runner, Budget(examples=examples, findings=1), seed).run()


def failure(kernel, case):
    with pytest.raises(WrongAttention) as raised:
        checksame.assert_backend(kernel, case, device="cpu")
    return str(raised.value)


@pytest.mark.parametrize(
    ("kernel", "drawn"),
    [
        (plain.RoundsAsFlashMla, ["top_k", "extra_pool", "fp8_ds_mla", "fp8_v4", "sinks"]),
        (plain.Paged, ["fp8_query", "fp8_per_token_head", "int8_per_token_head", "nvfp4"]),
        (plain.Fp8Products, ["fp8_query"]),
        (plain.Int8Writer, ["int8_per_token_head"]),
    ],
)
def test_a_right_kernel_passes_the_fuzzer(kernel, drawn):
    summary = campaign(kernel, 70)
    assert not summary.groups, summary.groups[0].finding
    assert all(summary.features[name] for name in drawn)


class MinusOneIsSlotZero(plain.TopK):
    def valid(self, slots, lens):
        return torch.arange(slots.shape[1]) < lens[:, None]


class WeighsInvalidRows(plain.TopK):
    def without_invalid(self, rows, valid):
        return rows


class LosesEntry40(plain.TopK):
    def valid(self, slots, lens):
        return super().valid(slots, lens) & (torch.arange(slots.shape[1]) != 40)


class IgnoresLengths(plain.TopK):
    def valid(self, slots, lens):
        return slots >= 0


class ScalesOfThePagesFirstToken(plain.TopK):
    def ds_scales(self, cache, page, offset):
        return super().ds_scales(cache, page, offset * 0)


class CountsARepeatedKeyOnce(plain.TopK):
    def valid(self, slots, lens):
        return super().valid(slots, lens) & ~(slots[:, :, None] == slots[:, None]).tril(-1).any(-1)


class PlanKeepsTheScales(plain.Paged):
    def plan(self, batch):
        self.kept = batch.k_scales, batch.v_scales

    def scales(self, batch):
        return self.kept


class KeyScalesForBoth(plain.Paged):
    def scales(self, batch):
        return batch.k_scales, batch.k_scales


@pytest.mark.parametrize(
    ("kernel", "case", "said"),
    [
        (MinusOneIsSlotZero, replace(DS_MLA, first_page=1), "holding no key of its request"),
        (WeighsInvalidRows, replace(DS_MLA, top_k=4), "slots that no list names"),
        (LosesEntry40, replace(DS_MLA, topk_lists="random"), "left out entry 40"),
        (IgnoresLengths, V4, "ignores the lists' lengths"),
        (ScalesOfThePagesFirstToken, DS_MLA, "scales are equal"),
        (KeyScalesForBoth, PER_TOKEN, "scales are equal"),
        (PlanKeepsTheScales, replace(PER_TOKEN, checks=("plan-reuse",)), "at other addresses"),
        (
            CountsARepeatedKeyOnce,
            Case((Request(1, 9),), kind="mla", top_k=3, topk_lists=((4, 4, 1),)),
            "left out",
        ),
        (GatherScalesUnpadded, V4, "right on the same values in a plain cache"),
    ],
)
def test_a_fault_is_named(kernel, case, said):
    assert said in failure(kernel, case)


def test_a_writer_alone_must_round_to_nearest_and_keep_to_its_slots():
    class Truncates(plain.Int8Writer):
        def append(self, batch):
            plain.write_per_token(batch, 127, lambda x: x.to(torch.int8))

    class Strays(plain.Int8Writer):
        def append(self, batch):
            super().append(batch)
            batch.v_scales[-1, 0] = 1

    class DividesInBf16(plain.Int8Writer):
        def append(self, batch):
            plain.write_per_token(batch, 127, lambda x: x.bfloat16().round().to(torch.int8))

    checksame.assert_backend(DividesInBf16, PER_TOKEN, device="cpu")
    assert "more than one rounding to int8_per_token_head" in failure(Truncates, PER_TOKEN)
    assert "outside its slots" in failure(Strays, PER_TOKEN)


def test_a_kernel_cannot_empty_the_lists_that_the_reference_reads():
    class Wipes(plain.TopK):
        def run(self, batch):
            with suppress(ValueError):
                batch.case.attention.lists[0].valid[:] = -1
            return torch.zeros(batch.out_shape, dtype=batch.dtype)

    assert "left out entries" in failure(Wipes, DS_MLA)


def test_an_assertion_says_when_it_compares_nothing():
    q, cache, out = (
        torch.randn(1, 8, 576).half(),
        torch.randn(4, 16, 576).half(),
        torch.ones(1, 8, 512).half(),
    )
    with pytest.raises(ValueError, match="past the 64 slots"):
        checksame.assert_topk_attention(out, q, cache, torch.tensor([[100, -1]]), sm_scale=0.1)
    with pytest.warns(UserWarning, match="nothing was compared"):
        checksame.assert_topk_attention(out, q, cache, torch.tensor([[-1, -1]]), sm_scale=0.1)


def test_fp8_products_must_be_declared():
    class Undeclared(plain.Fp8Products):
        contract = replace(plain.Fp8Products.contract, precision="fp32")

    assert 'declare precision="fp8"' in failure(Undeclared, FP8)
    assert plain.Fp8Products.contract.precision_for(Case(REQUESTS)) == "fp32"


@pytest.mark.parametrize("factor", [0, -1, 1.2])
def test_a_wrong_factor_is_not_taken_for_fp8_rounding(factor):
    batch = Batch(Case((Request(1, 4096),), q_heads=4, kv_heads=1, fp8_cache=True, dtype="bf16"))
    table = checksame.PageTable.from_block_table(batch.block_table, batch.kv_lens, qo_lens=[1], page_size=16)
    out, tensors = plain.Fp8Products().run(batch)[0], (batch.q, batch.k_cache, batch.v_cache, table)
    checksame.assert_paged_attention(out, *tensors, precision="fp8")
    with pytest.raises(WrongAttention, match="times the reference throughout"):
        checksame.assert_paged_attention(out * factor, *tensors, precision="fp8")
    with pytest.raises(WrongAttention) as undeclared:
        checksame.assert_paged_attention(out * factor, *tensors)
    assert "declare precision" not in str(undeclared.value)


def test_the_fp8_class_lets_the_newest_keys_meet_an_unrounded_q():
    """SGLang's extend kernel does that, so that equal scores differ between old and new keys."""
    case = Case((Request(1, 9),), q_heads=8, kv_heads=1, dtype="bf16", fp8_cache=True, values="level")
    batch = Batch(case)
    k, v = (x[:, 0].float() for x in batch.unpaged())
    q = batch.q[0].float()
    scores = torch.cat([q.to(torch.float8_e4m3fn).float() @ k[:-1].T, q @ k[-1:].T], 1) * batch.sm_scale
    errors = (scores.softmax(1) @ v - expected(case).out).abs()
    assert (errors > expected(case).out_bound).any()
    assert (errors <= expected(case, precision="fp8").out_bound).all()


def test_the_fp8_class_allows_for_the_short_accumulator_over_576_channels():
    """On an H200 our MLA kernel gave this LSE, and the emulator's model of the accumulator gives it too."""
    formats = {"fp8_cache": True, "fp8_query": True, "dtype": "bf16"}
    case = Case((Request(1, 1, id=3),), kind="mla", q_heads=126, values="shifted", **formats)
    truth = expected(case, precision="fp8")
    assert 1 < abs(-408.006 - truth.lse[0, 125]) < truth.lse_bound[0, 125]


class LosesOneKey(plain.Fp8Products):
    def seen(self, batch, request):
        seen = batch.mask(request)
        seen[:, 150:151] = False
        return seen


class WrongPage(plain.Fp8Products):
    def read(self, batch, page, offset):
        return super().read(batch, page.where(page != 3, 4), offset)


class DropsVScale(plain.Fp8Products):
    def weigh(self, weights, v):
        return weights @ v / 2.5


class ShortAccumulator(plain.Fp8Products):
    """Sums 32 keys at a time into 13 bits, as Hopper's fp8 tensor cores do, and never moves to fp32."""

    def weigh(self, weights, v):
        total = 0
        for some, rows in zip(weights.split(32, -1), v.split(32, 1), strict=True):
            total = ((total + some @ rows).view(torch.int32) & -(1 << 11)).view(torch.float32)
        return total


@pytest.mark.parametrize("kernel", [LosesOneKey, WrongPage, DropsVScale])
@pytest.mark.parametrize("values", ["normal", "sharp"])
def test_the_fp8_bound_hides_no_fault(kernel, values):
    failure(kernel, replace(FP8, values=values))


def test_the_fp8_bound_fails_a_long_sum_in_the_short_accumulator():
    case = Case(
        (Request(1, 131072),),
        q_heads=2,
        kv_heads=1,
        head_dim=64,
        dtype="bf16",
        fp8_cache=True,
        values="offset",
    )
    out, _ = ShortAccumulator().run(batch := Batch(case))
    assert 0.1 < 1 - out.float().mean() / 8 < 0.4
    checksame.assert_attention(plain.Fp8Products().run(batch), batch, precision="fp8")
    with pytest.raises(WrongAttention):
        checksame.assert_attention(torch.full_like(out, 8 * 0.8), batch, precision="fp8")


def test_the_reference_gathers_and_counts_a_repeated_key_twice(monkeypatch):
    sizes, dots = [], softmax.dots
    monkeypatch.setattr(softmax, "dots", lambda q, k: sizes.append(k.shape[2]) or dots(q, k))
    case = Case(
        (Request(1, 5000),), kind="mla", top_k=4, topk_lists=[[7, -1, 4000, 7]], values="census", focus=0
    )
    out = truth_of(Call.of(case)).out
    assert sizes == [3]
    assert out[0, 0, 7] == pytest.approx(64 * 2 / 3)


def test_only_listed_slots_hold_keys():
    batch = Batch(replace(V4, cache_format=""))
    for cache, slots in ((batch.k_cache, batch.topk_slots), (batch.extra_cache, batch.extra_topk_slots)):
        live = cache.flatten(0, 2).isfinite().all(1).nonzero().flatten()
        assert live.tolist() == slots[slots >= 0].unique().tolist()


def test_scales_differ_between_tokens_and_groups():
    scales = (
        Batch(replace(DS_MLA, keep_unlisted=True, pow2_scales=True))
        .k_cache[0, :, 0, 512:528]
        .view(torch.float32)
    )
    assert (scales[:, 1:] != scales[:, :-1]).float().mean() > 0.4
    assert (scales[1:] != scales[:-1]).float().mean() > 0.4


@pytest.mark.parametrize(
    "keys", [{"sinks": True}, {"window_left": 5}, {"fp8_cache": True}, {"head_dim": 512}, {"top_k": 4}]
)
def test_a_released_declaration_gets_no_new_kind_of_case(keys):
    released = Contract(mla=True, window=True, soft_cap=True, sinks=True, fp8_cache=True, head_dims=(64, 512))
    assert released.refusal(Case(REQUESTS, kind="mla", **keys))
    assert released.refusal(replace(FP8, head_dim=64, fp8_query=True))
    assert released.refusal(replace(PER_TOKEN, head_dim=64))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"top_k": 4}, 'top_k needs kind = "mla"'),
        ({"kind": "mla", "top_k": 1, "topk_lists": [[0]]}, "each of the 6 queries"),
        ({"kind": "mla", "top_k": 1, "topk_lists": [[196]] + [[0]] * 5}, "query 0 names key 196"),
        ({"kind": "mla", "top_k": 4, "topk_lists": "sorted"}, "topk_lists"),
        ({"kind": "mla", "extra_top_k": 4}, "extra_top_k needs top_k"),
        ({"kind": "mla", "top_k": 4, "window_left": 3}, "both window and top_k"),
        ({"kind": "mla", "cache_format": "fp8_v4"}, "needs head_dim 512"),
        ({"kind": "mla", "fp8_cache": True, "k_scale": 2.0, "v_scale": 3.0}, "one scale"),
        ({"cache_format": "nvfp5"}, "did you mean 'nvfp4'"),
        ({"cache_format": "nvfp4", "head_dim": 72}, "multiples of 16"),
        ({"cache_format": "nvfp4", "fp8_cache": True}, "both fp8_cache and nvfp4"),
        ({"q_scale": 2.0}, "q_scale needs fp8_query"),
    ],
)
def test_a_bad_case_is_refused(keys, said):
    with pytest.raises(CaseError, match=said):
        Case(REQUESTS, **keys)


def top_k_arguments(batch):
    names = (
        "topk_lens",
        "extra_cache",
        "extra_topk_slots",
        "extra_topk_lens",
        "sinks",
        "cache_format",
        "sm_scale",
    )
    return (batch.q, batch.k_cache, batch.topk_slots), {name: getattr(batch, name) for name in names}


@pytest.mark.parametrize("case", [DS_MLA, V4, replace(V4, cache_format="")])
def test_the_assertion_and_the_recorder_take_slots(case, tmp_path):
    batch = Batch(case := replace(case, topk_lens=True))
    inputs, named = top_k_arguments(batch)
    right, wrong = plain.RoundsAsFlashMla().run(batch), IgnoresLengths().run(batch)
    checksame.assert_topk_attention(right, *inputs, **named)
    with pytest.raises(WrongAttention):
        checksame.assert_topk_attention(wrong, *inputs, **named)
    for side, (out, lse) in (("right", right), ("wrong", wrong)):
        with checksame.record(tmp_path / side) as recorder:
            recorder.topk_attention(*inputs, out, lse=lse, layer=0, **named)
    assert checksame.replay(tmp_path / "right").counts() == {"right": 1}
    assert (
        CliRunner().invoke(app, ["replay", str(tmp_path / "wrong"), "--save", str(tmp_path)]).exit_code == 1
    )
    (cut,) = read_cases(next(tmp_path.glob("*.toml")))
    assert torch.allclose(plain.TopK().run(Batch(cut))[0], plain.TopK().run(batch)[0], atol=0.02)


def test_a_wrong_cache_or_list_gets_a_clear_error():
    (q, cache, slots), named = top_k_arguments(batch := Batch(DS_MLA))
    out = plain.TopK().run(batch)
    for inputs, more, said in (
        ((q, cache[..., :640], slots), {}, "a token of fp8_ds_mla has 656 bytes"),
        ((q, cache, slots), {"cache_format": ""}, "a packed cache needs cache_format"),
        ((q, cache, slots), {"cache_format": "fp8_v4"}, "holds 512 channels, but q has 576"),
        ((q, cache, slots.float()), {}, "topk_slots is torch.float32"),
        ((q, cache, slots[1:]), {}, r"expected \[6, top_k\]"),
    ):
        with pytest.raises(ValueError, match=said):
            checksame.assert_topk_attention(out, *inputs, **named | more)


@pytest.mark.parametrize(
    "case",
    [
        PER_TOKEN,
        replace(PER_TOKEN, cache_format="nvfp4", k_scale=0.3),
        replace(FP8, fp8_query=True, q_scale=0.7),
    ],
)
def test_the_assertion_and_the_recorder_take_paged_formats(case, tmp_path):
    batch = Batch(case)
    out = plain.Paged().run(batch)[0]
    named = {name: getattr(batch, name) for name in (*UNUSED_ARGUMENTS, "k_scales", "v_scales", "sm_scale")}
    inputs, table = (batch.q, batch.k_cache, batch.v_cache), page_table(batch)
    checksame.assert_paged_attention(out, *inputs, table, **named)
    with pytest.raises(WrongAttention, match=r"1\.\d+ times"):
        checksame.assert_paged_attention(out * 1.2, *inputs, table, **named)
    with checksame.record(tmp_path) as recorder:
        named |= {"block_table": batch.block_table, "kv_lens": batch.kv_lens, "qo_indptr": batch.qo_indptr}
        recorder.attention(*inputs, out, layer=0, **named)
        recorder.attention(*inputs, out * 1.2, layer=1, **named)
    # With fp8 queries, replay allows for products in fp8. That bound covers the factor, which is no pass.
    scaled = "unverified" if case.fp8_query else "wrong"
    assert checksame.replay(tmp_path).counts() == {"right": 1, scaled: 1}


def test_replay_holds_a_backend_to_the_cache_that_it_was_given(tmp_path):
    """The dump's writer used only part of e4m3's range, so the harness's own packing moves the values."""
    q, (k, v) = torch.randn(1, 2, 64).bfloat16(), torch.randn(2, 2, 16, 1, 64)
    k_scales, v_scales = (x.abs().amax(-1) / 200 for x in (k, v))
    k, v = ((x / s[..., None]).to(torch.float8_e4m3fn) for x, s in ((k, k_scales), (v, v_scales)))
    keys, values = ((x.float() * s[..., None]).view(32, 64) for x, s in ((k, k_scales), (v, v_scales)))
    out = plain.attend(q.float() @ keys.T, values, None)[0].bfloat16()
    with checksame.record(tmp_path) as recorder:
        named = {"k_scales": k_scales, "v_scales": v_scales, "cache_format": "fp8_per_token_head"}
        recorder.attention(q, k, v, out, sm_scale=1.0, block_table=[[0, 1]], kv_lens=[32], **named)
    (call,) = checksame.replay(tmp_path, backends="torch").calls
    assert [verdict.standing for verdict in call.judgements.values()] == ["right", "right"]


def test_replay_does_not_call_empty_lists_right(tmp_path):
    (q, cache, slots), named = top_k_arguments(batch := Batch(DS_MLA))
    with checksame.record(tmp_path) as recorder:
        out = torch.full(batch.out_shape, torch.nan)
        recorder.topk_attention(q, cache, torch.full_like(slots, -1), out, **named)
    assert checksame.replay(tmp_path).counts() == {"not replayed": 1}


def test_a_scale_may_be_a_tensor_of_one_value():
    batch = Batch(replace(FP8, k_scale=0.5, v_scale=1.0))
    call = (plain.Paged().run(batch)[0], batch.q, batch.k_cache, batch.v_cache, page_table(batch))
    checksame.assert_paged_attention(*call, k_scale=torch.full((2, 2), 0.5))
    with pytest.raises(CaseError, match="k_scale must be one number, but it holds 2 different"):
        checksame.assert_paged_attention(*call, k_scale=torch.tensor([0.5, 0.25]))


def test_a_users_own_format():
    class Mine(plain.Paged):
        contract = Contract(own_format=Int4WithOffset)

        def read(self, batch, page, offset):
            for codes, scale, shift in (batch.k_parts, batch.v_parts):
                yield (codes * scale + self.sign * shift)[page, offset]

    assert not campaign(type("Right", (Mine,), {"sign": 1}), 12).groups
    as_saved = Case(REQUESTS, own_format="Int4WithOffset")  # a file holds only the format's name
    for case in (Case(REQUESTS), as_saved):
        failure(type("Wrong", (Mine,), {"sign": -1}), case)
    broken = SimpleNamespace(pack=lambda x: x.sum(), unpack=lambda x: x)
    with pytest.raises(checksame.ChecksameError, match="pack must turn values"):
        Tokens.generate(Case(REQUESTS, own_format=broken))
