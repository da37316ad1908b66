"""Our CUDA kernels, built from an edited copy of their source."""

import shutil
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from torch import Tensor

from checksame.backends.adapters.own_kernels import OwnKernels
from checksame.errors import ChecksameError
from checksame.problem import Batch, Case, Request
from checksame_kernels.build import SOURCES, cache_folder, using_sources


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
    """In the build cache: a worker that is killed would leave a temporary folder behind."""
    originals = [path.read_bytes() for path in sorted(SOURCES.rglob("*")) if path.is_file()]
    folder = cache_folder() / f"{sha256(repr((edits, originals)).encode()).hexdigest()[:20]}-csrc"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent) as scratch:
            copy = Path(scratch, "csrc")
            for path in SOURCES.rglob("*.*"):  # not copytree, which would keep a read-only install's modes
                target = copy / path.relative_to(SOURCES)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)
            for edit in edits:
                edit.apply(copy)
            with suppress(OSError):  # another process was first
                copy.rename(folder)
    return folder


class Edited(OwnKernels):
    """Without edits it is right. All declare the same few specialisations, as each needs compiling."""

    edits: tuple[Edit, ...] = ()

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, kernel="sm80")
        self.contract = replace(
            self.contract, dtypes=("fp16",), head_dims=(64,), mla=False, rope=False, fp8_cache=False
        )
        self._sources = _edited_sources(self.edits)

    def compile(self, device: torch.device) -> None:
        """Both tiles and the append, so that no later call is mistaken for slow."""
        for queries in (1, 64):
            batch = Batch(Case((Request(queries, 64),), q_heads=1, head_dim=64), device)
            self.plan(batch)
        self.append(batch)

    def plan(self, batch: Batch) -> None:
        with using_sources(self._sources):
            super().plan(batch)

    def run(self, batch: Batch, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
        with using_sources(self._sources):
            return super().run(batch, out)

    def append(self, batch: Batch) -> None:
        with using_sources(self._sources):
            super().append(batch)
