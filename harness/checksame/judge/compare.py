"""Compares a tensor with the reference element by element, and says where it is out of bounds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from checksame.basics.tensors import ragged
from checksame.judge.explain.words import named
from checksame.problem.describe import count

BLANK_ROW = "that row is all zeros"


@dataclass(frozen=True)
class Comparison:
    """A result, the reference and the error bound: [queries, q_heads] or [queries, q_heads, v_dim] each."""

    got: Tensor
    want: Tensor
    bound: Tensor

    def errors(self) -> Tensor:
        """Return the absolute errors. Equal infinities differ by 0, and NaN by infinity."""
        errors = (self.got - self.want).abs_().nan_to_num_(nan=math.inf, posinf=math.inf)
        return errors.masked_fill_(self.got == self.want, 0)

    def peaks(self) -> list[Tensor]:
        """Return the largest error / bound and the largest error, on the device. Both may be NaN."""
        errors = (self.got - self.want).abs_()
        error = errors.max()
        return [errors.div_(self.bound).max(), error]

    def largest(self) -> tuple[float, float]:
        """Return the largest error / bound and the largest error, by the rules of `errors`."""
        share, error = torch.stack(self.peaks()).tolist()
        if math.isnan(share):
            errors = self.errors()
            return float((errors / self.bound).max()), float(errors.max())
        return share, error

    def fitted_factor(self) -> tuple[float, float]:
        """Fit result = factor * reference. Return the factor, and the RMS left over / the reference's."""
        energy = self.want.square().sum()
        factor = (self.got * self.want).sum() / energy
        left = ((self.got - factor * self.want).square().sum() / energy).sqrt()
        return float(factor), float(left)

    def describe(self, what: str, qo_lens: Sequence[int]) -> str:
        """Return two lines: the rows and heads that are out of bounds, and the worst element."""
        shares = (self.errors() / self.bound).nan_to_num_(nan=math.inf, posinf=math.inf)
        wrong = (shares > 1).reshape(*shares.shape[:2], -1)
        request, row = ragged(qo_lens)
        queries = wrong.flatten(1).any(1).cpu().numpy()
        requests = sorted(set(request[queries].tolist()))
        where = "; ".join(
            f"{named('row', row[queries & (request == r)].tolist())} of request {r}" for r in requests[:2]
        )
        if len(requests) > 2:
            where += f"; and in {named('request', requests[2:])}"
        heads = wrong.any(2).any(0).nonzero().flatten().tolist()
        if len(heads) < wrong.shape[1]:
            where += f" ({named('head', heads)} of {wrong.shape[1]})"

        extent = f"{int(wrong.sum())} of {count(wrong.numel(), 'element')}"
        if nans := int(self.got.isnan().sum()):
            extent += f", {nans} of them NaN"
        place = tuple(map(int, np.unravel_index(int(shares.argmax()), shares.shape)))  # torch's imports sympy
        got, want, bound = (float(x[place]) for x in (self.got, self.want, self.bound))
        worst = f"request {request[place[0]]}, row {row[place[0]]}, head {place[1]}"
        worst += f", channel {place[2]}" if len(place) > 2 else ""
        times = f", {float(shares[place]):.3g} times the bound" if math.isfinite(shares[place]) else ""
        blank = f"; {BLANK_ROW}" if len(place) > 2 and not self.got[place[:2]].any() else ""
        return (
            f"the {what} is wrong in {where}: {extent}\n"
            f"worst at {worst}: {got:.6g}, expected {want:.6g} within {bound:.2g}{times}{blank}"
        )
