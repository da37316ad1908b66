"""Which tensors correspond when two runs name or cut them differently, as text that can be saved and edited.

    model.layers.{layer}.self_attn.k_proj = model.layers.{layer}.self_attn.qkv_proj[128:192]
    model.layers.{layer} = model.layers.{layer} + model.layers.{layer}.1
    model.layers.{layer}.mlp.act_fn != model.layers.{layer}.mlp.act_fn

A's side is on the left. `!=` says that two tensors share only their name.
"""

import math
import os
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from checksame.dumps.dtypes import decode
from checksame.dumps.entries import Dump, Entry, Key
from checksame.dumps.options import PathLike
from checksame.dumps.tensors import PIECE, Lazy, scratch
from checksame.errors import ChecksameError

_LAYER = "{layer}"
_CHANNELS = re.compile(r"(.+)\[([\d:, ]+)\]")
_OPERATORS = {"+": np.add, "*": np.multiply}


@lru_cache(maxsize=1 << 16)
def template_of(name: str, layer: int | None) -> str:
    """Return the name with `{layer}` in place of its layer's number."""
    return name if layer is None else re.sub(rf"(?<![^./]){layer}(?![^./])", _LAYER, name, count=1)


def template(entry: Entry) -> str:
    return template_of(entry.key.name, entry.key.layer)


@dataclass(frozen=True)
class Term:
    """One side of a link: a tensor, some of its channels, or the sum or product of two tensors."""

    names: tuple[str, ...]
    operator: str = ""
    channels: tuple[range, ...] = ()

    @property
    def plain(self) -> bool:
        return not (self.operator or self.channels)

    def __str__(self) -> str:
        spans = (f"{s.start}:{s.stop}" + (f":{s.step}" if s.step > 1 else "") for s in self.channels)
        return f" {self.operator} ".join(self.names) + (f"[{','.join(spans)}]" if self.channels else "")

    def of(self, arrays: list[np.ndarray]) -> np.ndarray:
        """Return the sum or product of two arrays, or the selected channels (by default all) of one.

        `arrays` holds the values of the tensors in `names`, in that order.
        """
        if self.operator:
            return _OPERATORS[self.operator](*arrays)
        if len(self.channels) == 1:
            return arrays[0][..., self.channels[0].start : self.channels[0].stop : self.channels[0].step]
        return arrays[0][..., np.concatenate(self.channels)] if self.channels else arrays[0]


@dataclass(frozen=True)
class Link:
    a: Term
    b: Term
    same: bool = True
    guessed: bool = field(default=False, compare=False)  # the values agree in no layer

    def __str__(self) -> str:
        return f"{self.a} {'=' if self.same else '!='} {self.b}"

    @property
    def line(self) -> str:
        """The link as a line of a mapping, which says if it is a guess."""
        return f"{self}  # guessed: the values agree in no layer" if self.guessed else str(self)


def write_mapping(path: PathLike, links: list[Link]) -> None:
    try:
        Path(path).write_text(
            "".join(f"{line}\n" for line in ("# A = B", *(link.line for link in links))), encoding="utf-8"
        )
    except OSError as error:
        raise ChecksameError(f"cannot write the mapping {os.fspath(path)}: {error.strerror}") from error


def read_mapping(path: PathLike, a: Dump, b: Dump) -> list[Link]:
    """Read a mapping, and refuse one that names a tensor which its side lacks."""
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise ChecksameError(f"cannot read the mapping {os.fspath(path)}: {error}") from error
    held = [{template(entry) for entry in dump.entries} for dump in (a, b)]
    links = []
    for number, text in enumerate(lines, start=1):
        if not (line := re.sub(r"^\s*#.*|\s#\s.*", "", text).strip()):
            continue
        try:
            if len(parts := re.split(r"\s+(!?=)\s+", line)) != 3:
                raise ValueError("expected NAME = NAME, with spaces around the sign")
            links.append(Link(_term(parts[0], held[0], "A"), _term(parts[2], held[1], "B"), parts[1] == "="))
        except ValueError as error:
            raise ChecksameError(f"{os.fspath(path)}, line {number}: {error}") from error
    return links


def _term(text: str, held: set[str], side: str) -> Term:
    term, parts = Term((text,)), re.split(r"\s+([+*])\s+", text)
    if text not in held and len(parts) == 3:
        term = Term((parts[0], parts[2]), parts[1])
    elif text not in held and (match := _CHANNELS.fullmatch(text)):
        if not all(re.fullmatch(r" *\d{0,7}:\d{1,7}(:[1-9]\d*)? *", span) for span in match[2].split(",")):
            raise ValueError(f"[{match[2]}] is not a list of channel ranges such as [0:64,128:192]")
        bounds = ([int(bound.strip() or 0) for bound in span.split(":")] for span in match[2].split(","))
        term = Term((match[1],), channels=tuple(range(*own) for own in bounds))
    if absent := [name for name in term.names if name not in held]:
        raise ValueError(f"{side} has no tensor {absent[0]}")
    return term


def apply_mapping(a: Dump, b: Dump, links: list[Link]) -> list[Entry]:
    """Give each link's two sides one name, so that they pair. Return the entries that share only a name."""
    taken: set[str] = set()
    named: list[tuple[Link, str]] = []
    for link in (link for link in links if link.same):
        own = [str(term) for term in (link.a, link.b) if term.plain]
        named.append((link, next((name for name in own if name not in taken), str(link))))
        taken.add(named[-1][1])
    namesakes = []
    for dump, side in ((a, "a"), (b, "b")):
        places: dict[str, dict[Key, Entry]] = defaultdict(dict)  # by template, then by key without the name
        for entry in dump.entries:
            places[template(entry)].setdefault(entry.key._replace(name="", rank=None), entry)
        terms = [(getattr(link, side), name) for link, name in named]
        used = {name for term, _ in terms for name in term.names}
        unlike = {name for link in links if not link.same for name in getattr(link, side).names} - used
        namesakes += [entry for entry in dump.entries if template(entry) in unlike]
        # A tensor that is not in any link gives up its name if a link has taken it.
        entries = [
            entry for entry in dump.entries if template(entry) not in used and template(entry) not in unlike
        ]
        entries = [
            _renamed(e, f"{template(e)} ({dump.label}'s)") if template(e) in taken else e for e in entries
        ]
        for term, name in terms:
            for place in places[term.names[0]]:
                parts = [places[own][place] for own in term.names if place in places[own]]
                entries += [_derived(term, parts, name)] if len(parts) == len(term.names) else parts[:1]
        dump.entries = entries
    return namesakes


def _renamed(entry: Entry, name: str) -> Entry:
    return replace(entry, key=entry.key._replace(name=name.replace(_LAYER, str(entry.key.layer)), rank=None))


def _derived(term: Term, parts: list[Entry], name: str) -> Entry:
    entry, first = _renamed(parts[-1], name), parts[0]
    if term.plain:
        return entry
    if not all(part.is_float and part.shape and part.shape == first.shape for part in parts):
        raise ChecksameError(f"the mapping's {term} needs floating-point tensors of one shape")
    if term.channels:
        if not all(span and span[-1] < first.shape[-1] for span in term.channels):
            raise ChecksameError(f"the mapping's {term} does not fit a tensor of {first.shape[-1]} channels")
        shape = (*first.shape[:-1], sum(map(len, term.channels)))
        return replace(entry, value=Lazy(shape, first.dtype, lambda: term.of([first.raw()])))
    wide = np.dtype("float64" if first.dtype == "float64" else "float32")

    def read() -> np.ndarray:
        result, tensors = scratch((math.prod(first.shape),), wide), [part.load() for part in parts]
        for at in range(0, len(result), PIECE):
            pieces = [decode(tensor.flat(at, at + PIECE), tensor.dtype).astype(wide) for tensor in tensors]
            result[at : at + PIECE] = term.of(pieces)
        return result.reshape(first.shape)

    return replace(entry, value=Lazy(first.shape, wide.name, read), terms=first.terms or first.dtype)
