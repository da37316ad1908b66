"""Our CUDA kernels, built from an edited copy of their source."""

from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import Tensor

import checksame_kernels as ck
from checksame.attention import OPTIONAL
from checksame.backends.adapters.own_kernels import OwnKernels
from checksame.errors import ChecksameError
from checksame.mutants.model import Model
from checksame.problem import Batch, Case, Request
from checksame_kernels.runtime.build import SOURCES, cache_folder, using_sources


class Edit(NamedTuple):
    file: str
    old: str
    new: str

    def apply(self, root: Path) -> None:
        path = root / self.file
        text = path.read_text(encoding="utf-8")
        if (places := text.count(self.old)) != 1:
            raise ChecksameError(f"{self.file} has `{self.old}` in {places} places, not in one")
        path.write_text(text.replace(self.old, self.new), encoding="utf-8")


def _edited_sources(edits: tuple[Edit, ...]) -> Path:
    """Copy the CUDA sources and apply the edits.

    The copy lies in the build cache, since a killed worker would leave a temporary folder behind.
    """
    files = sorted(path for path in SOURCES.rglob("*") if path.is_file())
    originals = {str(path.relative_to(SOURCES)): path.read_bytes() for path in files}
    folder = cache_folder() / f"{sha256(repr((edits, originals)).encode()).hexdigest()[:20]}-csrc"
    try:
        if not folder.exists():
            _publish(folder, originals, edits)
    except OSError as error:
        if not folder.exists():  # else another process was first
            raise ChecksameError(f"cannot write in {folder.parent}: {error}; set CHECKSAME_CACHE") from error
    return folder


def _publish(folder: Path, originals: dict[str, bytes], edits: tuple[Edit, ...]) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder.parent) as scratch:
        copy = Path(scratch, "csrc")
        for name, content in originals.items():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_bytes(content)
        for edit in edits:
            edit.apply(copy)
        copy.rename(folder)


class Edited(OwnKernels):
    """Our kernels, built with some edits of their source; right if there are none.

    All declare the same few specialisations, since each needs compiling.
    """

    edits: tuple[Edit, ...] = ()

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, kernel="sm80")
        self.contract = replace(
            self.contract, dtypes=("fp16",), head_dims=(64,), mla=False, rope=False, fp8_cache=False
        )
        unedited: dict[str, Any] = {k.name: False for k in OPTIONAL if not getattr(Model.contract, k.name)}
        self.contract = replace(self.contract, **unedited)  # they need further builds, which no edit concerns
        self._sources = _edited_sources(self.edits)

    def compile(self, device: torch.device) -> None:
        """Compile both tile sizes, append, RoPE and merge ahead, to keep that out of the fuzzing time."""
        for queries in (1, 64):
            batch = Batch(Case((Request(queries, 64),), q_heads=1, head_dim=64), device)
            self.plan(batch)
        self.append(batch)
        with using_sources(self._sources):
            ck.apply_rope(batch.q, batch.k_new, batch.positions)
            ck.merge(batch.q[None], batch.q[None, ..., 0].float())

    def plan(self, batch: Batch) -> None:
        with using_sources(self._sources):
            super().plan(batch)

    def run(self, batch: Batch, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
        with using_sources(self._sources):
            return super().run(batch, out)

    def append(self, batch: Batch) -> None:
        with using_sources(self._sources):
            super().append(batch)

    def step_rope(self, batch: Batch) -> None:
        with using_sources(self._sources):
            super().step_rope(batch)

    def merge_parts(self, batch: Batch, outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
        with using_sources(self._sources):
            return super().merge_parts(batch, outs, lses)
