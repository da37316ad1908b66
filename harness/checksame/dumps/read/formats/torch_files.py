"""The two layouts of torch.save: a zip file, and the older run of pickles followed by storages."""

import io
from functools import lru_cache
from typing import Any, BinaryIO

from checksame.dumps.dtypes import storage_of
from checksame.dumps.read.formats import pickles
from checksame.dumps.read.formats.objects import Decoder, storage_dtype
from checksame.dumps.read.formats.storage import Archive, Bytes, FileRange, Unreadable

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_CACHED_PICKLE_BYTES = 512


def holds_pickle(archive: Archive) -> bool:
    return any(name.endswith("/data.pkl") for name in archive.names)


def read_zip(archive: Archive) -> Any:
    root = min((name for name in archive.names if name.endswith("/data.pkl")), key=len).removesuffix(
        "data.pkl"
    )
    order = f"{root}byteorder"
    big_endian = order in archive.names and archive.member(order).size == len("big")
    member = archive.member(f"{root}data.pkl")
    data = bytes(member.fetch(0, member.size))
    parsed = _parse_small(data) if len(data) <= _CACHED_PICKLE_BYTES else pickles.parse(io.BytesIO(data))
    return Decoder(lambda key: archive.member(f"{root}data/{key}"), big_endian).tree(parsed)


def read_legacy(file: BinaryIO, whole: FileRange) -> Any:
    stream = pickles.Bounded(file, whole.size)
    if pickles.parse(stream) != _LEGACY_MAGIC:
        raise Unreadable("a pickle that torch.save did not write")
    references: list[Any] = []
    _version, _system, parsed, keys = (pickles.parse(stream, references) for _ in range(4))
    element_bytes = {key: storage_of(storage_dtype(kind)).itemsize for _, kind, key, *_ in references}
    storages: dict[str, Bytes] = {}
    for key in keys:  # each storage is its element count, then its elements
        size = int.from_bytes(file.read(8), "little") * element_bytes[key]
        storages[key] = whole.part(file.tell(), size)
        file.seek(size, io.SEEK_CUR)
    return Decoder(storages.__getitem__).tree(parsed)


@lru_cache(maxsize=256)
def _parse_small(data: bytes) -> Any:
    """Parse a pickle and cache the result: a dump's thousands of bare tensors of one shape share a pickle."""
    return pickles.parse(io.BytesIO(data))
