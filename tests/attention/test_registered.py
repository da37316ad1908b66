"""What every registered feature must do. A new feature is tested here without a line of its own."""

import pickle
import random
import tomllib
from dataclasses import replace

import pytest
import torch

from checksame.attention import OPTIONAL, REGISTERED, Rows
from checksame.attention.building import from_arguments
from checksame.attention.description import UNUSED_ARGUMENTS
from checksame.backends import Contract
from checksame.fuzz.cases import Space, draw_case
from checksame.fuzz.findings.shrinking import Shrinker
from checksame.fuzz.limits import Limits
from checksame.goldens.inputs import input_digest
from checksame.judge.explain import Evidence, explain_tensors
from checksame.mutants.catalogue import mutants
from checksame.mutants.faults.features import right_kernel_for
from checksame.mutants.model import Model
from checksame.problem import Batch, Request, Tokens
from checksame.problem.case_file import from_table, to_toml
from checksame.problem.examples import example_case
from checksame.problem.named import named_cases
from checksame.reference import Call, truth_of
from checksame.running.runner import Runner

CPU = torch.device("cpu")
SMALL = Limits(keys=150, queries=40, requests=6, elements=2**16)

pytestmark = pytest.mark.parametrize("kind", REGISTERED, ids=lambda kind: kind.name)


def feature_of(kind, case):
    return next(feature for feature in case.attention.features if isinstance(feature, kind))


def cases_with(kind, count=12):
    """The example, and cases as the fuzzer draws them."""
    mla = "paged" not in kind.kinds
    contract = replace(right_kernel_for(kind).contract, head_dims=(16,), mla=mla, paged=not mla)
    dice, space = random.Random(0), Space(contract, SMALL, checks=())
    drawn = (draw_case(dice.randint, space, [kind.name] if kind in OPTIONAL else ()) for _ in range(count))
    drawn = [replace(case, **kind.example) if kind.from_backend else case for case in drawn]
    assert sum(kind.name in case.features for case in drawn) >= count // 3
    return [example_case(kind), *drawn]


def test_it_survives_a_file_and_a_pipe(kind):
    for case in cases_with(kind):
        table = tomllib.loads(to_toml(case))
        del table["format"]
        assert from_table(table) == case == pickle.loads(pickle.dumps(case))


def test_an_undecorated_backend_gets_it_only_if_it_is_the_causal_mask(kind):
    assert (Contract().refusal(example_case(kind)) is None) == (kind.name == "causal")


def test_it_changes_the_digest(kind):
    case = example_case(kind)
    plain = case.without(feature_of(kind, case))
    assert input_digest(case, Tokens.generate(case)) != input_digest(plain, Tokens.generate(plain))


def test_key_ranges_enclose_what_is_visible(kind):
    for case in cases_with(kind):
        attention, rows = case.attention, Rows.of(case.qo_lens, case.kv_lens)
        ranges = (torch.from_numpy(x)[:, None].split(case.qo_lens) for x in attention.key_range(rows))
        masks = [attention.request_mask(case.shape, i, CPU) for i in range(len(case.requests))]
        for visible, first, end in zip(masks, *ranges, strict=True):
            key = torch.arange(visible.shape[1])
            in_range = (first <= key) & (key < end)
            assert torch.equal(visible, in_range if attention.sees_whole_ranges else visible & in_range)
        assert torch.equal(attention.flat_mask(case.shape, CPU), torch.cat([m.flatten() for m in masks]))


def test_stored_values_are_stable(kind):
    cache = example_case(kind).attention.cache
    noise = torch.randn(400, 1, example_case(kind).qk_dim, generator=torch.Generator().manual_seed(0))
    stored = cache.encode(noise * torch.logspace(-8, 4, 400)[:, None, None], "v", torch.float16)
    if cache.scale_group(1):
        assert torch.equal(cache.repacked(stored), stored)
    else:
        again = cache.encode(cache.decode(stored, "v").float(), "v", torch.float16)
        assert torch.equal(cache.decode(again, "v"), cache.decode(stored, "v"))


def test_a_batchs_arguments_describe_the_same_call(kind):
    for case in cases_with(kind, 6):
        batch, call = Batch(case), Call.of(case)
        described = from_arguments(case.scale, {n: getattr(batch, n) for n in UNUSED_ARGUMENTS}, call.shape)
        assert torch.equal(truth_of(replace(call, attention=described)).out, truth_of(call).out)


def test_it_fits_other_requests_and_heads(kind):
    for case in cases_with(kind):
        listed = case.edit(**{k: v for f in case.attention.features for k, v in f.settings().items()})
        assert torch.equal(truth_of(Call.of(listed)).out, truth_of(Call.of(case)).out)
        for requests in ((Request(3, 5),), (*case.requests, Request(20, 300, 999))):
            other = listed.edit(requests=requests, q_heads=3, kv_heads=1)
            assert (kind.name in other.features) == (kind.name in case.features)
            assert truth_of(Call.of(other)).out.isfinite().all()


def test_it_shrinks_to_nothing_where_it_plays_no_part(kind):
    class Doubles(right_kernel_for(kind)):
        def v_scale(self, batch, work):
            return 2.0

    runner = Runner([Doubles], "cpu", known=[])
    (result,) = runner.run(example_case(kind), explain=False).results.values()
    shrunk = Shrinker(runner, result.finding, Doubles.contract, seconds=60).shrink().case
    assert shrunk.features - {"paged", "mla", "causal", "nhd"} == Doubles.contract.own_features.keys()
    assert (shrunk.qo_lens, shrunk.kv_lens) == ((1,), (1,))


def test_each_mistake_is_caught_and_named(kind):
    case = example_case(kind)
    call, feature = Call.of(case), feature_of(kind, case)
    mistakes = list(feature.mistakes(case.scale))
    assert len({mistake.name for mistake in mistakes}) == len(mistakes) > 0
    for mistake in mistakes:
        wrong = truth_of(replace(call, attention=call.attention.mistaken(feature, mistake))).out
        found = explain_tensors(Evidence(**vars(call), out=wrong, judge_empty_rows=True))
        assert found, mistake.name
        assert any(line.endswith(f"that {mistake.summary}") for line in found.lines), (mistake.name, found)


def test_it_has_a_named_case_and_mutants_that_fail(kind):
    assert kind.from_backend or any(kind.name in case.features for case in named_cases())
    if not getattr(Model.contract, kind.name):  # else its mutants are written by hand
        own = mutants([f"{kind.name.replace('_', '-')}-*"])
        ran = Runner([own[0].original, *(mutant.kernel for mutant in own)], "cpu", known=[])
        outcomes = [result.outcome for result in ran.run(example_case(kind), explain=False).results.values()]
        assert outcomes == ["pass"] + ["fail"] * len(own)
