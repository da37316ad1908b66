"""The judge: holds an output or an LSE to the reference. Checks, assertions and replay all use it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from checksame.backends import Contract
from checksame.judge.compare import Comparison
from checksame.judge.lse_conventions import LSE_PER_NAT
from checksame.problem import Case
from checksame.reference import Precision, Truth

DECLARE_FP8 = 'products in fp8 could cause an error of this size; declare precision="fp8" if they are meant'
Peaks = Sequence[float]  # the values of `Comparison.peaks`
_UNKNOWN = (math.nan, math.nan)
_GROSS_ERROR, _VAST_BOUND = 0.25, 16.0  # in units of a row's largest exact output
_FP8_FACTOR = 0.1  # equal weights share one rounding of up to 2^-4, and the short accumulator adds 2^-6


@dataclass(frozen=True)
class Measure:
    """The result of one comparison or check."""

    fault: str | None = None  # lines that say what is wrong
    share: float | None = None  # the largest error / bound
    error: float | None = None  # the largest absolute error
    lower_precision: bool = False  # only within the bound for 16-bit scores, which `share` then refers to
    notes: tuple[str, ...] = ()  # what the check did, or could not do here
    variant: Case | None = None  # the derived call whose result was wrong, if not the case itself
    symptom: str = ""  # the basic check (output, lse, guards, run) that a further run failed
    tolerated: str = ""  # a departure from the protocol that is only noted, unless the run is strict

    @property
    def wrong(self) -> bool:
        """Whether there is a fault that 16-bit scores would not explain."""
        return bool(self.fault) and not self.lower_precision

    @property
    def severity(self) -> tuple[bool, bool, float]:
        """A sort key: a fault outranks lower precision, which outranks any pass."""
        return self.wrong, self.lower_precision, self.share or 0.0

    def prefixed(self, words: str) -> "Measure":
        """Return the measure with `words` in front of its fault, if it has one."""
        return replace(self, fault=words + self.fault) if self.fault else self


@dataclass(frozen=True)
class Judge:
    """Judges results of one attention call."""

    truth: Callable[[Precision], Truth]  # called repeatedly, so it should cache
    qo_lens: Sequence[int]  # to name rows by their request
    declared: Contract  # for the precision, the LSE's base, and what rows without keys hold
    fp8_codes: bool = False  # the cache holds codes that a kernel may multiply in fp8

    def compare_output(self, out: Tensor, precision: Precision) -> Comparison:
        truth = self.truth(precision)
        return _with_empty_rows(out, truth.out, truth.out_bound, truth, self.declared.empty_out)

    def compare_lse(self, lse: Tensor, precision: Precision, base: str = "") -> Comparison:
        truth, empty = self.truth(precision), self.declared.empty_lse
        per_nat = LSE_PER_NAT[base or self.declared.lse_base]
        want, bound = (x if per_nat == 1 else x * per_nat for x in (truth.lse, truth.lse_bound))
        if (
            empty is not None
            and truth.empty is not None
            and truth.sinks
            and want[truth.empty].isfinite().any()
        ):
            return Comparison(lse.double(), want, bound)  # a row without keys still has a softmax term
        return _with_empty_rows(lse, want, bound, truth, empty)

    def output(self, out: Tensor, dtype: torch.dtype | None = None, peaks: Peaks = _UNKNOWN) -> Measure:
        """Judge an output. A dtype other than `dtype` is no fault, but is noted in `Measure.tolerated`."""
        measure = self.measure("output", lambda precision: self.compare_output(out, precision), peaks)
        if dtype in (None, out.dtype):
            return measure
        return replace(measure, tolerated=f"the output is {out.dtype}, not {dtype}".replace("torch.", ""))

    def has_wide_bound(self, precision: Precision) -> Tensor:
        """Return, on the device, whether an output within this bound could be `unchecked` at all."""
        truth = self.truth(precision)
        size = truth.out.abs()
        if precision == "fp32":
            return truth.out_bound.max() > size.max()
        return (truth.out_bound > _GROSS_ERROR * size.amax(-1, keepdim=True)).any()

    def unchecked(self, out: Tensor, measure: Measure) -> str | None:
        """If `out` passed only by a bound so wide that any output would, return lines that say where.

        Rounding a score of -12000 to 16 bits moves it by several units, and its weight by any factor.
        """
        precision: Precision = "low" if measure.lower_precision else self.declared.precision
        if precision == "fp8":
            factor, noise = self.compare_output(out, precision).fitted_factor()
            if abs(factor - 1) > max(_FP8_FACTOR, 4 * noise):
                return (
                    f"the output cannot be verified: it is {factor:.3g} times the reference throughout\n"
                    "the bound for products in fp8 allows that here, but rounding is unlikely to cause it"
                )
        if not self.has_wide_bound(precision):
            return None
        size = self.truth(precision).out.abs().amax(-1, keepdim=True)
        used, narrow = self.compare_output(out, precision), self.compare_output(out, "fp32")
        errors = used.errors()
        gross = errors > _GROSS_ERROR * size
        # The bound for fp32 scores counts unless it is as wide as the whole output.
        where = (errors > narrow.bound) & (gross | (used.bound > _VAST_BOUND * size))
        where |= gross & (narrow.bound > size.max())
        where &= errors > torch.finfo(out.dtype).smallest_normal
        if not where.any():
            return None
        place = np.unravel_index(int((errors * where).argmax()), errors.shape)  # torch's imports sympy
        got, want, bound = (float(x[place]) for x in (used.got, used.want, used.bound))
        cause = f"at scores this large, rounding them to {32 if precision == 'fp32' else 16} bits"
        if precision == "fp8":
            cause = "on these values, the bound for products in fp8"
        return (
            f"the output cannot be verified: query {int(place[0])}, head {int(place[1])} has {got:.6g}, "
            f"expected {want:.6g}\n{cause} allows an error of {bound:.2g}, which checks nothing"
        )

    def lse(self, lse: Tensor, peaks: Peaks = _UNKNOWN) -> Measure:
        """Judge an LSE in the declared base. If it is right in the other base, the fault says so."""
        measure = self.measure("LSE", lambda precision: self.compare_lse(lse, precision), peaks)
        other = "2" if self.declared.lse_base == "e" else "e"
        if measure.wrong and self.compare_lse(lse, "low", other).largest()[0] <= 1:
            hint = f'it is right in base {other}; declare lse_base="{other}" if that is meant'
            return replace(measure, fault=f"{measure.fault}\n{hint}")
        return measure

    def measure(
        self, what: str, compare: Callable[[Precision], Comparison], peaks: Peaks = _UNKNOWN
    ) -> Measure:
        """Measure a result's error against the bound for the precision that the backend declares.

        If it fails the fp32 bound but meets that for 16-bit scores, mark it `lower_precision`, not wrong.
        `peaks` are those of that comparison, if the caller has them already.
        """
        if peaks[0] <= 1:
            return Measure(share=peaks[0], error=peaks[1])
        comparison = compare(self.declared.precision)
        share, error = comparison.largest()
        if share <= 1:
            return Measure(share=share, error=error)
        measure = Measure(comparison.describe(what, self.qo_lens), share, error)
        if self.declared.precision == "fp32" and math.isfinite(share):
            wider, _ = compare("low").largest()
            if wider <= 1:
                return replace(measure, share=wider, lower_precision=True)
        undeclared = self.fp8_codes and self.declared.precision != "fp8" and math.isfinite(share)
        if undeclared and _looks_like_fp8_rounding(compare("fp8")):
            return replace(measure, fault=f"{measure.fault}\n{DECLARE_FP8}")
        return measure


def _looks_like_fp8_rounding(comparison: Comparison) -> bool:
    """Return whether the errors are within the fp8 bound, and an output's are noise, not a common factor."""
    if comparison.largest()[0] > 1:
        return False
    if comparison.got.ndim == 2:  # an LSE
        return True
    factor, noise = comparison.fitted_factor()
    return noise < 0.5 and abs(factor - 1) <= max(noise, 2.0**-6)


def _with_empty_rows(
    got: Tensor, want: Tensor, bound: Tensor, truth: Truth, declared: float | None
) -> Comparison:
    """Build a comparison in which rows that see no key must hold `declared`. None allows anything."""
    got = got.double()
    if truth.empty is not None:
        empty = truth.empty.view(*truth.empty.shape, *[1] * (got.ndim - 2))
        if declared is None:
            got, want = got.masked_fill(empty, 0), want.masked_fill(empty, 0)
        elif math.isfinite(declared):
            want = want.masked_fill(empty, declared)
        else:  # right elements become 0 on both sides, so that their difference is no NaN
            right = empty & (got.isnan() if math.isnan(declared) else got == declared)
            got, want = got.masked_fill(right, 0), want.masked_fill(empty, declared).masked_fill_(right, 0)
    return Comparison(got, want, bound)
