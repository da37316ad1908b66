"""Compares two results that a backend promises to be the same."""

import torch

from checksame.backends.kernel import Output
from checksame.basics.tensors import to_device
from checksame.checks.trial import Trial
from checksame.judge.explain.words import spans
from checksame.problem.describe import count


def rows_of(result: Output, first: int, rows: int) -> Output:
    part = slice(first, first + rows)
    return Output(result.out[part], None if result.lse is None else result.lse[part])


def changed_bits(trial: Trial, own: Output, other: Output) -> str | None:
    """`own` is the trial's output, or its first rows.

    NaN equals NaN, and 0 equals -0: a weight of 0 takes the sign of whatever it meets.
    """
    for what, a, b, of_empty_rows in (
        ("output", own.out, other.out, trial.contract.empty_out),
        ("LSE", own.lse, other.lse, trial.contract.empty_lse),
    ):
        if a is None or b is None or torch.equal(a := a.float(), b := b.float()):
            continue
        differs = (a != b) & ~(a.isnan() & b.isnan())
        if of_empty_rows is None:
            empty = trial.problem.truth(trial.contract.precision).empty_rows
            differs[to_device(empty[empty < len(a)], a.device)] = False
        if rows := differs.flatten(1).any(1).nonzero().flatten().tolist():
            return (
                f"the {what} changes, though the backend promises the same bits\n"
                f"{count(int(differs.sum()), 'element')} in row{'s' * (len(rows) > 1)} {spans(rows)}, "
                f"by up to {float((a - b)[differs].abs().max()):.3g}"
            )
    return None
