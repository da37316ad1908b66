"""Reads a pickle as data: nothing is imported, called or hashed. A call that it asks for becomes a `Call`."""

import pickletools
from dataclasses import dataclass, field
from typing import IO, Any

from checksame.dumps.read.formats.storage import Unreadable

MAX_OPERATIONS = 2_000_000


@dataclass(frozen=True)
class Global:
    name: str  # with its module


@dataclass(eq=False)
class Call:
    function: str
    args: Any = ()
    bare_object: bool = False  # an instance made without its constructor, so that its state is all there is
    state: Any = None
    pairs: list[Any] = field(default_factory=list)  # key, value, key, value
    items: list[Any] = field(default_factory=list)


@dataclass(eq=False)
class Reference:
    """A persistent id, by which torch names a storage."""

    fields: Any


class Bounded:
    """A file that never allocates more than its own size, whatever length a damaged pickle states."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._size, self.readline = file, size, file.readline

    def read(self, count: int) -> bytes:
        return self._file.read(min(count, self._size))


_LITERALS = {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE"}
_LITERALS |= {
    "STRING",
    "BINSTRING",
    "SHORT_BINSTRING",
    "BINBYTES",
    "SHORT_BINBYTES",
    "BINBYTES8",
    "BYTEARRAY8",
}
_LITERALS |= {"UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"}
_TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


def parse(stream: Any, references: list[Any] | None = None) -> Any:
    """Reads one pickle, and adds its persistent ids to `references`. Tuples become lists."""
    machine = _Machine([] if references is None else references)
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if count > MAX_OPERATIONS:
                raise Unreadable(
                    f"too many entries: its pickle has over {MAX_OPERATIONS:,} operations, the limit"
                )
            machine.step(opcode.name, argument)
    except ValueError as error:
        raise Unreadable(f"truncated or damaged in its pickle ({str(error)[:80]})") from error
    return machine.stack.pop()


class _Machine:
    def __init__(self, references: list[Any]) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._references = references

    def step(self, name: str, argument: Any) -> None:
        if name in _LITERALS:
            self.stack.append(argument)
        elif name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
            self._memo[len(self._memo) if argument is None else argument] = self.stack[-1]
        elif name == "MARK":
            self._marks.append(len(self.stack))
        elif not self._update(name):
            self.stack.append(self._build(name, argument))

    def _update(self, name: str) -> bool:
        """Run a pickle opcode that pushes nothing onto the stack. Return False for any other opcode."""
        match name:
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if name == "APPEND" else self._pop_to_mark()
                target = self.stack[-1]
                (target.items if isinstance(target, Call) else target).extend(items)
            case "SETITEM" | "SETITEMS":
                pairs = self._pop(2) if name == "SETITEM" else self._pop_to_mark()
                self.stack[-1].pairs.extend(pairs)
            case "BUILD":
                state = self.stack.pop()
                self.stack[-1].state = state
            case "POP":
                self.stack.pop()
            case "POP_MARK":
                self._pop_to_mark()
            case _:
                return name in ("PROTO", "FRAME", "STOP", "READONLY_BUFFER")
        return True

    def _build(self, name: str, argument: Any) -> Any:
        match name:
            case "BINGET" | "LONG_BINGET" | "GET":
                return self._memo[argument]
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return self._pop(_TUPLE_SIZES[name])
            case "TUPLE" | "LIST":
                return self._pop_to_mark()
            case "NEWTRUE" | "NEWFALSE":
                return name == "NEWTRUE"
            case "EMPTY_LIST":
                return []
            case "EMPTY_DICT" | "DICT":
                return Call("builtins.dict", pairs=self._pop_to_mark() if name == "DICT" else [])
            case "EMPTY_SET" | "FROZENSET":
                return Call("builtins.set", items=self._pop_to_mark() if name == "FROZENSET" else [])
            case "GLOBAL" | "STACK_GLOBAL":
                module, attribute = argument.split(" ", 1) if name == "GLOBAL" else self._pop(2)
                return Global(".".join([module.replace("__builtin__", "builtins"), attribute]))
            case "REDUCE" | "NEWOBJ":
                function, args = self._pop(2)
                callee = function.name if isinstance(function, Global) else "a computed function"
                return Call(callee, args, bare_object=name == "NEWOBJ")
            case "BINPERSID":
                self._references.append(self.stack.pop())
                return Reference(self._references[-1])
        raise Unreadable(f"its pickle uses the operation {name}, which is not supported")

    def _pop(self, count: int) -> list[Any]:
        if not 0 <= count <= len(self.stack):
            raise ValueError("the stack ran out")
        start = len(self.stack) - count
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def _pop_to_mark(self) -> list[Any]:
        return self._pop(len(self.stack) - self._marks.pop())
