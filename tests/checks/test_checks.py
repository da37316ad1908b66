from dataclasses import replace
from pathlib import Path

import pytest
import torch

import checksame
from checksame.backends.loading import load_target
from checksame.checks.table import OPTIONAL
from checksame.mutants.faults.numbers import AccumulatorIn16Bits
from checksame.mutants.faults.state import SplitsFollowBatchSize
from checksame.problem import Case, Request, Step
from checksame.problem.case_file import read_cases, to_toml
from checksame.problem.server import serve
from checksame.problem.size import memory_free, memory_needed
from checksame.reference import expected
from checksame.running.known import KnownFault
from checksame.running.runner import Runner

HERE = Path(__file__).parent
CASE = Case((Request(3, 32), Request(2, 20)), q_heads=4, kv_heads=2, head_dim=64)
SERVER = replace(
    CASE,
    steps=(
        Step((Request(20, 40, 0),), graph=True),
        Step((Request(1, 41, 0), Request(3, 39, 1, prefix=36, prefix_id=0)), graph=True),
        Step((Request(1, 40, 1, prefix=36, prefix_id=0), Request(5, 5, 2)), free=(0,)),
    ),
)


def faulty(name):
    return load_target(f"{HERE}/faulty_kernels.py:{name}")


def right(name):
    return load_target(f"{HERE}/cpu_kernels.py:{name}")


def result_of(backend, case=CASE, **options):
    (result,) = Runner([backend], "cpu", **options).run(case).results.values()
    return result


@pytest.mark.parametrize(
    ("name", "check", "message"),
    [
        ("multiplies_the_tail_by_0", "poison", "with NaN in the unused slots, the output is wrong"),
        ("assumes_consecutive_pages", "relocate", "on other pages, the output is wrong"),
        ("needs_zeros", "workspace", "with a dirty workspace"),
        ("OtherBitsEachRun", "rerun", "promises the same bits\n1 element"),
        ("other_bits_by_place", "twins", "from the first twin to twin 1"),
        ("wrong_in_decode", "chunks", "as a decode step"),
        ("wrong_lse_without_a_mask", "merge", "the merge of keys 0..2 with the rest is wrong"),
    ],
)
def test_a_fault_that_one_call_hides_is_found_by_its_check(name, check, message):
    assert result_of(faulty(name)).outcome == "pass"
    finding = result_of(faulty(name), replace(CASE, checks=(check,))).finding
    assert finding.check == check
    assert message in finding.message


def test_pages_left_of_the_window_are_poisoned_only_where_that_is_declared():
    case, kernel = replace(CASE, window_left=4, checks=("poison",)), right("Flash")()
    assert result_of(kernel, case).outcome == "pass"
    kernel.contract = replace(kernel.contract, freed_pages=True)
    assert (
        "pages left of the window, the output is wrong in rows 0-2 of request 0:"
        in result_of(kernel, case).finding.message
    )


def test_other_bits_fail_only_where_the_same_are_promised():
    case = replace(CASE, checks=("alone",), seed=1)
    assert "with request 1 alone" in result_of(faulty("other_bits_by_place"), case).finding.message
    assert result_of(lambda batch: faulty("other_bits_by_place")(batch), case).outcome == "pass"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("writes_past_out", "wrote 3 elements after its output buffer"),
        ("scales_q_in_place", "elements of q"),
        ("sorts_the_table", "elements of the page table"),
    ],
)
def test_a_stray_write_is_always_found(name, message):
    assert message in result_of(faulty(name)).finding.message


@pytest.mark.parametrize("changes", [{}, {"kind": "mla", "kv_heads": 1, "head_dim": 0}, {"fp8_cache": True}])
def test_a_right_kernel_passes_them_all(changes):
    result = result_of(right("Flash"), replace(CASE, checks=OPTIONAL, **changes))
    assert result.outcome == "pass"
    assert {"census", "poison", "relocate", "rerun", "twins", "alone", "chunks", "merge"} < set(
        result.measures
    )


def test_the_census_finds_one_key_of_4023_in_bf16():
    case = Case((Request(1, 4023),), q_heads=1, head_dim=64, dtype="bf16", values="offset")
    assert result_of(right("DropsKey100"), case).outcome == "pass"
    finding = result_of(right("DropsKey100"), replace(case, checks=("census",))).finding
    assert (finding.variant.values, finding.cause) == ("tally", "missing-keys")
    assert "key 100" in finding.message


def test_one_long_sum_shows_an_accumulator_in_16_bits():
    case = replace(CASE, requests=(Request(1, 3), Request(2, 2000)), q_heads=1, kv_heads=1)
    assert result_of(AccumulatorIn16Bits, case).outcome == "pass"
    finding = result_of(AccumulatorIn16Bits, replace(case, checks=("sums",))).finding
    assert finding.message.startswith("in one long sum over 2000 keys, the output is wrong")


def test_lower_precision_does_not_excuse_an_accumulator_in_16_bits():
    long = Case((Request(1, 1500),), q_heads=2, kv_heads=1, head_dim=64, values="offset", splits=1)
    finding = result_of(AccumulatorIn16Bits, replace(long, sm_scale=0.25)).finding
    assert (finding.check, finding.case.values) == ("output", "offset")
    assert finding.case.scale < 0.01


@pytest.mark.parametrize(("check", "lengths"), [("alone", (5, 130)), ("twins", (130,))])
def test_bits_that_follow_the_batch_size_are_found(check, lengths):
    case = replace(CASE, requests=tuple(Request(5, keys) for keys in lengths), checks=(check,))
    finding = result_of(SplitsFollowBatchSize, case).finding
    assert finding.check == check
    assert "promises the same bits" in finding.message


def test_lower_precision_does_not_excuse_a_finite_minus_infinity():
    case = replace(CASE, requests=(Request(20, 20),), dtype="bf16", values="shifted", sm_scale=0.25)
    assert result_of(faulty("FiniteMinusInfinity"), case).outcome == "fail"
    assert result_of(right("Eager"), case).outcome == "pass"


@pytest.mark.parametrize(("seeds", "outcome"), [((0,), "pass"), ((0, 3000), "fail")])
def test_a_small_excess_counts_only_if_fresh_values_show_one(seeds, outcome):
    @checksame.backend(precision="low")
    def mine(batch):
        truth = expected(batch.case, precision="low")
        return truth.out + truth.out_bound * 1.2 * (
            batch.case.seed in seeds and batch.case.values == "normal"
        )

    result = result_of(mine)
    assert (result.outcome, result.unconfirmed) == (outcome, outcome == "pass")


def test_a_known_fault_does_not_cover_one_that_its_cure_leaves():
    class TwoFaults(right("DropsLastKey")):
        def run(self, batch):
            return super().run(batch)[0] + faulty("multiplies_the_tail_by_0")(batch) * 0

    fault = KnownFault("leaks", ("*",), features=("nan_slots",), cured_by=(("unused", "noise"),))
    case = replace(CASE, unused="nan")
    assert result_of(faulty("multiplies_the_tail_by_0"), case, known=[fault]).outcome == "known"
    result = result_of(TwoFaults, case, known=[fault])
    assert (result.outcome, result.finding.case.unused) == ("fail", "noise")


@pytest.mark.parametrize(("cause", "outcome"), [("missing-keys", "known"), ("scale", "fail")])
def test_a_known_fault_may_name_its_cause(cause, outcome):
    assert (
        result_of(right("DropsLastKey"), known=[KnownFault("t", ("*",), causes=(cause,))]).outcome == outcome
    )


@pytest.mark.parametrize(
    ("kernel", "outcome"),
    [(right("plain"), "pass"), (faulty("wraps_offsets"), "fail"), (faulty("copies_the_pool"), "unsupported")],
)
def test_pages_past_2_to_the_31_elements(kernel, outcome):
    case = replace(CASE, pools=1, first_page=2**31 // (2 * 16 * 2 * 64))
    if memory_needed(case) > memory_free(Runner([kernel], "cpu").device):
        pytest.skip("needs 4 GiB of addresses")
    assert result_of(kernel, case).outcome == outcome


def test_a_server_shares_whole_pages_and_uses_freed_ones_again():
    tables = [call.host.kv_indices.tolist() for call in serve(SERVER)]
    assert tables == [[0, 1, 2], [0, 1, 2, 0, 1, 3], [0, 1, 3, 2]]


def test_steps_pass_with_a_graph_and_say_when_there_is_none():
    assert "graph" in result_of(faulty("Graphs"), SERVER).measures
    result = result_of(right("plain"), SERVER)
    assert (result.outcome, result.skipped["graph"]) == ("pass", "has no capture")


def test_a_stale_graph_is_found_and_its_steps_replay_from_a_file(tmp_path):
    finding = result_of(faulty("KeepsTheCapturedBatchSize"), SERVER).finding
    assert finding.message.startswith("in step 2, a replay, the output is wrong in rows 0-2 of request 1")
    (tmp_path / "steps.toml").write_text(to_toml(finding.case))
    (case,) = read_cases(tmp_path / "steps.toml")
    assert case == replace(SERVER, steps=SERVER.steps[:2], name="steps")


def test_an_append_is_held_to_the_model_of_the_cache():
    finding = result_of(right("AppendsToSlot0"), SERVER).finding
    assert (finding.check, len(finding.case.steps)) == ("append", 1)


@pytest.mark.gpu
def test_a_kernel_on_the_default_stream_is_found():
    right_one = Runner(["torch"], "cuda").backend("torch").kernel

    def on_the_default_stream(batch):
        with torch.cuda.stream(torch.cuda.default_stream()):
            batch.q, q = batch.q.clone(), batch.q
        try:
            torch.cuda.synchronize()
            return right_one.run(batch)
        finally:
            batch.q = q

    results = Runner(["torch", on_the_default_stream], "cuda").run(replace(CASE, checks=("stream",))).results
    assert [result.outcome for result in results.values()] == ["pass", "fail"]
