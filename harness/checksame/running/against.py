"""Compares a backend's bits with those of another version of the same kernel, for `--against`."""

from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from checksame.backends import Unavailable, Unsupported
from checksame.backends.kernel import Backend, KernelError, Output
from checksame.basics.tensors import bits, ragged
from checksame.checks.bits import differing
from checksame.checks.results import AGAINST, Finding, Result
from checksame.checks.trial import Problem, Trial
from checksame.judge.verdict import Measure
from checksame.problem.describe import count


@dataclass(frozen=True)
class Run:
    """One backend's result on one case."""

    backend: Backend
    problem: Problem  # with the backend's own mods
    output: Output


def compare_bits(result: Result, own: Run, baseline: Run | None, why_not: str, explaining: bool) -> None:
    """Record in `result` whether `own` has the bits of `baseline`, or `why_not` if there is no baseline."""
    if baseline is None:
        result.skipped[AGAINST] = why_not
        return
    fault = _difference(own, baseline)
    if fault and explaining and (unsteady := [run for run in (own, baseline) if _changes_on_rerun(run)]):
        names = " and ".join(_name(run) for run in unsteady)
        fault += f"\na second run of {names} changes bits too, so no two versions can agree here"
    result.measures[AGAINST] = Measure(fault)
    if fault:
        result.outcome = "fail"
        result.finding = Finding(result.backend, AGAINST, fault, own.problem.case, cause=AGAINST)


def _name(run: Run) -> str:
    return run.backend.name.rpartition("/")[2]


def _changes_on_rerun(run: Run) -> bool:
    if not run.problem.case.steps:
        with suppress(KernelError, Unsupported, Unavailable):
            again = Trial(run.problem, run.backend, watch_inputs=False).output
            return bool(_difference(Run(run.backend, run.problem, again), run))
    return False


def _difference(own: Run, baseline: Run) -> str | None:
    """Describe the first element of the output, or else of the LSE, whose bits differ."""
    contracts = (own.backend.contract, baseline.backend.contract)
    for what, a, b, of_empty_rows in (
        ("output", own.output.out, baseline.output.out, [each.empty_out for each in contracts]),
        ("LSE", own.output.lse, baseline.output.lse, [each.empty_lse for each in contracts]),
    ):
        if a is None or b is None:
            continue
        if a.dtype != b.dtype:
            return f"the {what} is {a.dtype}, but {b.dtype} in {_name(baseline)}".replace("torch.", "")
        differs = differing(a, b, signed_zeros=True)  # both versions had the same bytes in every slot
        if None in of_empty_rows and (empty := own.problem.truth(contracts[0].precision).empty) is not None:
            differs[empty] = False
        if differs.any():
            return _describe(what, a, b, differs, own, _name(baseline))
    return None


def _describe(what: str, a: Tensor, b: Tensor, differs: Tensor, own: Run, other: str) -> str:
    place = tuple(int(i) for i in torch.unravel_index(differs.flatten().byte().argmax().cpu(), differs.shape))
    request, row = (int(column[place[0]]) for column in ragged(own.problem.case.qo_lens))
    where = f"request {request}, row {row}, head {place[1]}" + "".join(f", channel {c}" for c in place[2:])
    largest = float((a.double() - b.double())[differs].abs().max())

    def shown(x: Tensor) -> str:
        return (
            f"{float(x.double()[place]):.9g} (0x{int(bits(x)[place]) % 256**x.itemsize:0{2 * x.itemsize}x})"
        )

    return (
        f"the {what} differs from that of {other} in {int(differs.sum())} of "
        f"{count(differs.numel(), 'element')}, by up to {largest:.3g}\n"
        f"first at {where}: {shown(a)}, against {shown(b)}"
    )
