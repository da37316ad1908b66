from dataclasses import replace

import pytest
import torch

from checksame.backends import Contract
from checksame.backends.kernel import Backend
from checksame.judge.explain import explain
from checksame.mutants.catalogue import mutants
from checksame.mutants.model import Model
from checksame.problem import Batch, Case, Request, Rope

CPU = torch.device("cpu")


def case(*requests, **fields):
    shape = {"q_heads": 2} if fields.get("kind") == "mla" else {"q_heads": 4, "kv_heads": 2, "head_dim": 128}
    return Case(tuple(Request(*request) for request in requests), **(shape | fields))


def explained(name, case, **options):
    return explain(case, Backend(name, mutants([name])[0].kernel(), CPU), **options)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_flashinfers_early_rows(dtype):
    found = explained("early-rows-see-first-tile", case((200, 70), dtype=dtype))
    assert found.cause == "extra-keys"
    assert found.lines[:3] == (
        "rows 0-159 of request 0 attend to the wrong keys",
        "row 0 saw keys 0..63, expected none; the first extra is key 0, at page 0, slot 0",
        "row 130 saw keys 0..63, expected 0..0; the first extra is key 1, at page 0, slot 1",
    )
    assert "those keys reproduce the wrong output" in found.lines[-1]
    seen = dict(found.seen.rows)
    assert (found.seen.source, seen[0], seen[199]) == ("census", ((0, 64, 1),), ((0, 70, 1),))


def test_flashinfers_non_causal_window():
    wide = case((300, 1024), causal=False, window_left=333, q_heads=1, kv_heads=1, page_order="reversed")
    found = explained("non-causal-window-ends-early", wide, seconds=60)
    assert found.cause == "missing-keys"
    assert found.lines[:2] == (
        "rows 0-127 of request 0 attend to the wrong keys",
        "row 0 saw keys 391..902, expected 391..1023; the first missing is key 903, at page 7, slot 7",
    )
    without_census = explained("non-causal-window-ends-early", wide, seconds=0)
    assert without_census.summary == "leaves out keys 903..1023 of 1024 (from page 7, slot 7)"
    assert without_census.seen.rows[0] == (0, ((391, 903, 1),))


@pytest.mark.parametrize(
    ("poisoned", "place"),
    [
        (case((40, 41), page_size=128, unused="nan"), "NaN in V at page 0, slot 41"),
        (case((1, 37), kind="mla", page_size=64, unused="nan"), "NaN in ckv at page 0, slot 37"),
    ],
)
def test_flash_attns_page_tail(poisoned, place):
    found = explained("page-tail-times-zero", poisoned)
    assert found.cause == "unused-slots"
    assert "right with zeros there, wrong with NaN" in found.lines[0]
    assert found.lines[1:] == (f"{place}, just past the last key, is enough",)


FAULTS = {
    "empty-request-unwritten": (
        case((1, 5), (2, 0)),
        "unwritten",
        "nothing is written to rows 0-1 of request 1",
    ),
    "empty-splits-merge-to-nan": (
        case((9, 5), splits=2),
        "empty-rows",
        "rows 0-3 of request 0 should see no",
    ),
    "idle-request-shifts-table": (case((0, 5), (2, 9)), "wrong-page", "reads page 0 in place of page 1"),
    "lone-key-on-last-page-lost": (case((1, 65), kind="mla"), "missing-keys", "leaves out the newest key"),
    "window-wide-at-page-edge": (
        case((1, 40), window_left=7, sinks=True),
        "extra-keys",
        "window_left 8, not 7",
    ),
    "long-chunk-aligned-top-left": (case((70, 100)), "missing-keys", "aligns the mask top-left"),
    "padding-lanes-in-sum": (case((2, 5), causal=False), "unused-slots", "counts 3 slots of zeros"),
    "page-id-in-16-bits": (
        case((2, 5), first_page=70000, page_size=1),
        "page-placement",
        "wrong on pages from 70000",
    ),
    "page-tail-in-row-peak": (
        case((1, 5), unused="large", q_heads=8),
        "unused-slots",
        "in K at page 0, slot 5",
    ),
    "page-padding-ignored": (case((1, 50), page_padding=16), "strides", "right in contiguous tensors"),
    "group-7-taken-as-8": (case((2, 20), q_heads=14), "head-mapping", "KV head h // 8, not h // 7"),
    "dim-72-cut-to-64": (case((2, 20), head_dim=72), "channels", "first 64 of 72"),
    "decode-ignores-value-scale": (case((1, 20), fp8_cache=True, v_scale=0.5), "dropped-option", "v_scale"),
    "rope-offset-ignored": (case((3, 20), rope=Rope()), "rope", "began at position 0"),
    "mla-default-scale": (case((2, 37), kind="mla"), "scale", "used scale 0.0417, not 0.0722"),
    "sink-missing-from-lse": (case((2, 40), sinks=True), "lse", "leaves the sinks out"),
    "split-edge-counted-twice": (case((1, 40), splits=3, fp8_out=True), "extra-keys", "(25 more than once)"),
    # No hypothesis describes these two, and none may be offered for them.
    "accumulator-in-16-bits": (case((1, 500), values="offset"), "unexplained", "no hypothesis reproduces"),
    "merge-in-base-2": (case((2, 40), splits=3), "unexplained", "every row saw the right keys"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_and_a_right_kernel_is_not_accused(name):
    failing, cause, said = FAULTS[name]
    found = explained(name, failing)
    assert (found.cause, said in "\n".join(found.lines)) == (cause, True), found
    assert explain(failing, Backend("right", Model(), CPU)) is None


def test_a_fault_that_does_not_come_back_is_not_laid_on_the_last_change():
    backend = Backend("right", Model(), CPU)
    once = case((1, 50), (1, 9), unused="nan", page_order="shuffled", page_padding=64)
    wrong = Backend("wrong", mutants(["page-padding-ignored"])[0].kernel(), CPU)
    wrong.plan(batch := Batch(once))
    assert explain(once, backend, wrong.run(batch)).cause == "nan"


def test_a_kernel_that_raises_in_experiments_keeps_its_hypothesis():
    class Fussy(mutants(["lone-key-on-last-page-lost"])[0].kernel):
        def queries(self, batch, work):
            assert batch.q.any()
            return super().queries(batch, work)

    assert explain(case((1, 17)), Backend("fussy", Fussy(), CPU)).summary == "leaves out the newest key"


def test_an_lse_in_another_base_than_declared():
    class BaseTwo(Model):
        contract = replace(Model.contract, lse_base="2")

    assert explain(case((2, 9)), Backend("two", BaseTwo(), CPU)).cause == "lse-base"


def test_a_fault_under_16_bit_scores():
    class Coarse(mutants(["dim-72-cut-to-64"])[0].kernel):
        def scores(self, batch, work, k):
            return super().scores(batch, work, k).to(batch.dtype).float()

    found = explain(case((20, 99), head_dim=72, values="sharp"), Backend("coarse", Coarse(), CPU))
    assert (found.cause, "16-bit scores" in found.lines[-1]) == ("channels", True)


def test_a_fault_of_extreme_scores_says_how_large_they_are():
    found = explained("peak-starts-at-zero", case((4, 9), values="shifted"))
    assert found.cause == "extreme-values"
    assert "right with normal values, wrong with shifted ones" in found.lines[0]
    assert "run from -" in found.lines[0]


def test_a_longer_request_tells_a_window_one_key_too_wide_from_an_ignored_one():
    class OneTooWide(Model):
        def span(self, batch, work):
            first, last = super().span(batch, work)
            return first - 1, last

    found = explain(case((1, 4), window_left=2), Backend("wide", OneTooWide(), CPU))
    assert found.summary == "used window_left 3, not 2"
    assert not any("cannot tell" in line for line in found.lines)


def test_a_wrong_head_in_v_alone():
    class FirstV(Model):
        def weigh(self, batch, weights, v):
            return super().weigh(batch, weights, v[:1].expand_as(v))

    found = explain(case((1, 9)), Backend("first", FirstV(), CPU))
    assert (found.cause, "the V head" in found.summary) == ("head-mapping", True)


def test_a_request_without_keys_has_no_scores_to_blame():
    class NanWithoutKeys(Model):
        def store(self, batch, work, out, result):
            super().store(batch, work, out, result if work.keys else result * torch.nan)

    found = explain(case((1, 0), values="sharp"), Backend("empty", NanWithoutKeys(), CPU))
    assert found.cause == "empty-rows"


def test_a_mask_that_fits_by_chance_is_not_named_against_the_census():
    class FirstHeadsMask:
        contract = Contract(mask_mod=lambda b, h, q, k: (q - k + h) % 3 != 1)

        def run(self, batch):
            k, v = (x.float().repeat_interleave(2, 1) for x in batch.unpaged())
            scores = torch.einsum("mhd,nhd->hmn", batch.q.float(), k) * batch.sm_scale
            weights = scores.masked_fill(~batch.mask(0, head=0), -torch.inf).softmax(-1)
            return torch.einsum("hmn,nhd->mhd", weights, v).to(batch.dtype)

    # At this scale one key holds nearly all the weight, so ignoring the mask gives the same output.
    sharp = FirstHeadsMask.contract.applied_to(case((1, 20), sm_scale=1.0, values="offset", seed=66))
    said = "\n".join(explain(sharp, Backend("mine", FirstHeadsMask(), CPU)).lines)
    assert ("h = 0 for every head" in said, "ignores its mask_mod" in said) == (True, False)
