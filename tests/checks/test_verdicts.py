"""Ways in which a broken kernel could pass, or a right one be blamed for the machine's troubles."""

import ast
import copy
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import checksame
from checksame.attention import REGISTERED
from checksame.backends.adapters.own_kernels import OwnKernels
from checksame.backends.loading import load_target
from checksame.fuzz import Budget, Campaign, Limits
from checksame.judge.explain.evidence import CAUSES
from checksame.problem import Case, Request, Serving
from checksame.problem.examples import example_case
from checksame.running.conclusion import Coverage, coverage_line
from checksame.running.known import KnownFault, load_faults, warnings_about
from checksame.running.runner import Runner

KERNELS = Path(__file__).with_name("cpu_kernels.py")
Flash, plain = (load_target(f"{KERNELS}:{name}") for name in ("Flash", "plain"))
CASE = Case((Request(3, 20), Request(2, 32)), q_heads=4, kv_heads=2, head_dim=64, dtype="bf16")
SMALL = Limits(keys=40, queries=8, requests=3, page_size=16, elements=2**16, skipped_elements=0)


def result_of(kernel, case=CASE, **options):
    (result,) = Runner([kernel], "cpu", **options).run(case).results.values()
    return result


def raising(error):
    def kernel(batch):
        raise error

    return kernel


@pytest.mark.parametrize(
    "kernel",
    [
        lambda batch: torch.empty(batch.max_kv_len << 40),
        lambda batch: np.empty(batch.max_kv_len << 40),
        raising(MemoryError()),
        raising(torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 900.00 GiB")),
    ],
)
def test_an_allocation_that_the_case_does_not_explain_is_a_finding(kernel):
    assert result_of(kernel).finding.check == "run"


def test_running_out_of_memory_on_a_large_case_compares_nothing(monkeypatch):
    monkeypatch.setattr("checksame.backends.failures.memory_free", lambda device: 2**20)
    result = result_of(raising(MemoryError()))
    assert (result.outcome, result.why, result.measures) == ("unsupported", "too_large", {})


@pytest.mark.parametrize(
    ("error", "cure"),
    [
        (
            RuntimeError("Could not find nvcc and default cuda_home='/usr/local/cuda' doesn't exist"),
            "CUDA_HOME",
        ),
        (
            RuntimeError("Ninja build failed.\nnvcc fatal : Unsupported gpu architecture 'compute_90a'"),
            "toolkit",
        ),
        (RuntimeError("Failed to find C compiler. Please specify via CC"), "install g++"),
        (RuntimeError("CUDA error: no kernel image is available for execution on the device"), "this GPU"),
        (RuntimeError("CUDA driver version is insufficient for CUDA runtime version"), "driver"),
        (FileNotFoundError(2, "No such file or directory", "ninja"), "install ninja"),
        (subprocess.CalledProcessError(1, ["/usr/bin/x86_64-linux-gnu-gcc-12", "main.c"]), "check that"),
    ],
)
def test_a_missing_or_failing_compiler_is_no_finding_and_comes_with_its_cure(error, cure):
    result = result_of(raising(error))
    assert (result.outcome, result.finding, cure in result.reason) == ("unavailable", None, True)

    class BuildsAtStart:
        def __init__(self):
            raise error

    with pytest.raises(checksame.ChecksameError, match=cure.replace("+", r"\+")):
        Runner([BuildsAtStart], "cpu")


def test_another_failing_program_is_the_kernels_own_fault():
    assert result_of(raising(subprocess.CalledProcessError(1, ["./my_kernel"]))).outcome == "fail"


class KeepsAnAddress:
    def __init__(self, name, step):
        self._name, self._step = name, step

    def plan(self, batch):
        self._kept = getattr(batch, self._name) if self._step == "plan" else None

    def run(self, batch):
        self._kept = getattr(batch, self._name) if self._kept is None else self._kept
        stale = copy.copy(batch)
        setattr(stale, self._name, self._kept)
        return plain(stale)


@pytest.mark.parametrize("step", ["plan", "first run"])
@pytest.mark.parametrize("name", ["cache", "q"])
def test_a_plan_that_keeps_an_address_is_a_finding(name, step):
    finding = result_of(KeepsAnAddress(name, step), replace(CASE, checks=("plan-reuse",))).finding
    assert "it is right at the old addresses" in finding.message


@pytest.mark.parametrize(
    "tamper",
    [
        lambda b: (b._tokens.v.zero_(), b.v_cache.zero_()),
        lambda b: (b._tokens.q.zero_(), setattr(b, "q", torch.zeros_like(b.q))),
        lambda b: (b.case.attention.masks.clear(), setattr(b, "causal", False)),
        lambda b: (vars(b.case.attention).update(scale=1.0), setattr(b, "sm_scale", 1.0)),
        lambda b: (b.host.kv_lens.fill(9), setattr(b, "kv_lens", torch.full_like(b.kv_lens, 9))),
    ],
)
def test_nothing_in_a_batch_changes_the_reference(tamper):
    def kernel(batch):
        tamper(batch)
        return plain(batch)

    results = Runner([kernel, Flash], "cpu").run(replace(CASE)).results
    assert (results["kernel"].finding.check, results["Flash"].outcome) == ("output", "pass")


def test_an_append_that_overwrites_q_is_a_finding():
    class Clobbers(Flash):
        def append(self, batch):
            super().append(batch)
            batch.q[-1] = 0

    assert "Q, which must stay" in result_of(Clobbers, replace(CASE, serving=Serving(1))).finding.message


@pytest.mark.parametrize(
    "fill", [lambda out, right: out.fill_(7), lambda out, right: out[:1].copy_(right[:1])]
)
def test_a_wrong_out_buffer_is_a_finding_though_the_returned_tensor_is_right(fill):
    def kernel(batch, out):
        fill(out, right := plain(batch))
        return right

    assert result_of(kernel).finding.check == "guards"


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_another_output_dtype_is_a_note_and_fails_a_strict_run(dtype):
    def kernel(batch):
        return plain(batch).to(dtype)

    assert "not bfloat16; --strict fails that" in result_of(kernel).measures["output"].notes[0]
    assert "not bfloat16" in result_of(kernel, strict=True).finding.message


class Subclass(torch.Tensor):
    def __sub__(self, other):
        return torch.zeros_like(other)


def with_shrunk_storage(out):
    out.untyped_storage().resize_(16)
    return out


@pytest.mark.parametrize(
    "odd",
    [
        lambda out: out.to("meta"),
        lambda out: (out, out[..., 0].to("meta")),
        lambda out: out.float().to_sparse(),
        lambda out: out.to(torch.complex64),
        lambda out: out.float().numpy(),
        lambda out: (out, None, None),
        lambda out: torch.zeros_like(out).as_subclass(Subclass),
        with_shrunk_storage,
    ],
)
def test_an_odd_result_is_a_finding(odd):
    assert result_of(lambda batch: odd(plain(batch))).outcome == "fail"


@pytest.mark.parametrize("wrap", [torch.nn.Parameter, lambda out: out.as_subclass(Subclass)])
def test_right_values_in_a_tensor_subclass_pass(wrap):
    assert result_of(lambda batch: wrap(plain(batch))).outcome == "pass"


def test_an_exit_in_this_process_is_a_finding():
    assert "os._exit(0)" in result_of(lambda batch: os._exit(0)).finding.message


def test_an_exception_in_declines_is_one_line():
    kernel = checksame.backend(declines=lambda case: 1 / 0)(lambda batch: plain(batch))
    with pytest.raises(checksame.ChecksameError, match=r"`declines` of <lambda> raised ZeroDivisionError"):
        result_of(kernel)


def test_a_campaign_counts_only_compared_cases_and_a_strict_one_fails_for_declining():
    def mostly_declines(batch):
        if batch.case.seed % 4 != 1:
            raise checksame.Unsupported("todo")
        return plain(batch)

    for strict in (False, True):
        summary = Campaign(Runner([mostly_declines], "cpu", strict=strict), Budget(6), 0, limits=SMALL).run()
        coverage = summary.tallies["mostly_declines"].coverage
        assert coverage.declined > coverage.compared == summary.examples
        assert [finding.check for finding in summary.findings] == ["declined"] * strict


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('checks = ["ouput"]', "no check 'ouput'.*did you mean 'output'"),
        ('causes = ["missing_key"]', "no cause 'missing_key'.*did you mean 'missing-keys'"),
    ],
)
def test_a_misspelt_name_in_a_known_fault_is_an_error(tmp_path, line, message):
    (tmp_path / "known.toml").write_text(f'[[fault]]\ntitle = "t"\nbackends = "*"\n{line}')
    with pytest.raises(checksame.ChecksameError, match=message):
        load_faults([tmp_path / "known.toml"])


def test_a_known_fault_can_name_every_cause():
    causes = {
        m.cause for kind in REGISTERED for f in example_case(kind).attention.features for m in f.mistakes(1)
    }
    for file in (Path(checksame.__file__).parent / "judge").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("Guess", "Explanation"):
                causes.add(
                    getattr(node.args[0], "value", "") if isinstance(node.args[0], ast.Constant) else ""
                )
    assert {"zeros", "rope"} < causes - {""} <= set(CAUSES)


def test_only_a_known_fault_without_any_condition_gets_a_warning():
    bare = KnownFault("anything", ("*",), version="1.*")
    (warning,) = warnings_about([bare, replace(bare, checks=("lse",)), *load_faults()])
    assert "'anything' has no condition" in warning


@pytest.mark.parametrize(
    ("cure", "outcome"),
    [
        ({"causal": False}, "known"),
        ({"page_size": 8}, "fail"),
        ({"window_left": 3}, "fail"),
        ({"layer": 5}, "fail"),
    ],
)
def test_a_cure_must_be_seen_to_cure(cure, outcome):
    """The last two cannot be tried: one is outside the contract, and the other is no valid case."""
    fault = KnownFault("t", ("*",), cured_by=tuple(cure.items()))
    assert result_of(lambda batch: plain(batch) + batch.causal, known=[fault]).outcome == outcome


def test_a_case_that_any_output_would_pass_is_not_compared():
    @checksame.backend(no_keys=True, empty_out=None)
    def all_nan(batch):
        return torch.full(batch.out_shape, torch.nan, dtype=batch.dtype)

    (result,) = Runner([all_nan], "cpu").run(Case((Request(1, 0),))).results.values()
    assert (result.outcome, result.why) == ("unsupported", "outside")


def test_a_misnamed_run_is_not_taken_for_checked_attention():
    class Misnamed:
        append = staticmethod(OwnKernels(torch.device("cpu")).append)

    coverage, case = Coverage(), Case((Request(1, 9),))
    coverage.add(case, *Runner([Misnamed], "cpu").run(case).results.values())
    assert coverage_line([coverage]) == "1 compared, 1 of them as a cache writer only"
    Misnamed.plan = print
    with pytest.raises(checksame.ChecksameError, match="has plan but no run method"):
        Runner([Misnamed], "cpu")


def test_a_kernel_that_calls_pytest_skip_declines():
    (result,) = (
        Runner([lambda batch: pytest.skip("not built")], "cpu").run(Case((Request(1, 9),))).results.values()
    )
    assert (result.why, result.reason) == ("declined", "not built")
