from pathlib import Path

import pytest

from checksame import ChecksameError
from checksame.backends import Contract
from checksame.backends.loading import load_target
from checksame.checks import CaseResult
from checksame.fuzz import Budget, Campaign, Limits, Scope
from checksame.fuzz.declines import Declines
from checksame.fuzz.draw.space import Space
from checksame.fuzz.drawers import Drawers
from checksame.fuzz.pacing import Pace, Visited
from checksame.fuzz.stream import Source
from checksame.fuzz.supply import CaseSupply
from checksame.problem import Case, Request
from checksame.running.known import KnownFault
from checksame.running.runner import Runner

KERNELS = Path(__file__).parents[1] / "checks" / "cpu_kernels.py"
SMALL = Limits(keys=300, queries=20, requests=6, page_size=32, elements=2**18, skipped_elements=2**18)
PLAIN = Scope(options=[], without=["mla"])


def kernel(name):
    return load_target(f"{KERNELS}:{name}")


def fuzz(kernels, examples, seed=0, scope=PLAIN, **options):
    return Campaign(Runner(kernels, "cpu", **options), Budget(examples), seed, scope, SMALL).run()


def test_failures_are_shrunk_and_the_other_backends_go_on():
    summary = fuzz([kernel(name) for name in ("DropsKey100", "Flash", "raises")], examples=25)
    found = {finding.backend: finding.case for finding in summary.findings}
    assert set(found) == {"DropsKey100", "raises"}
    for name, keys in (("DropsKey100", 101), ("raises", 1)):
        case = found[name]
        assert (case.qo_lens, case.kv_lens, case.q_heads, case.page_order) == (
            (1,),
            (keys,),
            1,
            "consecutive",
        )
    assert summary.tallies["Flash"].outcomes == {"pass": 25}
    assert [group.witnesses for group in summary.groups if group.finding.backend == "DropsKey100"] == [
        ["Flash"]
    ]
    assert [group.count for group in summary.groups if group.finding.backend == "raises"] == [
        summary.tallies["raises"].outcomes["fail"]
    ]


def test_one_fault_does_not_hide_the_next():
    class TwoFaults(kernel("DropsLastKey")):
        def scores(self, batch, q, k):
            return super().scores(batch, q, k) * (1.5 if batch.case.group == 3 else 1)

        def hidden(self, batch, rows, keys):
            right = kernel("Flash").hidden(self, batch, rows, keys)
            return super().hidden(batch, rows, keys) if batch.page_size == 1 else right

    summary = fuzz([TwoFaults], examples=100)
    assert sorted(finding.cause for finding in summary.findings) == ["missing-keys", "scale"]


def test_a_stale_graph_shrinks_to_two_steps():
    runner = Runner(
        [load_target(f"{KERNELS.with_name('faulty_kernels.py')}:KeepsTheCapturedBatchSize")], "cpu"
    )
    (finding,) = Campaign(runner, Budget(200, findings=1), 0, PLAIN, SMALL).run().findings
    assert [(len(step.requests), step.graph) for step in finding.case.steps] == [(1, True), (2, True)]


def test_right_kernels_that_round_differently_are_not_accused():
    names = ("sdpa", "all_in_16_bits", "rounded_weights", "weights_from_the_lse", "online_in_base_2")
    summary = fuzz([load_target(f"{KERNELS.with_name('rounding_kernels.py')}:{name}") for name in names], 40)
    assert [tally.outcomes for tally in summary.tallies.values()] == [{"pass": 40}] * len(names)


def test_a_seed_repeats_a_campaign_and_a_scope_narrows_it():
    def drawn(seed):
        seen = []

        class Recording(kernel("Flash")):
            def plan(self, batch):
                seen.append(batch.case)

        fuzz(
            [Recording],
            12,
            seed,
            Scope(dtypes=["bf16"], head_dims=[(128, 128)], page_sizes=[5], without=["mla"]),
        )
        return list(dict.fromkeys(seen))  # on a busy machine, a slow case runs twice

    first = drawn(1)
    assert first == drawn(1) != drawn(2)
    assert len(set(first)) >= 12
    assert {(case.dtype, case.head_dim, case.page_size) for case in first} == {("bf16", 128, 5)}


def test_a_known_fault_does_not_end_a_backends_campaign():
    summary = fuzz([kernel("raises")], 5, known=[KnownFault("it raises", ("raises",))])
    assert (summary.findings, summary.tallies["raises"].outcomes) == ([], {"known": 5})


def test_a_failure_that_does_not_come_again_is_kept():
    calls = []

    def flaky(batch):
        calls.append(batch.case)
        return kernel("plain")(batch) + (len(calls) == 3)

    summary = Campaign(Runner([flaky], "cpu"), Budget(10, shrink_seconds=0.5), 0, PLAIN, SMALL).run()
    (finding,) = summary.findings
    assert finding.subject.edit(after=()) == calls[2]
    assert "it failed in 1 of 7 runs" in finding.message


def test_an_interrupt_keeps_the_finding():
    calls = []

    def impatient(batch):
        calls.append(batch.case)
        raise KeyboardInterrupt if len(calls) > 1 else ValueError

    def once_only(batch):
        return impatient(batch) if batch.case.total_keys > 9 or calls else kernel("plain")(batch)

    summary = fuzz([once_only], 50)
    assert ([found.subject for found in summary.findings], summary.cut_short) == (calls[:1], "interrupted")


def test_only_what_a_backend_declines_in_many_shapes_is_avoided():
    declines = Declines()
    declines.note(Case((Request(1, 1),), head_dim=64), declined=False)
    for keys in range(1, 20):
        declines.note(Case((Request(1, keys),), head_dim=64, dtype="bf16", sinks=True), declined=True)
    assert not declines.avoided()
    for size in range(1, 7):
        declines.note(Case((Request(1, 1),), head_dim=64, page_size=size, sinks=True), declined=True)
    assert declines.avoided() == ["sinks"]


def test_one_large_case_does_not_hide_later_compiling():
    pace, case = Pace(), Case((Request(1, 1),))

    def run_on_a_new_specialisation(cold, warm):
        pace.note(CaseResult(case, {}, {}, seconds=cold, call_seconds=cold), Visited(None, None))
        if pace.to_run_again:
            pace.note_second_run(CaseResult(case, {}, {}, seconds=warm, call_seconds=warm))

    for cold, warm in [(3.0, 0.0), (0.9, 0.9), (1.0, 0.0), (1.0, 0.0)]:
        run_on_a_new_specialisation(cold, warm)
    assert pace.compile_seconds == 5.0
    assert not pace.affords_another()


@pytest.mark.parametrize("build", [1.1, 6.0, 20.0])
def test_compiling_takes_less_than_half_of_the_time_however_fast_the_examples_are(build):
    pace, case = Pace(), Case((Request(1, 1),))
    warm, specialisations = CaseResult(case, {}, {}, seconds=0.01, call_seconds=0.001), 0
    while pace.compile_seconds + pace.other_seconds < 180:
        if pace.affords_another():
            specialisations += 1
            pace.note(CaseResult(case, {}, {}, seconds=build, call_seconds=build), Visited(None, None))
            pace.note_second_run(warm)
        pace.note(warm, None)
    assert 0.3 * 180 < specialisations * build < 0.5 * 180


def test_a_giant_case_buys_no_compiles_and_slow_specialisations_get_no_more_time():
    pace, case = Pace(), Case((Request(1, 1),))
    quick, slow = Visited(None, None, drawn=40), Visited(None, None, drawn=32)
    pace.note(CaseResult(case, {}, {}, seconds=3.0, call_seconds=3.0), quick)
    pace.note_second_run(CaseResult(case, {}, {}, seconds=0.01))
    for seconds, visited in [(0.01, quick)] * 5 + [(60.0, slow)]:
        pace.note(CaseResult(case, {}, {}, seconds=seconds), visited)
    assert not pace.affords_another()
    assert Visited(None, None, drawn=31, seconds=9.0).turn < quick.turn < slow.turn


def test_helper_processes_draw_the_same_cases_as_the_campaign_itself(monkeypatch):
    def drawn(helpers):
        sources = {"any": Source(Space(Contract(), SMALL), stateful=False, graphs=False)}
        supply = CaseSupply(sources, 3, [], lambda: True, avoid_declined=True)
        with supply.drawing_in(helpers):
            return [supply.take(None) for _ in range(12)]

    collected, collect = [], Drawers.collect
    monkeypatch.setattr(Drawers, "collect", lambda self: collected.append(self) or collect(self))
    assert drawn(2) == drawn(0)
    assert len(collected) >= 3


def test_a_scope_that_leaves_nothing_is_an_error():
    with pytest.raises(ChecksameError, match="no backend serves"):
        fuzz([kernel("plain")], 5, scope=Scope(head_dims=[(256, 256)]))
