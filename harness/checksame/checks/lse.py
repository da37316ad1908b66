"""The log-sum-exp lies within its bounds, in the base that the backend declares."""

import math
from dataclasses import replace

import torch

from checksame.basics.tensors import to_device
from checksame.checks.compare import Comparison, judge
from checksame.checks.output import as_declared
from checksame.checks.results import Measure
from checksame.checks.trial import NotApplicable, Trial
from checksame.reference import Truth

_PER_NAT = {"e": 1.0, "2": math.log2(math.e)}


def check(trial: Trial) -> Measure:
    lse, contract = trial.output.lse, trial.contract
    if lse is None:
        raise NotApplicable("returns no LSE")

    def compare(truth: Truth, base: str = contract.lse_base) -> Comparison:
        got, want = lse.to(torch.float64, copy=True), truth.lse * _PER_NAT[base]
        if len(truth.empty_rows):
            rows = to_device(truth.empty_rows, got.device)
            declared = as_declared(got[rows], contract.empty_lse)
            if not trial.problem.case.sinks:
                want[rows] = contract.empty_lse or 0.0
            if not trial.problem.case.sinks or contract.empty_lse is None:
                got[rows], want[rows] = (x[rows].masked_fill(declared, 0) for x in (got, want))
        return Comparison(got, want, truth.lse_bound * _PER_NAT[base])

    measure = judge(trial.problem, contract.precision, "LSE", compare)
    other = "2" if contract.lse_base == "e" else "e"
    if measure.wrong and compare(trial.problem.truth("low"), other).largest()[0] <= 1:
        hint = f'it is right in base {other}; declare lse_base="{other}" if that is meant'
        return replace(measure, fault=f"{measure.fault}\n{hint}")
    return measure
