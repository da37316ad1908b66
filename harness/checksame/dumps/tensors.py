"""Tensors that stay on disk until they are compared, and are then read a piece at a time."""

import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from checksame.dumps.dtypes import decode

Shape = tuple[int, ...]
PIECE = 1 << 20  # elements handled at once where speed is not at stake
_IN_MEMORY_BYTES = 32 << 20


@dataclass(frozen=True, slots=True)
class Tensor:
    """A NumPy array with the name of its element type. bf16 and fp8 are held as bits.

    `raw` is often a read-only view of a mapped file, with any strides.
    """

    raw: np.ndarray
    dtype: str

    @property
    def shape(self) -> Shape:
        return self.raw.shape

    def numbers(self) -> np.ndarray:
        return decode(self.raw, self.dtype)

    def flat(self, start: int, stop: int) -> np.ndarray:
        """Raw elements `start` to `stop` in row-major order, contiguous. Copies no more than those."""
        return _flat_range(self.raw, start, min(stop, self.raw.size))

    def pieces(self) -> Iterator[np.ndarray]:
        for start in range(0, self.raw.size, PIECE):
            yield decode(self.flat(start, start + PIECE), self.dtype)


@dataclass(frozen=True, slots=True)
class Lazy:
    shape: Shape
    dtype: str
    read: Callable[[], np.ndarray]
    from_python: bool = False  # made of plain numbers, whose type says nothing of their precision
    pickled: bool = False  # its bytes were part of a pickle, and are in memory

    @classmethod
    def of(cls, array: np.ndarray) -> "Lazy":
        return cls(array.shape, array.dtype.name, lambda: array, from_python=True)

    def load(self) -> Tensor:
        return Tensor(self.read(), self.dtype)


def scratch(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Zeros. A large array lives in an unnamed temporary file, so that memory stays bounded."""
    if math.prod(shape) * dtype.itemsize <= _IN_MEMORY_BYTES:
        return np.zeros(shape, dtype)
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


def _flat_range(array: np.ndarray, start: int, stop: int) -> np.ndarray:
    if array.flags.c_contiguous:
        return array.reshape(-1)[start:stop]
    if array.ndim == 1:
        return np.ascontiguousarray(array[start:stop])
    inner = array.size // len(array)
    first, last = start // inner, (stop - 1) // inner
    if first == last:
        return _flat_range(array[first], start - first * inner, stop - first * inner)
    head = _flat_range(array[first], start - first * inner, inner)
    tail = _flat_range(array[last], 0, stop - last * inner)
    return np.concatenate([head, array[first + 1 : last].reshape(-1), tail], dtype=array.dtype)
