"""Turns a parsed pickle into plain containers and tensors, knowing how torch and NumPy spell theirs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from checksame.dumps.dtypes import RAW8, RAW16, decode, storage_of
from checksame.dumps.read.formats.pickles import MAX_OPERATIONS, Call, Global, Reference
from checksame.dumps.read.formats.storage import (
    MAX_DEPTH,
    Bytes,
    InMemory,
    Unreadable,
    check_count,
    dense_strides,
    view,
)
from checksame.dumps.tensors import Lazy, scratch

_STORAGES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "UntypedStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
}
_NUMPY_EXTENSIONS = {"V2": RAW16, "V1": RAW8, "f1": "float8_e5m2"}  # how ml_dtypes' types are saved
_MAPPINGS = {"builtins.dict", "collections.OrderedDict", "collections.defaultdict"}
_SEQUENCES = {"torch.Size", "collections.deque", "builtins.list", "builtins.tuple"}
_PLAIN_VALUES = {"torch.device", "builtins.slice", "builtins.range", "builtins.xrange", "builtins.complex"}
_PLAIN_VALUES |= {
    "numpy.dtype",
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
    "torch.torch_version.TorchVersion",
}


def storage_dtype(kind: Global) -> str:
    if (dtype := _STORAGES.get(kind.name.rpartition(".")[2])) is None:
        raise Unreadable(f"unsupported storage type {kind.name}")
    return dtype


def numpy_array(source: Bytes, descr: str, shape: Sequence[int], fortran: bool, start: int) -> Any:
    strides, code = dense_strides(shape, fortran), descr.lstrip("<>|=")
    if code[0] in "USO":
        text = bytes(source.fetch(start, source.size - start))
        return text.decode("utf-32-le" if code[0] == "U" else "latin1", "replace").rstrip("\0")
    if code not in _NUMPY_EXTENSIONS and (code[0] not in "biufc" or not code[1:].isdigit()):
        return Unreadable(f"unsupported element type {descr}")
    return view(
        source, _NUMPY_EXTENSIONS.get(code) or np.dtype(code).name, shape, strides, start, descr[0] == ">"
    )


def _no_storage(key: str) -> Bytes:
    raise Unreadable("a torch tensor pickled inside a NumPy file, which is not supported")


class Decoder:
    def __init__(self, storage: Callable[[str], Bytes] = _no_storage, big_endian: bool = False) -> None:
        self._storage, self._big_endian = storage, big_endian
        self._entries = self._numbers = 0

    def tree(self, node: Any, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise Unreadable(f"nested more than {MAX_DEPTH} deep, the limit")
        self._entries += 1
        check_count(self._entries)
        if isinstance(node, list):
            return self._sequence(node, depth + 1)
        if isinstance(node, Call):
            return self._object(node, depth + 1)
        if isinstance(node, Reference):
            return Unreadable("a bare storage, which has no shape")
        return node.name if isinstance(node, Global) else node

    def _sequence(self, items: list[Any], depth: int) -> Any:
        """Convert a list's items. A list of numbers, such as token ids, becomes one tensor."""
        if not items or not all(isinstance(item, int | float) for item in items):
            return [self.tree(item, depth) for item in items]
        self._numbers += len(items)
        if self._numbers > MAX_OPERATIONS:
            raise Unreadable(f"more than {MAX_OPERATIONS:,} numbers in lists, the limit")
        array = np.array(items)
        return repr(items) if array.dtype == object else Lazy.of(array)

    def _mapping(self, pairs: list[Any], depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in zip(pairs[::2], pairs[1::2], strict=True):
            name = self._text(key, depth)
            while name in mapping:  # 1 and "1"
                name += "'"
            mapping[name] = self.tree(value, depth)
        return mapping

    def _text(self, node: Any, depth: int) -> str:
        if isinstance(node, str):
            return node
        value = self.tree(node, depth)
        if isinstance(node, list):
            return ".".join(self._text(item, depth + 1) for item in node)
        return str(value.load().numbers() if isinstance(value, Lazy) else value)

    def _object(self, call: Call, depth: int) -> Any:
        module, _, name = call.function.rpartition(".")
        if module in ("torch._utils", "torch._tensor") and name.startswith("_rebuild"):
            return self._torch(name, call.args, depth)
        if module.startswith("numpy.") and name in ("_reconstruct", "scalar", "_frombuffer"):
            return self._numpy(name, call, depth)
        if call.pairs or call.function in _MAPPINGS:
            return self._mapping(call.pairs, depth)
        if call.function in _SEQUENCES or call.function in ("builtins.set", "builtins.frozenset"):
            items = [*(call.args[0] if call.args else ()), *call.items]
            if call.function in _SEQUENCES:
                return self._sequence(items, depth)
            return "{" + ", ".join(sorted(self._text(item, depth) for item in items)) + "}"
        if module == "torch.return_types":  # of topk, sort, max: a tuple
            return self.tree(call.args[0], depth)
        if call.function in _PLAIN_VALUES:
            return f"{name}({self._text(call.args, depth)})"
        if call.function in ("_codecs.encode", "builtins.bytes"):
            return _bytes_of(call)
        # A dataclass has a state, a named tuple arguments.
        if call.bare_object or call.function == "types.SimpleNamespace":
            parts = [part for part in (call.args, call.items, call.state) if part]
            return self.tree(parts[0] if len(parts) == 1 else parts, depth - 1 if call.args else depth)
        return Unreadable(f"loading it would run {call.function}, and a pickle's code is never run")

    def _torch(self, name: str, args: list[Any], depth: int) -> Any:
        if name.startswith("_rebuild_parameter"):
            return self.tree(args[0], depth)
        if name.startswith("_rebuild_from_type"):  # a subclass, or a tensor with attributes
            return self.tree(Call(args[0].name, args[2]), depth)
        if name not in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            return Unreadable(f"an unsupported kind of tensor ({name.removeprefix('_rebuild_')})")
        reference, offset, shape, strides = args[:4]
        _, kind, key = reference.fields[:3]
        typed = name.endswith("v3")
        dtype = args[6].name.removeprefix("torch.") if typed else storage_dtype(kind)
        if not isinstance(key, str) or not isinstance(offset, int):
            raise Unreadable("damaged: a tensor names no place in a storage")
        start = offset * storage_of(dtype).itemsize
        tensor = view(self._storage(key), dtype, shape, strides, start, self._big_endian)
        for flags in args[7 if typed else 6 :]:
            for flag in self.tree(flags, depth) or ():
                tensor = _resolved(tensor, flag)
        return tensor

    def _numpy(self, name: str, call: Call, depth: int) -> Any:
        if name == "scalar":
            (kind, data), shape, fortran = call.args, [], False
        elif name == "_frombuffer":
            data, kind, shape, order = call.args
            fortran = order == "F"
        else:
            shape, kind, fortran, data = call.state[-4:]
        if isinstance(data, list):  # an array of objects
            return self.tree(data if shape else data[0], depth)
        if kind.state[3] is not None:
            return Unreadable("a structured array, which is not supported")
        code = kind.args[0]
        if isinstance(code, Call | Global):  # a type from ml_dtypes
            code = f"V{kind.state[5]:d}"
        return numpy_array(InMemory(_bytes_of(data)), "".join([kind.state[1], code]), shape, fortran, 0)


def _bytes_of(node: Any) -> bytes:
    if isinstance(node, Call):  # protocol 2 spells bytes as a call that encodes text
        node = node.args[0] if node.args else b""
    return node.encode("latin1") if isinstance(node, str) else memoryview(node).tobytes()


def _resolved(tensor: Lazy, flag: str) -> Lazy:
    """Apply a tensor's "conj" or "neg" flag. torch does both lazily, and saves such a view with the flag."""
    operation = {"conj": np.conjugate, "neg": np.negative}[flag]
    if not math.prod(tensor.shape):
        return tensor
    result = decode(np.zeros(1, storage_of(tensor.dtype)), tensor.dtype).dtype
    return Lazy(
        tensor.shape,
        result.name,
        lambda: operation(tensor.load().numbers(), out=scratch(tensor.shape, result)),
    )
