"""The reference: float64 attention on the exact inputs, and how far from it a right kernel may be."""

from checksame.attention.rotation import rotate
from checksame.reference.attention import Truth, expected, truth_of
from checksame.reference.call import Call, Precision, Rounding, rounding_of
from checksame.reference.merge import merge

__all__ = ["Call", "Precision", "Rounding", "Truth", "expected", "merge", "rotate", "rounding_of", "truth_of"]
