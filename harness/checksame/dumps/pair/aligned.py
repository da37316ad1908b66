"""Loads a pair of tensors and gives them one shape: lost types restored, axes lined up, the slice taken."""

from dataclasses import dataclass, field

import numpy as np

from checksame.dumps.dtypes import FP8, RAW8, RAW16, storage_of
from checksame.dumps.entries import Paged
from checksame.dumps.options import Options
from checksame.dumps.pair import shapes
from checksame.dumps.pair.pairing import Pair
from checksame.dumps.read.formats import Unreadable
from checksame.dumps.tensors import Lazy, Shape, Tensor, scratch


class Mismatch(Exception):
    """The two values cannot be compared element by element, which is itself a finding."""


@dataclass
class Aligned:
    a: Tensor
    b: Tensor
    remarks: list[str] = field(default_factory=list)
    taken: list[range] | None = None  # by the slice, of each axis
    paged: tuple[Paged | None, Paged | None] = (None, None)

    def index(self, place: int) -> list[int]:
        """Convert a flat index into an index for each axis, in the tensor as it was before slicing."""
        index = [int(at) for at in np.unravel_index(place, self.a.shape)]
        return [span[at] for span, at in zip(self.taken, index, strict=True)] if self.taken else index


def align(pair: Pair, options: Options) -> Aligned:
    first, second = pair.a.value, pair.b.value
    if not isinstance(first, Lazy) or not isinstance(second, Lazy):
        raise Mismatch(f"A has {_described(first)}, B has {_described(second)}")
    both = Aligned(first.load(), second.load(), paged=(pair.a.paged, pair.b.paged))
    both.remarks += dict.fromkeys(entry.remark for entry in (pair.a, pair.b) if entry.remark)
    if {first.dtype, second.dtype} & {RAW8, RAW16, "bfloat16", *FP8} and (
        first.dtype != second.dtype or "raw" in first.dtype
    ):
        a, b = both.a, both.b
        both.a, both.b = _typed(a, b, options, both.remarks), _typed(b, a, options, both.remarks)
    dumped = pair.a.terms or both.a.dtype, pair.b.terms or both.b.dtype  # not the type of our own sums
    if dumped[0] != dumped[1]:
        both.remarks.append("A is {} and B is {}".format(*dumped))
    _line_up(both)
    if pair.a.left_out is not None and both.a.shape == both.b.shape:
        both.a, both.b = (_without_rows(side, pair.a.left_out, first.shape) for side in (both.a, both.b))
    if (index := options.slices.get(pair.key.name, pair.a.file)) is not None:
        _take(both, index)
        _line_up(both)
    if both.a.shape != both.b.shape:
        hint = shapes.mismatch_hint(both.a.shape, both.b.shape)
        if all(both.paged) and len(both.a.raw) != len(both.b.raw):
            hint = "the caches hold different numbers of tokens"
        raise Mismatch(f"shapes {list(both.a.shape)} and {list(both.b.shape)}: {hint}")
    return both


def _without_rows(tensor: Tensor, left_out: np.ndarray, shape: Shape) -> Tensor:
    """Return a copy in which the rows that are left out hold zeros, so that they agree."""
    copy = scratch(shape, tensor.raw.dtype)
    np.copyto(copy, tensor.raw.reshape(shape), where=~left_out)
    return Tensor(copy.reshape(tensor.shape), tensor.dtype)


def _described(value: Lazy | str) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Lazy) else value[:80]


def _typed(tensor: Tensor, other: Tensor, options: Options, remarks: list[str]) -> Tensor:
    """Restore the dtype of a tensor that was saved without it.

    NumPy has neither bf16 nor fp8, so they are saved as raw bytes or as integers of their size.
    """
    size, given = tensor.raw.itemsize, options.raw_dtype
    theirs = other.dtype if other.dtype in ("bfloat16", *FP8) and other.raw.itemsize == size else None
    if tensor.dtype not in (RAW8, RAW16) and not (theirs and tensor.dtype in ("uint8", "uint16", "int16")):
        return tensor
    if given and storage_of(given).itemsize == size:
        dtype, why = given, "as --raw-dtype says"
    elif theirs:
        dtype, why = theirs, "like the other side"
    elif size == 2:
        dtype, why = "bfloat16", "the usual cause (--raw-dtype overrides it)"
    elif other.dtype == RAW8 and all(map(np.array_equal, tensor.pieces(), other.pieces())):
        remarks.append("one-byte values saved without their type are compared as bytes")
        return Tensor(tensor.raw, "uint8")
    else:
        raise Unreadable(
            "one-byte values were saved without their type; name it with --raw-dtype, such as e4m3"
        )
    remarks.append(f"{size}-byte values saved without their type are read as {dtype}, {why}")
    return Tensor(tensor.raw.view(storage_of(dtype)), dtype)


def _line_up(both: Aligned) -> None:
    a, b = both.a.shape, both.b.shape
    if a == b or (both.taken and len(a) == len(b)):
        return
    if (shape := shapes.common_shape(a, b)) is None:
        both.a = shapes.reshaped(both.a, shapes.with_axes(a, len(b)))
        both.b = shapes.reshaped(both.b, shapes.with_axes(b, len(a)))
        return
    how = "axes of size 1 dropped" if shapes.squeezed(a) == shapes.squeezed(b) else "merged axes split"
    both.remarks.append(f"{how} to align shapes")
    both.a, both.b, both.taken = shapes.reshaped(both.a, shape), shapes.reshaped(both.b, shape), None


def _take(both: Aligned, index: tuple) -> None:
    taken = []
    for tensor in (both.a, both.b):
        if (spans := shapes.spans(index, tensor.shape)) is None:
            raise Unreadable(
                f"the slice has more axes than the shape {list(tensor.shape)}; try --slice NAME=..."
            )
        if not all(spans):
            raise Unreadable(f"the slice of the shape {list(tensor.shape)} is empty")
        taken.append(spans)
    both.a, both.b, both.taken = shapes.sliced(both.a, taken[0]), shapes.sliced(both.b, taken[1]), taken[0]
    both.remarks.append("only a slice is compared")
