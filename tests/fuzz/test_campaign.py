from pathlib import Path

import pytest

from checksame import ChecksameError
from checksame.backends.loading import load_target
from checksame.checks import Runner
from checksame.checks.known import KnownFault
from checksame.fuzz import Budget, Campaign, Limits, Scope

KERNELS = Path(__file__).parents[1] / "checks" / "cpu_kernels.py"
SMALL = Limits(keys=300, queries=20, requests=6, page_size=32, elements=2**18)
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
    assert summary.witnesses["DropsKey100"] == ["Flash"]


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
        return seen

    first = drawn(1)
    assert first == drawn(1) != drawn(2)
    assert len(set(first)) == 12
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
    assert [finding.case for finding in summary.findings] == [calls[2]]


def test_an_interrupt_keeps_the_finding():
    calls = []

    def impatient(batch):
        calls.append(batch.case)
        raise KeyboardInterrupt if len(calls) > 1 else ValueError

    def once_only(batch):
        return impatient(batch) if batch.case.total_keys > 9 or calls else kernel("plain")(batch)

    summary = fuzz([once_only], 50)
    assert ([finding.case for finding in summary.findings], summary.cut_short) == (calls[:1], "interrupted")


def test_a_scope_that_leaves_nothing_is_an_error():
    with pytest.raises(ChecksameError, match="no backend serves"):
        fuzz([kernel("plain")], 5, scope=Scope(head_dims=[(256, 256)]))
