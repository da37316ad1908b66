"""`--against`: two versions of a kernel must give the same bits."""

import itertools
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import checksame
from checksame.backends.loading import load_target
from checksame.cli.main import app
from checksame.fuzz import Budget, Campaign, Limits
from checksame.problem import Case, Request
from checksame.running.isolation import IsolatedRunner
from checksame.running.runner import Runner

KERNELS = Path(__file__).with_name("faulty_kernels.py")
Flash = load_target(f"{KERNELS}:Flash")
CASE = Case((Request(3, 20), Request(2, 32)), q_heads=4, kv_heads=2, head_dim=64)


def old(batch):
    return Flash().run(batch)


def with_a_bit_flipped(which, place, when=lambda batch: True):
    def new(batch):
        results = [x.contiguous() for x in old(batch)]
        if when(batch):
            results[which].view(torch.int32 if which else torch.int16)[place] ^= 1
        return tuple(results)

    return new


def check(*words):
    return CliRunner().invoke(app, ["check", "--device", "cpu", "--in-process", *words])


@pytest.mark.parametrize(
    ("which", "place", "words"),
    [
        (0, (4, 2, 5), "the output differs from that of old in 1 of 1280 elements"),
        (0, (4, 2, 5), "first at request 1, row 1, head 2, channel 5:"),
        (1, (2, 3), "first at request 0, row 2, head 3:"),
    ],
)
def test_one_bit_is_a_finding_that_names_its_element(which, place, words):
    new = with_a_bit_flipped(which, place)
    assert Runner([new], "cpu").run(CASE).results["new"].outcome == "pass"
    results = Runner([new], "cpu", against=old).run(CASE, only=["new"]).results
    assert (results["old"].outcome, results["new"].finding.check) == ("pass", "against")
    assert words in results["new"].finding.message
    first, second = (int(x, 16) for x in re.findall(r"0x(\w+)", results["new"].finding.message))
    assert first ^ second == 1


def test_a_kernel_that_differs_from_itself_is_named():
    calls = itertools.count()
    new = with_a_bit_flipped(0, (4, 2, 5), lambda batch: next(calls) == 0)
    assert "a second run of new" in Runner([new], "cpu", against=old).run(CASE).results["new"].finding.message


def test_a_campaign_shrinks_a_difference():
    new = with_a_bit_flipped(1, (0, 0), lambda batch: batch.max_kv_len > 5)
    limits = Limits(keys=40, queries=8, requests=3, page_size=16, elements=2**16, skipped_elements=0)
    summary = Campaign(Runner([new], "cpu", against=old), Budget(20, findings=1), 0, limits=limits).run()
    (finding,) = summary.findings
    assert (finding.backend, finding.check, finding.case.kv_lens) == ("new", "against", (6,))


def test_a_crash_of_the_old_version_is_its_own_finding():
    with IsolatedRunner([f"{KERNELS}:plain"], "cpu", against=f"{KERNELS}:segfaults") as runner:
        crashed, new = runner.run(replace(CASE, q_heads=6), only=[f"{KERNELS}:plain"]).results.values()
        assert (crashed.finding.check, new.outcome, "against" in new.skipped) == ("crash", "pass", True)
        assert "against" in runner.run(CASE).results[f"{KERNELS}:plain"].measures


def test_the_command_counts_equal_cases_and_repeats_a_difference():
    same = check("pages/size-7", "-b", f"{KERNELS}:segfaults", "--against", f"{KERNELS}:plain")
    assert (same.exit_code, "1 with the same bits" in same.output.splitlines()[-1]) == (0, True)
    other = check("pages/size-7", "-b", f"{KERNELS}:other_bits_by_place", "--against", f"{KERNELS}:plain")
    assert other.exit_code == 1
    assert check(*shlex.split(other.output.split("again: ")[1].splitlines()[0])[2:]).exit_code == 1


def test_no_case_in_common_is_no_pass(tmp_path):
    (tmp_path / "k.py").write_text(
        "import checksame\nfrom checksame.backends.loading import load_target\n"
        f"plain = load_target({f'{KERNELS}:plain'!r})\n"
        "fp16 = checksame.backend(dtypes='fp16')(lambda b: plain(b))\n"
        "bf16 = checksame.backend(dtypes='bf16')(lambda b: plain(b))\n"
    )
    words = ["-b", f"{tmp_path}/k.py:fp16", "--against", f"{tmp_path}/k.py:bf16"]
    result = check("pages/size-7", "pages/chunked", *words)
    assert (result.exit_code, "were compared on no case" in result.output) == (2, True)


@pytest.mark.parametrize(
    ("backends", "against", "message"),
    [
        ([], "torch", "another backend"),
        (["torch"], "torch", "another"),
        (["torch"], "flashinfer", "one backend"),
    ],
)
def test_it_needs_two_backends(backends, against, message):
    with pytest.raises(checksame.ChecksameError, match=message):
        Runner(backends, "cpu", against=against)
