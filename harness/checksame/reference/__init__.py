"""The truth: float64 attention on the exact inputs, and how far from it a right kernel may be."""

from checksame.reference.attention import Truth, attend, expected, rounding_of
from checksame.reference.bounds import Rounding
from checksame.reference.merge import merge
from checksame.reference.options import Options, Precision
from checksame.reference.rope import rotate

__all__ = [
    "Options",
    "Precision",
    "Rounding",
    "Truth",
    "attend",
    "expected",
    "merge",
    "rotate",
    "rounding_of",
]
