"""The output lies within its bounds, element by element."""

import math

import torch
from torch import Tensor

from checksame.backends import Contract
from checksame.basics.tensors import to_device
from checksame.checks.compare import Comparison, judge
from checksame.checks.results import Measure
from checksame.checks.trial import Problem, Trial
from checksame.reference import Truth


def check(trial: Trial) -> Measure:
    return judge_output(trial.problem, trial.contract, trial.output.out)


def judge_output(problem: Problem, contract: Contract, out: Tensor) -> Measure:
    def compare(truth: Truth) -> Comparison:
        got = out.to(torch.float64, copy=True)
        if len(truth.empty_rows) and contract.empty_out != 0:
            rows = to_device(truth.empty_rows, got.device)
            got[rows] = got[rows].masked_fill(as_declared(got[rows], contract.empty_out), 0)
        return Comparison(got, truth.out, truth.out_bound)

    return judge(problem, contract.precision, "output", compare)


def as_declared(values: Tensor, declared: float | None) -> Tensor:
    """Which values are what a contract says of rows that see no key."""
    if declared is None:
        return torch.ones_like(values, dtype=torch.bool)
    return values.isnan() if math.isnan(declared) else values == declared
