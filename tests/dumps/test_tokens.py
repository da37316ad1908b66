from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import checksame


@pytest.fixture(scope="module")
def run(dump, randn):
    """Each step is a list of (request, position)."""
    table = randn(4, 16, 2, 8)

    def write(steps, wrong=None, batched=False):
        files = {}
        for step, tokens in enumerate(steps):
            hidden = torch.stack([-table[token] if token == wrong else table[token] for token in tokens])
            files[f"step{step}.pt"] = {
                "positions": torch.tensor([position for _, position in tokens]),
                "layer_0_hidden": hidden[None] if batched else hidden,
                "logits": table[tokens[-1]].flatten(),
            }
        return dump(files)

    return write


def cut(length, cuts):
    bounds = sorted({0, length, *cuts})
    return [[(0, position) for position in range(*span)] for span in pairwise(bounds)]


CUTS = st.sets(st.integers(1, 11), max_size=4)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(CUTS, CUTS, st.integers(0, 11), st.booleans())
def test_any_two_cuts_of_a_prompt_align(run, cuts_a, cuts_b, wrong, batched):
    steps = cut(12, cuts_a)
    checksame.assert_same(run(steps), run(cut(12, cuts_b), batched=batched), exact=True)
    first = checksame.diff(run(steps), run(cut(12, cuts_b), (0, wrong), batched)).first_divergence
    assert steps[first.step][first.comparison.details.row[0]] == (0, wrong)


def test_requests_keep_apart_when_prefill_and_decode_mix(run):
    first, second = [(0, 0), (0, 1)], [(1, position) for position in range(4)]
    whole = [first + second, [(0, 2), (1, 4)], [(0, 3), (1, 5)], [(0, 4), (1, 6)]]
    mixed = [first, [(0, 2), *second], [(1, 4)], [(0, 3), (1, 5)], [(0, 4), (1, 6)]]
    checksame.assert_same(run(whole), run(mixed), exact=True)


def test_tokens_on_one_side_only_fail(run):
    for a, b in [(cut(12, {4}), cut(11, {6})), (cut(11, {6}), cut(12, {4}))]:
        report = checksame.diff(run(a), run(b))
        assert (report.verdict, report.first_divergence) == ("fail", None)


def test_warm_up_is_pointed_out(run):
    a, b = run(cut(12, {11})), run([[(3, 0), (3, 1)], *cut(12, {11})])
    report = checksame.diff(a, b)
    assert (report.verdict, report.first_divergence) == ("fail", None)
    assert "--step-offset 1" in str(report)
    assert checksame.diff(a, b, step_offset=1).ok


def test_wrong_positions_are_a_finding(run):
    report = checksame.diff(run([[(0, 0), (0, 1)]]), run([[(0, 1), (0, 2)]]))
    assert report.first_divergence.name == "positions"
