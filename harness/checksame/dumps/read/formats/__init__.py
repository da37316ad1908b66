"""Reads tensor files without torch and without running anything in them. Only headers are read at first."""

import os
import struct
import zipfile
import zlib
from functools import lru_cache, reduce
from operator import getitem
from typing import Any, BinaryIO

from checksame.dumps.read.formats import numpy_files, safetensors_files, torch_files
from checksame.dumps.read.formats.storage import Archive, Unreadable, whole_file
from checksame.dumps.tensors import Lazy

__all__ = ["DAMAGE", "SUFFIXES", "Unreadable", "cause_of", "read_file"]

SUFFIXES = (".pt", ".pth", ".bin", ".safetensors", ".npy", ".npz")
# What the parsers, NumPy and the standard library raise when a field is not what the format promises.
DAMAGE = (
    Unreadable,
    OSError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    EOFError,
    SyntaxError,
    RuntimeError,
    MemoryError,
    struct.error,
    zlib.error,
    zipfile.BadZipFile,
)


def read_file(path: str) -> Any:
    """A tree of dicts and lists. A leaf is a Lazy tensor, a number, text, None, or an Unreadable part."""
    return _let_go(_parse(path), path, ())


def _let_go(tree: Any, path: str, keys: tuple) -> Any:
    """Replace the tree's pickled NumPy arrays by lazy tensors that parse the file again when read.

    An array inside a pickle cannot be memory-mapped, and would otherwise stay in memory.
    """
    if isinstance(tree, dict | list):
        for key in tree.keys() if isinstance(tree, dict) else range(len(tree)):
            tree[key] = _let_go(tree[key], path, (*keys, key))
    elif isinstance(tree, Lazy) and tree.pickled:

        def read() -> Any:
            return reduce(getitem, keys, _parse_again(path, os.stat(path).st_ctime_ns)).read()

        return Lazy(tree.shape, tree.dtype, read)
    return tree


@lru_cache(maxsize=3)  # one file of each side
def _parse_again(path: str, _changed: int) -> Any:
    return _parse(path)


def _parse(path: str) -> Any:
    try:
        with open(path, "rb") as file:
            return _read_by_content(path, file)
    except DAMAGE as error:
        raise Unreadable(cause_of(error)) from error


def cause_of(error: BaseException) -> str:
    if isinstance(error, Unreadable):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return f"damaged ({str(error)[:120] or type(error).__name__})"


def _read_by_content(path: str, file: BinaryIO) -> Any:
    head = file.read(32)
    file.seek(0)
    if not head:
        raise Unreadable("the file is empty")
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        return safetensors_files.read(file, whole_file(path, file))
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        archive = Archive(path, file)
        return (
            torch_files.read_zip(archive)
            if torch_files.holds_pickle(archive)
            else numpy_files.read_npz(archive)
        )
    if head.startswith(b"\x93NUMPY"):
        return numpy_files.read_npy(file, whole_file(path, file))
    if head.startswith(b"\x80"):
        return torch_files.read_legacy(file, whole_file(path, file))
    if head.startswith(b"version https://git-lfs"):
        raise Unreadable("a Git LFS pointer, not the data")
    raise Unreadable("not a torch, safetensors or NumPy file")
