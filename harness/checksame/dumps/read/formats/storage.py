"""Where a tensor's bytes lie, and the limits that every format shares."""

import math
import mmap
import os
import struct
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any, BinaryIO, Protocol

import numpy as np

from checksame.dumps.dtypes import storage_of
from checksame.dumps.tensors import PIECE, Lazy, scratch

MAX_DEPTH = 32
MAX_ENTRIES = 100_000
_MAX_AXES = 30
_MAX_BROADCAST = 1 << 30  # elements of a view that is larger than its storage
_KEPT_BYTES = 1024
_MAP_FROM_BYTES = 1 << 20  # below this, reading is quicker than mapping


class Unreadable(Exception):
    """A file, or a part of one, cannot be read. The message is the cause."""


class Bytes(Protocol):
    @property
    def size(self) -> int: ...

    def fetch(self, start: int, size: int) -> Any:
        """A buffer of exactly `size` bytes."""


@dataclass(frozen=True, slots=True)
class FileRange:
    path: str
    start: int
    size: int

    def part(self, start: int, size: int) -> "FileRange":
        if start < 0 or size < 0 or start + size > self.size:
            raise Unreadable(f"truncated: it needs {start + size:,} bytes and has {self.size:,}")
        return FileRange(self.path, self.start + start, size)

    def fetch(self, start: int, size: int) -> Any:
        start += self.start
        with open(self.path, "rb", buffering=0) as file:
            if size < _MAP_FROM_BYTES:
                data: Any = os.pread(file.fileno(), size, start)
            else:
                data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))[start : start + size]
        if len(data) != size:
            raise Unreadable("the file shrank while it was being compared")
        return data


@dataclass(frozen=True, slots=True)
class CompressedMember:
    path: str
    name: str
    size: int

    def fetch(self, start: int, size: int) -> Any:
        data = scratch((size,), np.dtype(np.uint8))
        with zipfile.ZipFile(self.path) as archive, archive.open(self.name) as member:
            member.seek(start)
            for at in range(0, size, PIECE):
                data[at : at + PIECE] = np.frombuffer(member.read(min(PIECE, size - at)), np.uint8)
        return data


@dataclass(frozen=True, slots=True)
class InMemory:
    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)

    def fetch(self, start: int, size: int) -> Any:
        return memoryview(self.data)[start : start + size]


def whole_file(path: str, file: BinaryIO) -> FileRange:
    return FileRange(path, 0, os.fstat(file.fileno()).st_size)


class Archive:
    """A zip file whose stored members are read in place."""

    def __init__(self, path: str, file: BinaryIO) -> None:
        self._file, self._whole = file, whole_file(path, file)
        try:
            self._zip = zipfile.ZipFile(file)
        except zipfile.BadZipFile as error:
            raise Unreadable("truncated or damaged: its zip directory cannot be read") from error
        self.names = self._zip.namelist()
        check_count(len(self.names))

    def member(self, name: str) -> Bytes:
        info = self._zip.getinfo(name)
        if info.compress_type == zipfile.ZIP_DEFLATED and info.file_size <= 1100 * self._whole.size:
            return CompressedMember(self._whole.path, name, info.file_size)  # deflate packs 1032 to 1 at best
        header = os.pread(self._file.fileno(), 30, info.header_offset)
        signature, name_size, extra_size = struct.unpack("<4s22xHH", header)
        if signature != b"PK\x03\x04" or info.compress_type != zipfile.ZIP_STORED:
            raise Unreadable(f"its member {name} is damaged, or compressed by an unsupported method")
        return self._whole.part(info.header_offset + 30 + name_size + extra_size, info.file_size)

    def open(self, name: str) -> IO[bytes]:
        self.member(name)
        return self._zip.open(name)


def check_count(entries: int) -> None:
    if entries > MAX_ENTRIES:
        raise Unreadable(f"more than {MAX_ENTRIES:,} entries, the limit for one file")


def dense_strides(shape: Sequence[int], fortran: bool = False) -> list[int]:
    _check_sizes(shape)
    return [math.prod(shape[:axis] if fortran else shape[axis + 1 :]) for axis in range(len(shape))]


def view(
    source: Bytes,
    dtype: str,
    shape: Sequence[int],
    strides: Sequence[int],
    start: int,
    big_endian: bool = False,
) -> Lazy:
    """The tensor at byte `start` of `source`, checked to lie inside it. Strides count elements."""
    _check_sizes(shape)
    _check_sizes([*strides, start])
    element = storage_of(dtype).newbyteorder(">") if big_endian else storage_of(dtype)
    shape, count = tuple(shape), math.prod(shape)
    if count == 0:
        empty = np.empty(shape, element)
        return Lazy(shape, dtype, lambda: empty)
    reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    size = reach * element.itemsize
    if start + size > source.size:
        raise Unreadable(f"truncated: a tensor needs {start + size:,} bytes and has {source.size:,}")
    if count > max(reach, _MAX_BROADCAST):
        raise Unreadable(f"a broadcast view of more than {_MAX_BROADCAST:,} elements, the limit")
    steps = tuple(stride * element.itemsize for stride in strides)

    def read() -> np.ndarray:
        return np.ndarray(shape, element, source.fetch(start, size), 0, steps)

    return Lazy(shape, dtype, read, pickled=isinstance(source, InMemory) and size > _KEPT_BYTES)


def _check_sizes(sizes: Sequence[int]) -> None:
    if len(sizes) > _MAX_AXES or not all(type(size) is int and 0 <= size < 1 << 62 for size in sizes):
        raise Unreadable("damaged: a tensor has an impossible shape")
