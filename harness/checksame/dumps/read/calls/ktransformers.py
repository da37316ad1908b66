"""ktransformers dumps MLA's queries and output at each forward, and each layer's cache once, at the end.

One request lies on consecutive pages. Its length and the scale are not dumped.
"""

import math
import os
from collections import defaultdict
from functools import cached_property, partial

import numpy as np

from checksame.dumps import names
from checksame.dumps.attention import Dumped, InvalidCall, Lacking, indexed
from checksame.dumps.entries import Dump, Entry, Site
from checksame.dumps.options import Options
from checksame.dumps.page_table import Pages
from checksame.dumps.read.formats import DAMAGE, SUFFIXES, Unreadable, read_file
from checksame.dumps.tensors import Lazy, Tensor

_PARTS = ("q_nope", "q_pe", "attn_output")
Parts = dict[str, Lazy]


def add_sites(dump: Dump, options: Options) -> None:
    groups: dict[tuple, dict[str, Entry]] = defaultdict(dict)
    for entry in dump.entries:
        step, layer, name, rank, _ = entry.key
        prefix, _, part = name.rpartition("/")
        if part in _PARTS and None not in (step, layer) and isinstance(entry.value, Lazy):
            groups[os.path.dirname(entry.file), prefix, step, layer, rank][part] = entry
    runs: dict[str, _Run] = {}
    for (folder, _, step, layer, _), group in groups.items():
        if len(group) < len(_PARTS):
            continue
        if folder not in runs:
            runs[folder] = _Run(dump, folder, options)
        parts = {name: entry.value for name, entry in group.items() if isinstance(entry.value, Lazy)}
        runs[folder].tokens[step] = _tokens(parts["q_nope"])
        out = group["attn_output"]
        site = Site(out.key, out.file, partial(runs[folder].load, step, layer, parts), from_options=True)
        dump.sites.append(site)
        for entry in group.values():
            entry.sites, entry.part = (site,), "out" if entry is out else "input"


def _tokens(q: Lazy) -> int:
    return math.prod(q.shape[:-2])


class _Run:
    def __init__(self, dump: Dump, folder: str, options: Options) -> None:
        self._dump, self._options = dump, options
        self._folder = os.path.abspath(os.path.join(dump.root, folder))
        self.tokens: dict[int, int] = {}  # of each step

    def load(self, step: int, layer: int, parts: Parts) -> Dumped:
        options = self._options
        if self._lack or options.scale is None or options.length is None:
            raise Lacking(self._lack)
        q = {name: _by_token(parts[name]) for name in ("q_nope", "q_pe")}
        latent, width = q["q_nope"].shape[-1], sum(part.shape[-1] for part in q.values())
        cache = self._cache(layer, width)
        anchor, keys = self._anchor(), options.length[0]
        keys += self._grown(anchor, step)
        (pages, page_size, _, _), queries = cache.shape, len(q["q_nope"].raw)
        if not queries <= keys <= pages * page_size:
            raise Lacking(
                f"--kv-len {options.kv_len} gives {keys} keys at step {step}, "
                f"and the cache has room for {queries} to {pages * page_size}"
            )
        return Dumped(
            q,
            {"ckv": indexed(cache, np.s_[..., :latent]), "k_pe": indexed(cache, np.s_[..., latent:])},
            None,
            np.array([0, queries]),
            Pages(np.array([0, pages]), np.arange(pages), lengths=np.array([keys])),
            {"sm_scale": options.scale, "causal": True},
            parts["attn_output"].load(),
        )

    def _anchor(self) -> int:
        """The step of this dump at which the length in --kv-len holds. The option numbers steps as A does."""
        step = self._options.length and self._options.length[1]
        offset = (self._options.step_offset or 0) if self._dump.side == "b" else 0
        if step is None:
            step = self._options.first_step if offset else None
        return min(self.tokens) if step is None else step + offset

    def _grown(self, start: int, stop: int) -> int:
        """Count the keys added after step `start`, through `stop`. A step that was not dumped adds one."""
        if stop < start:
            return -self._grown(stop, start)
        return stop - start + sum(more for step, more in self._long_steps if start < step <= stop)

    @cached_property
    def _long_steps(self) -> list[tuple[int, int]]:
        return [(step, count - 1) for step, count in self.tokens.items() if count != 1]

    @cached_property
    def _cache_folder(self) -> str | None:
        given = self._options.kv_caches
        if given:
            return given[-1 if self._dump.side == "b" else 0]
        for folder in (self._folder, os.path.realpath(self._folder)):
            parent, own = os.path.split(folder)
            if os.path.isdir(sibling := os.path.join(parent, f"kv_cache_{own.removesuffix('_output')}")):
                return sibling
        return None

    @cached_property
    def _cache_files(self) -> dict[int | None, str]:
        folder = self._cache_folder
        files = sorted(os.listdir(folder)) if folder else []
        return {
            names.key_of(os.path.splitext(file)[0]).layer: os.path.join(folder or "", file)
            for file in files
            if file.lower().endswith(SUFFIXES) and not file.startswith("._")
        }

    def _cache(self, layer: int | None, width: int | None = None) -> Tensor:
        """Load one layer's cache file, as [pages, page_size, 1, width]."""
        if not (path := self._cache_files.get(layer)):
            raise Unreadable(f"{self._cache_folder} holds no cache of layer {layer}")
        try:
            tree = read_file(path)
        except Unreadable as error:
            raise Unreadable(f"{path}: {error}") from error
        value = next(iter(tree.values())) if isinstance(tree, dict) and len(tree) == 1 else tree
        shape = value.shape if isinstance(value, Lazy) else ()
        if len(shape) < 2 or math.prod(shape[2:-1]) != 1 or width not in (None, shape[-1]):
            raise Unreadable(f"{path} is no cache of [pages, page_size, 1, {width}]")
        cache = value.load()
        return Tensor(cache.raw.reshape(shape[0] if shape[2:] else 1, -1, 1, shape[-1]), cache.dtype)

    @cached_property
    def _lack(self) -> str:
        lacks = []
        if self._cache_folder is None:
            own = os.path.basename(self._folder)
            lacks.append(f"--kv-cache DIR (no kv_cache_{own.removesuffix('_output')} lies beside {own})")
        if self._options.scale is None:
            lacks.append("--sm-scale X (192**-0.5 for DeepSeek without YaRN)")
        if self._options.length is None:
            lacks.append(f"--kv-len N (the keys at step {min(self.tokens)}{self._length_hint()})")
        return f"give what the dump lacks: {' and '.join(lacks)}" if lacks else ""

    def _length_hint(self) -> str:
        try:
            cache = self._cache(min(layer for layer in self._cache_files if layer is not None))
        except DAMAGE:
            return ""
        used = 0
        for page in cache.raw:
            filled = page.any(axis=(1, 2))
            if not filled.all():
                used += int(filled.argmin())
                first = used - self._grown(min(self.tokens), max(self.tokens))
                hint = f"; {first} if the cache's {used} filled slots end with the last step"
                return hint if first > 0 else ""
            used += len(filled)
        return ""


def _by_token(q: Lazy) -> Tensor:
    if len(q.shape) < 2:
        raise InvalidCall(f"its queries have the shape {list(q.shape)}, not [tokens, heads, dim]")
    return Tensor(q.read().reshape(_tokens(q), *q.shape[-2:]), q.dtype)
