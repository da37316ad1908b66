import math
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import checksame
from checksame.backends.loading import load_target
from checksame.problem import Case, Request, Tokens
from checksame.running.known import KnownFault, load_faults
from checksame.running.runner import Runner

KERNELS = Path(__file__).with_name("cpu_kernels.py")
CASE = Case(
    (Request(3, 20), Request(2, 32)), q_heads=4, kv_heads=2, head_dim=64, checks=("append", "plan-reuse")
)
EMPTY = replace(CASE, requests=(Request(2, 0), Request(3, 2)))


def kernel(name):
    return load_target(f"{KERNELS}:{name}")


def result_of(backend, case=CASE, **options):
    (result,) = Runner([backend], "cpu", **options).run(case).results.values()
    return result


def edited(edit, **declared):
    """A right kernel whose (out, lse) goes through `edit`."""
    flash = kernel("Flash")()
    declare = checksame.backend(no_keys=True, more_queries_than_keys=True, **declared)
    return declare(lambda batch: edit(*flash.run(batch)))


def test_a_right_kernel_passes_every_check_and_results_can_cross_processes():
    ran = Runner([kernel("Flash"), kernel("plain")], "cpu").run(CASE, differences=True)
    assert list(ran.results["Flash"].measures) == ["output", "lse", "inputs", "plan-reuse", "append"]
    assert ran.results["plain"].skipped == {
        "lse": "returns no LSE",
        "guards": "takes no out=",
        "append": "has no append",
    }
    assert len(ran.with_outcome("pass")) == 2
    assert ran.differences == {("Flash", "plain"): 0}
    assert pickle.loads(pickle.dumps(ran)) == ran


@pytest.mark.parametrize(
    ("name", "check", "message"),
    [
        ("DropsLastKey", "output", "wrong in row 2 of request 0; row 1 of request 1"),
        ("DropsFullLastPage", "output", "wrong in rows 0-1 of request 1:"),
        ("RemembersQueries", "plan-reuse", "the output is wrong"),
        ("RemembersQueries", "plan-reuse", "it is right on a fresh plan"),
        ("AppendsToSlot0", "append", "K reads back wrong for 7 tokens: 16-19 of request 0"),
        ("AppendsToEveryLayer", "append", "outside its slots"),
        ("raises", "run", "run raised RuntimeError: no such"),
    ],
)
def test_a_fault_is_found_by_its_check(name, check, message):
    result = result_of(kernel(name), replace(CASE, layers=2))
    assert (result.outcome, result.finding.check) == ("fail", check)
    assert message in result.finding.message


def test_a_fault_that_only_other_queries_show_is_not_blamed_on_the_plan():
    first_queries = Tokens.generate(CASE, torch.device("cpu")).q

    def mine(batch):
        return kernel("plain")(batch) * (1 if torch.equal(batch.q, first_queries) else 2)

    finding = result_of(mine).finding
    assert finding.check == "plan-reuse"
    assert "reusing the plan is not the cause" in finding.message


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda out, lse: None, "the output is NoneType"),
        (
            lambda out, lse: out.flatten(1),
            "has shape [5, 256], expected [queries, q_heads, v_dim] = [5, 4, 64]",
        ),
        (lambda out, lse: (out, lse.T), "the LSE has shape [4, 5]"),
        (lambda out, lse: out.int(), "has dtype torch.int32"),
        (lambda out, lse: out * math.nan, "1280 of them NaN"),
        (lambda out, lse: out.index_fill(1, torch.tensor(2), math.inf), "(head 2 of 4)"),
        (lambda out, lse: (out, lse + 0.05), "the LSE is wrong"),
        (lambda out, lse: (out, lse / math.log(2)), "it is right in base 2"),
        (lambda out, lse: exit(0), "raised SystemExit"),
    ],
)
def test_a_bad_result_is_described(edit, message):
    assert message in result_of(edited(edit)).finding.message


@pytest.mark.parametrize(
    ("edit", "declared"),
    [
        (lambda out, lse: (out, lse / math.log(2)), {"lse_base": 2}),
        (lambda out, lse: (out, lse.nan_to_num(neginf=math.inf)), {"empty_lse": math.inf}),
        (lambda out, lse: (out, lse.nan_to_num(neginf=-5e4)), {"empty_lse": None}),
        (lambda out, lse: out.masked_fill(lse.isinf()[..., None], math.nan), {"empty_out": math.nan}),
        (lambda out, lse: out.masked_fill(lse.isinf()[..., None], 7), {"empty_out": None}),
    ],
)
def test_a_convention_passes_only_where_it_is_declared(edit, declared):
    assert result_of(edited(edit, **declared), EMPTY).outcome == "pass"
    assert result_of(edited(edit), EMPTY).outcome == "fail"


def test_out_and_workspace_are_given_and_unwritten_rows_show():
    def mine(batch, out, workspace):
        workspace[:8] = 1
        out[:-1] = kernel("plain")(batch)[:-1]

    assert (
        "wrong in row 1 of request 1: 256 of 1280 elements, 256 of them NaN"
        in result_of(mine).finding.message
    )


def test_a_kernel_that_ruins_its_inputs_harms_neither_the_truth_nor_the_next_backend():
    def vandal(batch):
        batch.q.zero_(), batch.v_cache.zero_(), batch.kv_indices.zero_()
        return torch.zeros(batch.out_shape)

    results = Runner([vandal, kernel("Flash")], "cpu").run(CASE).results
    assert [result.outcome for result in results.values()] == ["fail", "pass"]


def test_unsupported_by_declaration_or_by_raising():
    assert result_of(kernel("declines")).reason == "not today"
    result = result_of(kernel("raises"), replace(CASE, window_left=3))
    assert (result.outcome, result.reason) == ("unsupported", "does not declare window")


def test_a_listed_fault_is_known_only_where_every_condition_holds():
    fault = KnownFault("drops it", ("Drops*",), features=("causal",), checks=("output",), message="wrong")
    result = result_of(kernel("DropsLastKey"), known=[fault])
    assert (result.outcome, result.finding.known) == ("known", "drops it")
    others = {
        "backends": ("x",),
        "version": "2.*",
        "features": ("mla",),
        "checks": ("lse",),
        "message": "NaN",
    }
    for key, value in others.items():
        assert result_of(kernel("DropsLastKey"), known=[replace(fault, **{key: value})]).outcome == "fail"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[fault]]\ntitle = "t"\nbackend = "b"', "did you mean 'backends'"),
        ('[[fault]]\ntitle = "t"\nbackends = "b"\nfeatures = ["windows"]', "did you mean 'window'"),
        ('[[fault]]\ntitle = "t"', "fault 1: the table needs the key 'backends'"),
        ('title = "t"', "only .*fault.* tables"),
    ],
)
def test_a_mistake_in_a_list_of_faults_is_named(tmp_path, text, message):
    (tmp_path / "known.toml").write_text(text)
    with pytest.raises(checksame.ChecksameError, match=message):
        load_faults([tmp_path / "known.toml"])


def test_earlier_cases_run_first_and_are_not_judged():
    seen = []

    def wrong_on_three_keys(batch):
        seen.append(batch.case.kv_lens)
        return kernel("plain")(batch) + (batch.case.kv_lens == (3,))

    result = result_of(wrong_on_three_keys, Case((Request(1, 5),), after=(Case((Request(1, 3),)),)))
    assert (result.outcome, seen) == ("pass", [(3,), (5,)])
