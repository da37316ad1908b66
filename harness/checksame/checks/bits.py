"""Compares the bits of two results, where a backend's `same_bits` promises that they are equal."""

import torch
from torch import Tensor

from checksame.backends.kernel import Output
from checksame.basics.tensors import bits, differ, to_device
from checksame.checks.trial import Trial
from checksame.judge.explain.words import spans
from checksame.problem.describe import count

SAME_BITS = "though the backend promises the same bits"


def rows_of(result: Output, first: int, rows: int) -> Output:
    return rows_at(result, slice(first, first + rows))


def rows_at(result: Output, rows: slice | Tensor) -> Output:
    out = bits(result.out)[rows].view(result.out.dtype)
    return Output(out, None if result.lse is None else result.lse[rows])


def differing(a: Tensor, b: Tensor, signed_zeros: bool) -> Tensor:
    """Mark the elements whose bits differ. All NaNs are equal, and so are 0 and -0 unless `signed_zeros`."""
    a, b = a.double(), b.double()
    differs = (a != b) & ~(a.isnan() & b.isnan())
    return differs | (a == 0) & (a.signbit() != b.signbit()) if signed_zeros else differs


def changed_bits(trial: Trial, own: Output, other: Output) -> str | None:
    """Describe where two results differ, or return None. `own` is the trial's output, or its first rows.

    0 equals -0, because a masked key's weight of 0 takes the sign of any value in its slot.
    """
    both = [
        (a, b) for a, b in ((own.out, other.out), (own.lse, other.lse)) if a is not None and b is not None
    ]
    if all(a.dtype == b.dtype for a, b in both) and not any(differ(both)):
        return None
    for what, a, b, of_empty_rows in (
        ("output", own.out, other.out, trial.contract.empty_out),
        ("LSE", own.lse, other.lse, trial.contract.empty_lse),
    ):
        if a is None or b is None or torch.equal(a := a.float(), b := b.float()):
            continue
        differs = differing(a, b, signed_zeros=False)
        if of_empty_rows is None:
            empty = trial.problem.truth(trial.contract.precision_for(trial.problem.case)).empty_rows
            differs[to_device(empty[empty < len(a)], a.device)] = False
        if rows := differs.flatten(1).any(1).nonzero().flatten().tolist():
            return (
                f"the {what} changes, {SAME_BITS}\n"
                f"{count(int(differs.sum()), 'element')} in row{'s' if len(rows) > 1 else ''} {spans(rows)}, "
                f"by up to {float((a - b)[differs].abs().max()):.3g}"
            )
    return None
