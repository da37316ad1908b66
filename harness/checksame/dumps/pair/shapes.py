"""Lines up shapes that differ only in spelling, and says how others differ."""

import math
from itertools import accumulate, pairwise
from operator import mul
from typing import Any

from checksame.dumps.tensors import Shape, Tensor


def common_shape(a: Shape, b: Shape) -> Shape | None:
    """The shape that both have once axes of size 1 are dropped and merged axes are split again."""
    if a == b:
        return a
    if squeezed(a) == squeezed(b):
        return min(a, b, key=len)
    if math.prod(a) != math.prod(b) or not math.prod(a):
        return None
    cuts_a, cuts_b = ({1, *accumulate(shape, mul)} for shape in (a, b))
    for low, high in pairwise(sorted(cuts_a & cuts_b)):
        if all(any(low < cut < high for cut in cuts) for cuts in (cuts_a, cuts_b)):
            return None  # both split this stretch, differently
    return tuple(high // low for low, high in pairwise(sorted(cuts_a | cuts_b)))


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def with_axes(shape: Shape, count: int) -> Shape:
    """Drop leading axes of size 1, but keep at least `count` axes."""
    while len(shape) > count and shape[0] == 1:
        shape = shape[1:]
    return shape


def reshaped(tensor: Tensor, shape: Shape) -> Tensor:
    return tensor if tensor.shape == shape else Tensor(tensor.raw.reshape(shape), tensor.dtype)


def spans(index: tuple[Any, ...], shape: Shape) -> list[range] | None:
    """What a slice takes of each axis; None if it has more axes than the shape."""
    spare = len(shape) - sum(part is not Ellipsis for part in index)
    if spare < 0:
        return None
    at = index.index(Ellipsis) if Ellipsis in index else len(index)
    parts = [*index[:at], *[slice(None)] * spare, *index[at + 1 :]]
    return [range(size)[part] for size, part in zip(shape, parts, strict=True)]


def sliced(tensor: Tensor, taken: list[range]) -> Tensor:
    index = tuple(slice(span.start, span.stop if span.stop >= 0 else None, span.step) for span in taken)
    return Tensor(tensor.raw[(*index, ...)], tensor.dtype)


def mismatch_hint(a: Shape, b: Shape) -> str:
    if sorted(squeezed(a)) == sorted(squeezed(b)):
        return "one side looks transposed"
    if math.prod(a) == math.prod(b):
        return "as many elements, grouped differently"
    a, b = with_axes(a, len(b)), with_axes(b, len(a))
    if len(a) != len(b):
        a, b = squeezed(a), squeezed(b)
    axes = [axis for axis, sizes in enumerate(zip(a, b, strict=False)) if sizes[0] != sizes[1]]
    if len(a) != len(b) or len(axes) != 1:
        return "the shapes are unrelated"
    (axis,) = axes
    (small, smaller), (large, larger) = sorted([(a[axis], "A"), (b[axis], "B")])
    if small == 0:
        return f"{smaller} is empty"
    padded = f"{larger} may be padded along axis {axis}: --slice '{':,' * axis}:{small}' compares the rest"
    return padded if large % small else f"{smaller} may be one shard of {large // small}, or {padded}"


def text_of(shape: Shape) -> str:
    return str(list(shape))
