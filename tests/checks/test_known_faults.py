"""Each built-in known fault accepts an imitation of itself, and no other fault on the same input."""

import math
from dataclasses import replace
from itertools import count

import pytest
import torch

import checksame
from checksame.checks import Finding
from checksame.problem import Case, Request, Rope
from checksame.reference import expected
from checksame.running.known import load_faults
from checksame.running.runner import Runner

FA3, FA2 = ("flash-attn", "vllm 0.26.0, FA3"), ("flashinfer-fa2", "0.7.8")
BASE = Case((Request(1, 9), Request(20, 60)), q_heads=2, kv_heads=1, head_dim=64)
WINDOW = replace(BASE, window_left=30)
SURPLUS = replace(BASE, requests=(Request(20, 12),))
SINKS = replace(BASE, sinks=True, values="level")
DECLARED = (
    "no_keys",
    "window",
    "window_right",
    "alibi",
    "sinks",
    "rope",
    "fp8_cache",
    "more_queries_than_keys",
)
DECLARED += ("freed_pages", "fp8_per_token_head")


def outcome(peer, case, fault):
    """`fault(batch, out, lse)` gives what a kernel returns in place of the right result."""

    @checksame.backend(**dict.fromkeys(DECLARED, True))
    def kernel(batch):
        truth = expected(batch.case, batch._tokens)
        out, lse = fault(batch, truth.out, truth.lse)
        return out.to(batch.dtype), lse.float()

    kernel.__name__, kernel.version = peer
    (result,) = Runner([kernel], "cpu").run(case, explain=False).results.values()
    return result.outcome


def masked(visible, trigger=lambda batch: batch.window_left >= 0):
    """A kernel that, on its trigger, sees the keys for which `visible(position, key)` holds."""

    def fault(batch, out, lse):
        if not trigger(batch):
            return out, lse
        k, v = (x[:, 0].double().split(batch.case.kv_lens) for x in batch.unpaged())
        parts = []
        for q, keys, values in zip(batch.q.double().split(batch.case.qo_lens), k, v, strict=True):
            key = torch.arange(len(keys))
            position = torch.arange(len(keys) - len(q), len(keys))[:, None, None]
            scores = q @ keys.T * batch.sm_scale
            if batch.alibi_slopes is not None:  # by the signed distance, as flashinfer has it
                scores += batch.alibi_slopes[:, None] * (key - position)
            scores = scores.masked_fill(~visible(position, key), -math.inf)
            parts.append((scores.softmax(-1).nan_to_num() @ values, scores.logsumexp(-1)))
        return map(torch.cat, zip(*parts, strict=True))

    return fault


def scaled(factor, trigger):
    return lambda batch, out, lse: (out * factor if trigger(batch) else out, lse)


def windowed(batch):
    return batch.window_left >= 0


def causal(batch):
    return batch.causal


def rotated_rows(rows):
    def fault(batch, out, lse):
        out[rows] += 0.1 * (batch.rope is not None)
        return out, lse

    return fault


def lse_becomes(value, where):
    return lambda batch, out, lse: (
        out,
        lse.masked_fill(where(batch, lse), value) if batch.case.sinks else lse,
    )


LATER = masked(lambda p, key: (key >= p - 30) & (key <= p.clamp(min=47)))
OVERFLOW = lse_becomes(math.inf, lambda batch, lse: lse == batch.sinks)
FAULTS = {
    "later keys": (FA3, WINDOW, LATER, "known"),
    "later keys, sharp": (FA3, replace(WINDOW, values="sharp", dtype="bf16"), LATER, "known"),
    "later keys, census": (FA3, replace(WINDOW, values="census"), LATER, "known"),
    "later keys in a newer vllm": (("flash-attn", "vllm 0.99.0, FA3"), WINDOW, LATER, "fail"),
    "later keys in FA2": (("flash-attn", "vllm 0.26.0, FA2"), WINDOW, LATER, "fail"),
    "zeros": (FA3, WINDOW, scaled(0, windowed), "fail"),
    "a factor": (FA3, WINDOW, scaled(1.02, windowed), "fail"),
    "too wide": (FA3, WINDOW, masked(lambda p, key: (key >= p - 31) & (key <= p)), "fail"),
    "too short": (FA3, WINDOW, masked(lambda p, key: (key >= p - 30) & (key < p)), "fail"),
    "last keys": (
        FA2,
        replace(WINDOW, causal=False),
        masked(lambda p, k: (k >= p - 30) & (k <= p + 4)),
        "known",
    ),
    "first keys": (FA2, replace(WINDOW, causal=False), masked(lambda p, k: k >= p - 20), "fail"),
    "surplus rows": (FA2, SURPLUS, masked(lambda p, key: key <= p.clamp(min=5), causal), "known"),
    "surplus rows, ALiBi": (
        FA2,
        replace(SURPLUS, alibi=True),
        masked(lambda p, key: key <= p.clamp(min=5), causal),
        "known",
    ),
    "surplus zeros": (FA2, SURPLUS, scaled(0, causal), "fail"),
    "negative positions": (FA2, replace(SURPLUS, rope=Rope(), causal=False), rotated_rows(slice(8)), "known"),
    "all positions": (FA2, replace(SURPLUS, rope=Rope(), causal=False), rotated_rows(slice(9)), "fail"),
    "far sink": (FA3, SINKS, OVERFLOW, "known"),
    "far sink, finite": (FA3, SINKS, lse_becomes(0, lambda batch, lse: lse == batch.sinks), "fail"),
    "any sink": (
        FA3,
        replace(SINKS, values="normal"),
        lse_becomes(math.inf, lambda _, lse: lse == lse),
        "fail",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_listed_fault_is_told_from_others(name):
    peer, case, fault, want = FAULTS[name]
    assert outcome(peer, case, fault) == want


@pytest.mark.parametrize(
    ("version", "below", "want"),
    [("0.6.10", -4e3, "known"), ("0.7.0", -4e3, "fail"), ("0.6.10", -100, "fail")],
)
def test_a_finite_mask_is_known_only_where_it_was_used(version, below, want):
    case = replace(BASE, values="level", dtype="bf16", head_dim=128)
    assert (
        outcome(
            ("flashinfer-decode", version), case, lambda _, out, lse: (out * (lse > below)[..., None], lse)
        )
        == want
    )


XQA, FLASHMLA = ("flashinfer-xqa", "0.7.8"), ("flashmla-fp8", "vllm 0.35.0")
LONG = replace(BASE, requests=(Request(1, 2048),), fp8_cache=True, values="offset")
MANY = replace(BASE, requests=(Request(100, 129),))
EMPTY = replace(BASE, requests=(Request(1, 17), Request(1, 0)))


def overwritten(*where):
    def fault(batch, out, lse):
        out[where] = 448
        return out, lse

    return fault


@pytest.mark.parametrize(
    ("peer", "case", "fault", "want"),
    [
        (XQA, LONG, scaled(0.8, causal), "known"),
        (XQA, LONG, scaled(1.2, causal), "fail"),
        (XQA, LONG, scaled(0, causal), "fail"),
        (XQA, replace(LONG, requests=(Request(1, 300),)), scaled(0.8, causal), "fail"),
        (FLASHMLA, MANY, masked(lambda p, key: key <= p.clamp(min=63), causal), "known"),
        (FLASHMLA, MANY, masked(lambda p, key: key <= p + 1, causal), "fail"),
        (FLASHMLA, MANY, masked(lambda p, key: key <= p - (p < 60).long(), causal), "fail"),
        (FLASHMLA, EMPTY, overwritten(1, 0, slice(32, 64)), "known"),
        (FLASHMLA, EMPTY, overwritten(1), "fail"),
        (FLASHMLA, EMPTY, overwritten(slice(2), 0, slice(32, 64)), "fail"),
    ],
)
def test_the_faults_of_fp8_kernels_are_told_from_others(peer, case, fault, want):
    assert outcome(peer, case, fault) == want


UNIFIED, DECODE, CHUNKED = ((f"vllm-{name}", "vllm 0.35.0") for name in ("unified", "decode", "chunked"))
TWO_SIDED = replace(BASE, causal=False, window_left=3, window_right=3)
GROUP_17 = replace(BASE, requests=(Request(1, 9),), q_heads=34, kv_heads=2)
BIASED = replace(WINDOW, alibi=True)
LOW = replace(BASE, requests=(Request(1, 9),), q_heads=8, window_left=3, values="level", dtype="bf16")
LOWEST = replace(LOW, q_heads=64, window_left=-1, sm_scale=0.25)
DRAFTS = replace(BASE, requests=(Request(8, 16),), q_heads=5, sinks=True)
FREED = replace(BASE, window_left=3, freed_pages=True, unused="nan", cache_format="fp8_per_token_head")


def loses_values(block_rows):
    """Zeroes V outside the two-sided window of each block's first row. Only the last request has blocks."""

    def fault(batch, out, lse):
        if windowed(batch):
            k, v = (x[-60:, 0].double() for x in batch.unpaged())
            mask, row = batch.mask(1), torch.arange(20)
            scores = (batch.q[1:].double() @ k.T * batch.sm_scale).masked_fill(~mask[:, None], -math.inf)
            out[1:] = scores.softmax(-1) * mask[row - row % block_rows, None] @ v
        return out, lse

    return fault


def kv_head_by(divisor):
    def fault(batch, out, lse):
        k, v = (x.double()[:, torch.arange(34) // divisor] for x in batch.unpaged())
        scores = torch.einsum("mhd,nhd->mhn", batch.q.double(), k) * batch.sm_scale
        return torch.einsum("mhn,nhd->mhd", scores.softmax(-1), v), scores.logsumexp(-1)

    return fault


def biased_with_window(width):
    def fault(batch, out, lse):
        other = expected(replace(batch.case, window_left=width), batch._tokens)
        return (other.out, other.lse) if batch.case.alibi else (out, lse)

    return fault


def sinks_in_tiles_of(rows):
    def fault(batch, out, lse):
        if batch.sinks is not None:
            used = batch.sinks[torch.arange(lse.numel()).view_as(lse) % rows % batch.q_heads]
            out = out / (1 + (used.exp() - batch.sinks.exp()) / lse.exp())[..., None]
        return out, lse

    return fault


def nan_in(rows):
    def fault(batch, out, lse):
        out[rows] += math.nan if batch.case.freed_pages else 0
        return out, lse

    return fault


def nan_below(score):
    return lambda batch, out, lse: (out.masked_fill((lse < score)[..., None], math.nan), lse)


def masks_with(score):
    def fault(batch, out, lse):
        k, v = (x[:, 0].double() for x in batch.unpaged())
        scores = (batch.q.double() @ k.T * batch.sm_scale).masked_fill(~batch.mask(0)[:, None], score)
        return scores.softmax(-1) @ v, scores.logsumexp(-1)

    return fault


@pytest.mark.parametrize(
    ("peer", "case", "fault", "want"),
    [
        (UNIFIED, TWO_SIDED, loses_values(8), "known"),
        (UNIFIED, TWO_SIDED, loses_values(5), "fail"),
        (UNIFIED, TWO_SIDED, scaled(0, windowed), "fail"),
        (("vllm-unified", "vllm 0.36.0"), TWO_SIDED, loses_values(8), "fail"),
        (UNIFIED, FREED, nan_in(slice(1, None)), "known"),
        (UNIFIED, FREED, nan_in(slice(None)), "fail"),
        (UNIFIED, replace(FREED, unused="noise"), nan_in(slice(1, None)), "fail"),
        (DECODE, GROUP_17, kv_head_by(32), "known"),
        (DECODE, GROUP_17, kv_head_by(64), "fail"),
        (CHUNKED, BIASED, biased_with_window(-1), "known"),
        (CHUNKED, BIASED, biased_with_window(31), "fail"),
        (CHUNKED, LOW, masks_with(-1e4), "known"),
        (CHUNKED, LOW, lambda _, out, lse: (out * (lse > -1e4)[..., None], lse), "fail"),
        (XQA, DRAFTS, sinks_in_tiles_of(32), "known"),
        (XQA, DRAFTS, sinks_in_tiles_of(16), "fail"),
        (XQA, LOWEST, nan_below(-1e5), "known"),
        (XQA, LOWEST, lambda _, out, lse: (out * (lse > -1e5)[..., None], lse), "fail"),
        (XQA, LOWEST, nan_below(-1e3), "fail"),
        (("sglang-extend", "sglang 1.0.1"), SINKS, OVERFLOW, "known"),
    ],
)
def test_the_faults_of_the_engines_kernels_are_told_from_others(peer, case, fault, want):
    assert outcome(peer, case, fault) == want


@pytest.mark.parametrize(
    ("group", "loses", "want"), [(3, True, "known"), (2, True, "fail"), (3, False, "fail")]
)
def test_a_change_of_bits_is_known_only_where_blocks_share_a_row_and_lose_values(group, loses, want):
    runs = count()

    @checksame.backend(window=True, window_right=True, same_bits="rerun")
    def kernel(batch):
        truth = expected(batch.case, batch._tokens)
        out = truth.out.clone()
        if loses and batch.case.values == "normal":
            out = loses_values(16 // group)(batch, out, None)[0]
        out = out.to(batch.dtype)
        if windowed(batch):
            out.view(torch.int16)[0, 0, 0] ^= next(runs) % 2
        return out

    kernel.__name__, kernel.version = UNIFIED
    case = replace(TWO_SIDED, q_heads=group, values="offset", checks=("rerun",))
    (result,) = Runner([kernel], "cpu").run(case, explain=False).results.values()
    assert (result.outcome, result.finding.check) == (want, "rerun")


def test_errors_are_known_by_their_text():
    def known(backend, version, check, message):
        return any(fault.matches(Finding(backend, check, message, BASE), version) for fault in load_faults())

    wide = "Invalid configuration : NUM_MMA_Q=2 NUM_MMA_D_QK=12 NUM_MMA_D_VO=12 NUM_MMA_KV=4"
    launch = "merge_parts raised RuntimeError: MergeStates kernel launch failed: invalid argument"
    assert known("flashinfer-fa2", "0.6.11.post3", "run", wide)
    assert known("flashinfer-fa3", "0.7.8+cu130", "merge", launch)
    assert not known("flashinfer-fa2", "0.8.0", "run", wide)
    assert not known("flashinfer-fa2", "0.7.8", "run", "run raised an illegal memory access")


@pytest.mark.parametrize(
    ("line", "message"),
    [('releases = "0.5 to 0.7"', "must be a range"), ('signature = "later-keys"', "'sees-later-keys'")],
)
def test_a_bad_range_or_signature_is_named(tmp_path, line, message):
    (tmp_path / "known.toml").write_text(f'[[fault]]\ntitle = "t"\nbackends = "b"\n{line}')
    with pytest.raises(checksame.ChecksameError, match=message):
        load_faults([tmp_path / "known.toml"])
