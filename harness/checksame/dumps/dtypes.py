"""Element types, with those that NumPy lacks (bf16, fp8) held as their bits."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from checksame.errors import ChecksameError


@dataclass(frozen=True)
class FloatFormat:
    fraction_bits: int
    min_exponent: int  # of the smallest normal number

    @property
    def roundoff(self) -> float:
        return 2.0 ** -(self.fraction_bits + 1)


FLOATS = {
    "float64": FloatFormat(52, -1022),
    "float32": FloatFormat(23, -126),
    "float16": FloatFormat(10, -14),
    "bfloat16": FloatFormat(7, -126),
    "float8_e4m3fn": FloatFormat(3, -6),
    "float8_e4m3fnuz": FloatFormat(3, -7),
    "float8_e5m2": FloatFormat(2, -14),
    "float8_e5m2fnuz": FloatFormat(2, -15),
}
FP8 = tuple(name for name in FLOATS if name.startswith("float8"))
# NumPy saves bf16 and fp8 as anonymous bytes. Packed fp4 and exponent-only scales compare as integers.
RAW8, RAW16 = "raw8", "raw16"
_BITS = {"bfloat16": "u2", RAW16: "u2", RAW8: "u1", "float8_e8m0fnu": "u1", "float4_e2m1fn_x2": "u1"}
_BITS |= dict.fromkeys(FP8, "u1")
_NATIVE = {"bool", "float16", "float32", "float64", "complex64", "complex128"}
_NATIVE |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_SHORT_NAMES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
    "fp8": "float8_e4m3fn",
    "fp64": "float64",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
}


@cache
def storage_of(dtype: str) -> np.dtype:
    if dtype not in _BITS and dtype not in _NATIVE:
        raise ValueError(f"unsupported element type {dtype}")
    return np.dtype(_BITS.get(dtype, dtype))


def float_named(name: object) -> str:
    """Takes "bf16", "bfloat16" or torch.bfloat16."""
    text = str(name).lower().removeprefix("torch.")
    if (dtype := _SHORT_NAMES.get(text, text)) not in FLOATS:
        raise ChecksameError(f"{name!r} is not a floating-point type; use one of {', '.join(_SHORT_NAMES)}")
    return dtype


def decode(raw: np.ndarray, dtype: str) -> np.ndarray:
    """The numbers that `raw` stands for, in a type of NumPy's own."""
    if dtype == "bfloat16":
        bits = raw.astype(np.uint32)
        bits <<= 16
        return bits.view(np.float32)
    if dtype in FP8:
        return _fp8_values(dtype)[raw]
    return raw


@cache
def _fp8_values(dtype: str) -> np.ndarray:
    form = FLOATS[dtype]
    codes = np.arange(256)
    exponent, fraction = np.divmod(codes & 0x7F, 1 << form.fraction_bits)
    significand = fraction / (1 << form.fraction_bits) + (exponent > 0)
    values = significand * 2.0 ** (np.maximum(exponent, 1) - 1 + form.min_exponent)
    if dtype.endswith("fnuz"):
        values[0x80] = np.nan
    elif dtype.endswith("fn"):
        values[[0x7F, 0xFF]] = np.nan
    else:
        values[exponent == 31] = [np.inf, np.nan, np.nan, np.nan] * 2
    return np.where(codes < 0x80, values, -values).astype(np.float32)


def coarser(a: str, b: str) -> str | None:
    """The less precise of the floating-point types among two; None if neither is one."""
    parts = ({"complex64": "float32", "complex128": "float64"}.get(d, d) for d in (a, b))
    return min((d for d in parts if d in FLOATS), key=lambda d: FLOATS[d].fraction_bits, default=None)


def widened_from(sample: np.ndarray) -> str | None:
    """The 16-bit type that fp32 or fp64 values were evidently converted from, as `.float().numpy()` does.

    They must all fit it, and many must need its last bit: small whole numbers fit every type.
    """
    sample = sample[np.isfinite(sample)]
    significands = np.frexp(sample.astype(np.float64))[0]
    for dtype in ("bfloat16", "float16"):
        scaled = significands * 2.0 ** (FLOATS[dtype].fraction_bits + 1)
        if (scaled == np.rint(scaled)).all():
            needy = sample[scaled % 2 == 1]
            return dtype if len(np.unique(needy[needy != np.rint(needy)])) >= 4 else None
    return None
