import math

import pytest
import torch

import checksame

PREFILL, DECODE = "BatchPrefillWithPagedKVCacheWrapper", "BatchDecodeWithPagedKVCacheWrapper"
PAGES, KEYS = ([4, 1, 5], [0, 2]), (39, 32)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.fixture
def paged(flashinfer_log, attend, randn):
    """A wrapper's calls, right unless `edit` changes the result. Unused slots and padded rows are NaN."""

    def write(
        wrapper=PREFILL, layout="NHD", plan=(), run=(), edit=None, constructed=True, unlogged=(), **truth
    ):
        queries = (3, 2) if wrapper == PREFILL else (1, 1)
        pool, q = randn(6, 2, 16, 2, 64), randn(sum(queries) + 1, 4, 64, seed=1)
        pool[3] = pool[5, :, 7:] = q[-1] = math.nan
        results = [
            attend(
                rows,
                *(pool[pages, half].flatten(0, 1)[:keys] for half in (0, 1)),
                **{"scale": 0.125, **truth},
            )
            for rows, pages, keys in zip(q[:-1].split(queries), PAGES, KEYS, strict=True)
        ]
        out, lse = (torch.cat([*parts, parts[0][:1] * math.nan]) for parts in zip(*results, strict=True))
        table = {"indptr": ints(0, 3, 5), "indices": ints(4, 1, 5, 0, 2, 99), "last_page_len": ints(7, 16)}
        table |= {"qo_indptr": ints(0, 3, 5), "causal": True} if wrapper == PREFILL else {}
        table = {name: value for name, value in table.items() if name not in unlogged}
        inputs = {"q": q, "paged_kv_cache": pool if layout == "NHD" else pool.transpose(2, 3), **dict(run)}
        return flashinfer_log(
            *[(f"{wrapper}.__init__", {"kv_layout": layout}, None)] * constructed,
            (f"{wrapper}.plan", {**table, "num_kv_heads": 2, "page_size": 16, **dict(plan)}, None),
            (f"{wrapper}.run", inputs, edit(out, lse) if edit else (out, lse)),
        )

    return write


def judged(folder, **options):
    (call,) = checksame.replay(folder, **options).calls
    return call.judgements["dumped"]


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"wrapper": DECODE},
        {"layout": "HND"},
        {"layout": "HND", "constructed": False},
        {"plan": {"causal": False}, "causal": False},
        {"plan": {"window_left": 9}, "window": 9},
        {"plan": {"sm_scale": 0.5}, "run": {"q_scale": 0.5, "k_scale": 0.25}, "scale": 1 / 16},
        {"run": {"lse_base": "ln", "lse_layout": "HN"}, "edit": lambda out, lse: (out, lse.T * math.log(2))},
    ],
)
def test_right_calls_replay_as_right(paged, variant):
    assert judged(paged(**variant)).standing == "right"


def test_ragged_single_and_mla_calls(flashinfer_log, attend, randn):
    q, k, v, c = randn(2, 4, 64), randn(20, 2, 64, seed=1), randn(20, 2, 64, seed=2), randn(3, 8, 576)
    absorbed, live = randn(2, 4, 576, seed=3), c[[2, 0]].flatten(0, 1)[:11, None]
    ragged, mla = "BatchPrefillWithRaggedKVCacheWrapper", "BatchMLAPagedAttentionWrapper"
    table = {
        "qo_indptr": ints(0, 2),
        "kv_indptr": ints(0, 3),
        "kv_indices": ints(2, 0, 1),
        "kv_len_arr": ints(11),
    }
    log = flashinfer_log(
        (f"{ragged}.plan", {"qo_indptr": ints(0, 2), "kv_indptr": ints(0, 17), "num_kv_heads": 2}, None),
        (f"{ragged}.run", {"q": q, "k": k, "v": v}, attend(q, k[:17], v[:17], 0.125, causal=False)),
        (
            "single_decode_with_kv_cache",
            {"q": q[0], "k": k, "v": v, "kv_layout": "NHD"},
            [attend(q[:1], k, v, 0.125)[0][0]],
        ),
        (f"{mla}.plan", {**table, "causal": True, "sm_scale": 0.07}, None),
        (f"{mla}.run", {"query": absorbed, "kv_cache": c}, attend(absorbed, live, live[..., :512], 0.07)),
    )
    assert checksame.replay(log).counts() == {"right": 3}


@pytest.mark.parametrize(
    ("truth", "inferred"),
    [
        ({}, {"causal"}),
        ({"causal": False}, set()),
        ({"window": 3}, {"causal", "window_left"}),
        ({"wrapper": DECODE, "scale": 0.07}, {"sm_scale"}),
        ({"wrapper": DECODE, "scale": 0.3, "cap": 5}, {"sm_scale", "logits_soft_cap"}),
        ({"window": 20, "scale": 0.5, "cap": 30}, {"causal", "window_left", "sm_scale", "logits_soft_cap"}),
        ({"window": 9, "cap": 1.5}, {"causal", "window_left", "logits_soft_cap"}),
    ],
)
def test_options_that_forward_hides_from_the_log_are_inferred(paged, truth, inferred):
    found = judged(paged(unlogged=["causal"], edit=lambda out, lse: [out], **truth))
    assert found.cleared
    assert {option.partition("=")[0] for option in found.inferred.split(", ") if option} == inferred
    assert (
        judged(paged(unlogged=["causal"], edit=lambda out, lse: [out.flip(1)], **truth)).standing == "wrong"
    )


def test_an_option_that_is_given_is_held_to(paged):
    log = paged(window=9, cap=1.5)
    assert judged(log, assume={"window_left": 9, "logits_soft_cap": 1.5}).inferred == ""
    assert judged(log, assume=["window_left=8", "logits_soft_cap=1.5"]).standing == "wrong"
    for bad in ("window=9", "window_left=x", "causal=2", "logits_soft_cap=nan"):
        with pytest.raises(checksame.ChecksameError, match="--assume"):
            judged(log, assume=bad)


def one_element_off(out, lse):
    out[4, 1, 9] += 0.1
    return out, lse


@pytest.mark.parametrize(
    ("variant", "cause"),
    [
        ({"edit": one_element_off}, "no hypothesis explains it"),
        ({"edit": lambda out, lse: (out * math.nan, lse)}, "it gives NaN"),
        ({"edit": lambda out, lse: (out, lse * math.log(2))}, "it gives ln 2 times the LSE"),
        ({"causal": False}, "it ignores the causal mask"),
    ],
)
def test_a_corrupted_call_is_wrong_and_diff_blames_it(paged, variant, cause):
    wrong = paged(**variant)
    assert str(judged(wrong)).startswith(f"wrong: {cause}")
    first = checksame.diff(paged(), wrong).first_divergence
    assert (first.culprit, first.cause.startswith(f"B is wrong: {cause}")) == ("b", True)


@pytest.mark.parametrize(
    ("plan", "fault"),
    [
        ({"last_page_len": ints(7, 0)}, "request 1 has a last page length of 0"),
        ({"indices": ints(4, 1, 6, 0, 2)}, "request 0: kv_indices[2] = 6 is outside the pool"),
        ({"indptr": ints(0, 6, 5)}, "request 1 has a kv_indptr that falls"),
        ({"qo_indptr": ints(0, 3, 9)}, "q has 6 rows"),
        ({"page_size": 8}, "the plan has page_size 8"),
    ],
)
def test_a_faulty_table_fails(paged, plan, fault):
    report = checksame.replay(paged(plan=plan))
    assert (report.verdict, report.counts(), fault in report.headline()) == ("fail", {"invalid": 1}, True)


def test_16_bit_scores_do_not_excuse_kernels_that_are_known_to_have_more(paged):
    def slightly_off(out, lse):
        out[4, 1, 9] += 0.02
        return out, lse

    assert judged(paged(edit=slightly_off)).standing == "lower precision"
    assert judged(paged(edit=slightly_off, plan={"backend": "fa2"})).standing == "wrong"


def test_a_request_with_nan_inputs_is_left_out(paged):
    poisoned = {"last_page_len": ints(8, 16)}
    assert "left out, for NaN or infinity in the inputs: request 0" in judged(paged(plan=poisoned)).lines
    assert judged(paged(plan=poisoned, edit=one_element_off)).standing == "wrong"


@pytest.mark.parametrize(
    ("variant", "reason"),
    [
        ({"plan": {"custom_mask": torch.ones(5)}}, "custom_mask"),
        ({"plan": {"pos_encoding_mode": "ALIBI"}}, "ALIBI"),
        ({"edit": lambda out, lse: None}, "it has no result"),
    ],
)
def test_a_call_that_cannot_be_judged_is_no_pass(paged, variant, reason):
    report = checksame.replay(paged(**variant))
    assert (report.verdict, reason in report.error) == ("error", True)


def test_different_arguments_clear_both(paged):
    first = checksame.diff(paged(), paged(plan={"sm_scale": 0.25}, scale=0.25)).first_divergence
    assert first.cause == "both are right; they were given different sm_scale: 0.125 in A, 0.25 in B"


def test_sides_that_agree_fail_only_for_a_fault_that_is_explained(paged):
    doubted = checksame.diff(paged(edit=one_element_off), paged(edit=one_element_off))
    assert (doubted.verdict, "but A is wrong" in str(doubted)) == ("pass", True)
    assert checksame.diff(paged(causal=False), paged(causal=False)).first_divergence.culprit == "both"


def rotated(x, first, base, scale):
    """Llama's RoPE, as complex numbers: channel i pairs with channel i + 32."""
    angles = (first + torch.arange(len(x)))[:, None, None] / scale * base ** (-torch.arange(32) / 32)
    turned = torch.complex(*x.float().chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1).to(x.dtype)


@pytest.mark.parametrize("feature", ["soft cap", "rope", "float8_e4m3fn", "float8_e5m2"])
def test_soft_cap_rope_and_fp8_are_recomputed(flashinfer_log, attend, randn, feature):
    q, pool = randn(3, 4, 64), randn(3, 2, 16, 2, 64, seed=1)
    pool = pool.to(getattr(torch, feature)) if "float8" in feature else pool
    k, v = (pool.float()[[2, 0], half].flatten(0, 1)[:21].to(q.dtype) for half in (0, 1))
    if feature == "soft cap":
        plan, run, right = {"logits_soft_cap": 1.5, "sm_scale": 0.125}, {}, attend(q, k, v, 0.125, cap=1.5)
    elif feature == "rope":
        plan, run = {"pos_encoding_mode": "ROPE_LLAMA", "rope_theta": 500.0, "rope_scale": 2.0}, {}
        right = attend(rotated(q, 18, 500.0, 2), rotated(k, 0, 500.0, 2), v, 0.125)
    else:
        plan, run, right = {}, {"k_scale": 0.7, "v_scale": 3.0}, attend(q, k, 3 * v.float(), 0.125 * 0.7)
    plan |= {"qo_indptr": ints(0, 3), "indptr": ints(0, 2), "indices": ints(2, 0), "last_page_len": ints(5)}

    def standing(result):
        log = flashinfer_log(
            (f"{PREFILL}.plan", {**plan, "num_kv_heads": 2, "causal": True}, None),
            (f"{PREFILL}.run", {"q": q, "paged_kv_cache": pool, **run}, result),
        )
        return judged(log).standing

    assert (standing(right), standing(attend(q, k, v, 0.125))) == ("right", "wrong")
