"""safetensors. The library's NumPy interface knows neither bf16 nor fp8, and copies whole tensors."""

import json
from typing import Any, BinaryIO

from checksame.dumps.read.formats.storage import FileRange, Unreadable, check_count, dense_strides, view

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


class Unordered(dict):
    """A mapping whose order says nothing: safetensors sorts its tensors by type and name."""


def read(file: BinaryIO, whole: FileRange) -> Unordered:
    size = whole.part(8, int.from_bytes(file.read(8), "little")).size
    if size > _MAX_HEADER_BYTES:
        raise Unreadable(f"a header of more than {_MAX_HEADER_BYTES:,} bytes, the limit")
    header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    check_count(len(header))
    return Unordered({name: _tensor(fields, whole, 8 + size) for name, fields in header.items()})


def _tensor(fields: dict[str, Any], whole: FileRange, data_start: int) -> Any:
    if fields["dtype"] not in _DTYPES:
        return Unreadable(f"unsupported element type {fields['dtype']}")
    start, stop = fields["data_offsets"]
    source = whole.part(data_start + start, stop - start)
    return view(source, _DTYPES[fields["dtype"]], fields["shape"], dense_strides(fields["shape"]), 0)
