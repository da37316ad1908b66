""".npy and .npz. NumPy's own loader refuses e5m2, cannot map a member of an archive, and runs pickles."""

import ast
import math
import warnings
from functools import lru_cache
from typing import IO, Any

from checksame.dumps.read.formats import pickles
from checksame.dumps.read.formats.objects import Decoder, numpy_array
from checksame.dumps.read.formats.storage import Archive, Bytes, Unreadable

_MAX_HEADER_BYTES = 10_000  # as in NumPy


def read_npy(file: IO[bytes], source: Bytes) -> Any:
    magic = file.read(8)
    if magic[:6] != b"\x93NUMPY" or magic[6] not in (1, 2, 3):
        raise Unreadable("not an array in version 1, 2 or 3 of the .npy format")
    size = int.from_bytes(file.read(2 if magic[6] == 1 else 4), "little")
    if size > _MAX_HEADER_BYTES or len(text := file.read(size)) != size:
        raise Unreadable("truncated or damaged in its header")
    header = _parse_header(text)
    if not isinstance(header["descr"], str):
        raise Unreadable("a structured array, which is not supported")
    if header["descr"] == "|O" and math.prod(header["shape"]):
        return Decoder().tree(pickles.parse(file))
    return numpy_array(source, header["descr"], header["shape"], header["fortran_order"], file.tell())


def read_npz(archive: Archive) -> dict[str, Any]:
    if not all(name.endswith(".npy") for name in archive.names):
        raise Unreadable("a zip file that neither torch.save nor numpy.savez wrote")
    arrays = {}
    for name in archive.names:
        with archive.open(name) as member:
            arrays[name.removesuffix(".npy")] = read_npy(member, archive.member(name))
    return arrays


@lru_cache(maxsize=256)
def _parse_header(text: bytes) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text.decode().strip())
