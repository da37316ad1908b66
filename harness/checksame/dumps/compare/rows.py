"""The error of each row of two tensors of one shape: e = |a - b| / max(|a|, |b|, median row norm / 4).

This is the hot loop. It works on chunks that fit a core's cache, and keeps nothing for each row.
"""

import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from checksame.dumps.dtypes import FLOATS, coarser, decode, widened_from
from checksame.dumps.tensors import Tensor

_CHUNK = 1 << 16
_MAX_ROW = 1 << 18
_MAX_VECTOR = 1024  # a longer vector may be many tokens, flattened
_CUT_ROW = 128
_SAMPLED_ROWS, _PROFILE_ROWS = 64, 2048  # for the median norm, and for quantiles of the error
_MASK = -65504.0  # scores are masked with a type's lowest value or -1e9, which would swamp their row's norm
_SMALLEST_FAST_NORM = 1e-12  # squares of smaller values underflow in fp32
# The bits of +infinity, below those of every NaN.
_INFINITY_BITS = {"bfloat16": 0x7F80, "float16": 0x7C00}
_NONE = np.zeros(0)


@dataclass(slots=True)
class Measure:
    """What one pass over a pair finds. Places are indices into the flattened tensor."""

    equal: bool = True
    error: float = 0.0  # of the worst row, over elements that are finite on both sides
    worst_row: int = 0  # place of its first element
    worst_share: float = 0.0  # the same as a share of the tensor, which tells its token whatever the width
    typical: float = 0.0  # the median error of the rows that differ
    differing_rows: int = 0  # among those sampled for that
    first_unshared: int | None = None  # a NaN or infinity that the other side lacks
    nans: tuple[int, int] = (0, 0)
    first_nan: int | None = None
    errors: np.ndarray = field(default_factory=lambda: _NONE)  # of every row, if they were asked for

    def of_rows(self, chosen: np.ndarray, width: int) -> "Measure":
        errors = np.where(chosen, self.errors, 0)
        part = Measure(error=float(errors.max()), worst_row=int(errors.argmax()) * width, errors=errors)
        part.summarise(errors)
        return part

    def summarise(self, errors: np.ndarray) -> None:
        errors = np.sort(errors)
        errors = errors[errors.searchsorted(0, side="right") :]
        self.differing_rows = len(errors)
        self.typical = float(errors[(len(errors) - 1) // 2]) if len(errors) else 0.0


class Rows:
    def __init__(self, a: Tensor, b: Tensor) -> None:
        self.a, self.b, self.size = a, b, a.raw.size
        last = a.shape[-1] if a.shape else 1
        self.width = _CUT_ROW if last > (_MAX_VECTOR if a.raw.ndim == 1 else _MAX_ROW) else max(last, 1)
        self._chunk = max(_CHUNK // self.width, 1) * self.width
        self._same_type = a.dtype == b.dtype and a.raw.dtype == b.raw.dtype
        self._fits_fp32 = all(t.dtype in FLOATS and t.dtype != "float64" for t in (a, b))

    def chunks(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Whole rows of raw elements, flat, with the place of the first."""
        for start in range(0, self.size, self._chunk):
            yield start, self.a.flat(start, start + self._chunk), self.b.flat(start, start + self._chunk)

    def same_bits(self, raw_a: np.ndarray, raw_b: np.ndarray) -> bool:
        if not self._same_type or raw_a[:32].tobytes() != raw_b[:32].tobytes():
            return False
        word = np.uint64 if raw_a.nbytes % 8 == 0 else np.uint8
        return bool((raw_a.view(word) == raw_b.view(word)).all())

    def wide(self, raw_a: np.ndarray, raw_b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Both sides in double precision, as fresh arrays."""
        a, b = decode(raw_a, self.a.dtype), decode(raw_b, self.b.dtype)
        wide = np.result_type(a, b, np.float64)
        return a.astype(wide), b.astype(wide)

    def row(self, start: int) -> tuple[np.ndarray, np.ndarray]:
        return self.wide(self.a.flat(start, start + self.width), self.b.flat(start, start + self.width))

    @cached_property
    def precision(self) -> str | None:
        """The coarser type that the values were computed in; None for integers."""
        a, b = (
            (widened_from(sample.reshape(-1)[:4096]) if t.dtype in ("float32", "float64") else None)
            or t.dtype
            for t, sample in zip((self.a, self.b), self.samples, strict=True)
        )
        return coarser(a, b)

    @cached_property
    def floor(self) -> float:
        """The smallest denominator of a row's relative error: small rows carry the rounding of large ones."""
        medians = [_median_norm(sample) for sample in self.samples]
        stored = coarser(self.a.dtype, self.b.dtype) or "float64"
        subnormal = 2.0 ** FLOATS[stored].min_exponent * math.sqrt(self.width)
        return max(min(medians) / 4, subnormal)

    @property
    def rms(self) -> float:
        """The root mean square of a typical row's elements."""
        return 4 * self.floor / math.sqrt(self.width)

    @property
    def holds_integers(self) -> bool:
        """Whether one side is integers, which the other side's type can hold exactly if it is a float."""
        return any(t.raw.dtype.kind in "iub" and t.dtype not in FLOATS for t in (self.a, self.b))

    def measure(self, keep_errors: bool = False) -> Measure:
        found, sampled = Measure(), []
        if keep_errors:
            found.errors = np.zeros(-(-self.size // self.width), np.float32)
        stride = self.size // self.width // _PROFILE_ROWS | 1  # odd, so that it does not keep to one head
        for start, raw_a, raw_b in self.chunks():
            if self.same_bits(raw_a, raw_b):
                if _may_hold_nan(raw_a, self.a.dtype):
                    self._inspect(found, start, raw_a, raw_b)
                continue
            errors = self._fast_errors(raw_a, raw_b)
            if errors is None:
                self._inspect(found, start, raw_a, raw_b)
                errors = self.errors(raw_a, raw_b)
            if keep_errors:
                found.errors[start // self.width :][: len(errors)] = errors
            sampled.append(errors[-(start // self.width) % stride :: stride].copy())
            worst = int(errors.argmax())
            if errors[worst] > found.error:
                found.equal, found.error = False, float(errors[worst])
                found.worst_row = start + worst * self.width
                found.worst_share = found.worst_row / self.size
        if found.error:
            found.summarise(np.concatenate(sampled))
        return found

    def errors(self, raw_a: np.ndarray, raw_b: np.ndarray) -> np.ndarray:
        """Each row's error, whatever the values: masks and elements that are not finite are left out."""
        a, b = (self._as_rows(side) for side in self.wide(raw_a, raw_b))
        left_out = ~(np.isfinite(a) & np.isfinite(b)) | ((a.real <= _MASK) & (a == b))
        a[left_out] = b[left_out] = 0
        scale = np.maximum(np.maximum(abs(a), abs(b)).max(axis=1, keepdims=True), self.floor)
        a, b = a / scale, b / scale
        norms = np.maximum(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))
        return np.linalg.norm(a - b, axis=1) / np.maximum(norms, self.floor / scale[:, 0])

    def _fast_errors(self, raw_a: np.ndarray, raw_b: np.ndarray) -> np.ndarray | None:
        """Return each row's error, computed in fp32, or None if the values need the care of `errors`."""
        if not self._fits_fp32 or self.floor < _SMALLEST_FAST_NORM or len(raw_a) % self.width:
            return None
        a = _to_fp32(raw_a, self.a.dtype, _BUFFERS.a).reshape(-1, self.width)
        b = _to_fp32(raw_b, self.b.dtype, _BUFFERS.b).reshape(-1, self.width)
        squares = np.maximum(_row_squares(a), _row_squares(b))
        if not squares.max() < _MASK**2 * 0.99:
            return None
        differences = _row_squares(np.subtract(a, b, out=a))
        return np.sqrt(differences / np.maximum(squares, self.floor**2)) if differences.any() else None

    def _inspect(self, found: Measure, start: int, raw_a: np.ndarray, raw_b: np.ndarray) -> None:
        a, b = decode(raw_a, self.a.dtype), decode(raw_b, self.b.dtype)
        nan_a, nan_b = np.isnan(a), np.isnan(b)
        unequal = (a != b) & ~(nan_a & nan_b)
        unshared = unequal & ~(np.isfinite(a) & np.isfinite(b))
        found.equal = found.equal and not unequal.any()
        found.nans = (found.nans[0] + int(nan_a.sum()), found.nans[1] + int(nan_b.sum()))
        if found.first_unshared is None and unshared.any():
            found.first_unshared = start + int(unshared.argmax())
        if found.first_nan is None and any(found.nans):
            found.first_nan = start + int((nan_a | nan_b).argmax())

    def _as_rows(self, flat: np.ndarray) -> np.ndarray:
        short = -len(flat) % self.width
        return (np.pad(flat, (0, short)) if short else flat).reshape(-1, self.width)

    @cached_property
    def samples(self) -> tuple[np.ndarray, np.ndarray]:
        """A sample of rows from all over each tensor. Golden-ratio spacing avoids hitting the same heads."""
        count = self.size // self.width
        wanted = min(_SAMPLED_ROWS, max(_CHUNK // self.width, 5))
        picks = (
            np.arange(count)
            if count <= wanted
            else (np.arange(wanted) * 0.6180339887 % 1 * count).astype(int)
        )
        return self._picked(self.a, picks), self._picked(self.b, picks)

    def _picked(self, tensor: Tensor, picks: np.ndarray) -> np.ndarray:
        count = self.size // self.width
        if tensor.raw.flags.c_contiguous:
            raw = tensor.flat(0, count * self.width).reshape(count, self.width)[picks]
        else:
            raw = np.stack([tensor.flat(row * self.width, (row + 1) * self.width) for row in picks.tolist()])
        return decode(raw, tensor.dtype)


def _median_norm(sample: np.ndarray) -> float:
    """Return the median norm of the rows that hold something: unused ones are often zero or NaN."""
    norms = np.sqrt(_row_squares(sample)) if sample.dtype == np.float32 else None
    if norms is None or not _SMALLEST_FAST_NORM < norms.min() <= norms.max() < -_MASK * 0.99:
        sizes = abs(sample.astype(np.result_type(sample, np.float64)))
        sizes[~np.isfinite(sizes) | (sample.real <= _MASK)] = 0
        peaks = sizes.max(axis=1)
        norms = np.linalg.norm(sizes[peaks > 0] / peaks[peaks > 0, None], axis=1) * peaks[peaks > 0]
    return min(float(np.sort(norms)[(len(norms) - 1) // 2]), 1e300) if len(norms) else 0.0


class _Buffers(threading.local):
    """Used again for every chunk: fresh arrays of this size cost more in page faults than the arithmetic."""

    def __init__(self) -> None:
        self.a, self.b = np.empty((2, _MAX_ROW), np.float32)


_BUFFERS = _Buffers()


def _to_fp32(raw: np.ndarray, dtype: str, buffer: np.ndarray) -> np.ndarray:
    numbers = buffer[: len(raw)]
    if dtype == "bfloat16":
        bits = numbers.view(np.uint32)
        bits[:] = raw
        bits <<= 16
    else:
        numbers[:] = decode(raw, dtype)
    return numbers


def _row_squares(rows: np.ndarray) -> np.ndarray:
    return (rows[:, None, :] @ rows[:, :, None]).reshape(-1)  # BLAS, which is quicker than einsum


def _may_hold_nan(raw: np.ndarray, dtype: str) -> bool:
    if dtype in _INFINITY_BITS and raw.dtype.isnative:
        infinity = _INFINITY_BITS[dtype]
        return bool(raw.view(np.int16).max() > infinity or raw.view(np.uint16).max() > 0x8000 | infinity)
    return coarser(dtype, dtype) is not None and bool(np.isnan(decode(raw, dtype).max()))
