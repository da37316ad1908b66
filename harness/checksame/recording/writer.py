"""Writes one rank's files and manifest, so that the dump is readable whenever the process is killed."""

import json
import re
import threading
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from checksame.dumps.read.producers.recording import DATA_FILE, FORMAT, MANIFEST
from checksame.errors import ChecksameError

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


class RecordingWarning(UserWarning):
    """Something that ran is not in the recording."""


def byte_count(size: int | float | str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d*)?(?:e\+?\d+)?) ?([kmgt]?)i?b?", str(size).strip().lower())
    if not match:
        raise ChecksameError(f"max_bytes is {size!r}; it takes a number, or a size such as '500 MB'")
    return int(float(match[1]) * _UNITS[match[2]])


class Writer:
    """Writes a recording's files and its manifest.

    A file is listed only once it is whole, and readers take only listed files.
    """

    def __init__(
        self, folder: Path, header: Mapping[str, Any], max_bytes: int | None, overwrite: bool
    ) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        self._lock, self._noted = threading.RLock(), set[str]()
        self.files = self._bytes = 0
        self.stopped = False
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _clear(folder, overwrite)
            self._manifest = (folder / MANIFEST).open("xb", buffering=0)
            self._add({"format": FORMAT, **header})
        except OSError as error:
            raise ChecksameError(f"cannot record into {folder}: {error.strerror}") from error

    def write(self, tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> None:
        """Write one file before returning. A full disk ends the recording, but not the user's run."""
        with self._lock:
            size = sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
            if not self.stopped and self._max_bytes is not None and self._bytes + size > self._max_bytes:
                self._stop(f"its cap of {self._max_bytes:,} bytes", record)
            if self.stopped:
                return
            try:
                data = save({name: _plain_copy(tensor) for name, tensor in tensors.items()})
            except (KeyError, RuntimeError, ValueError) as error:  # such as a type that safetensors lacks
                self.note(f"{record['name']} cannot be stored: {str(error).splitlines()[0]}")
                return
            file = f"{self.files:06d}.safetensors"
            try:
                (self._folder / file).write_bytes(data)
                self._add({"file": file, **record, "tensors": list(tensors)})
            except OSError as error:
                self._stop(f"an error ({error.strerror})", record)
            self.files, self._bytes = self.files + 1, self._bytes + size

    def note(self, text: str) -> None:
        """Warn now, and again in the report of whatever reads the dump. A repeated text is dropped."""
        with self._lock:
            if text not in self._noted:
                self._noted.add(text)
                self._try_to_add({"note": text})
                warnings.warn(f"checksame: {text}", RecordingWarning, stacklevel=2)

    def close(self, finished: bool) -> None:
        with self._lock:
            if finished:
                self._try_to_add({"end": True})
            self.stopped = True
            self._manifest.close()

    def _stop(self, why: str, record: Mapping[str, Any]) -> None:
        """Stop recording for good, so that the dump is the start of the run and has no holes."""
        self.stopped = True
        self.note(f"the recording stopped at {why}, before step {record['step']}, {record['name']}")

    def _add(self, record: Mapping[str, Any]) -> None:
        self._manifest.write(json.dumps(record).encode() + b"\n")

    def _try_to_add(self, record: Mapping[str, Any]) -> None:
        with suppress(OSError, ValueError):
            self._add(record)


def _clear(folder: Path, overwrite: bool) -> None:
    """Remove an earlier recording from the folder, and no other file."""
    own = [path for path in folder.iterdir() if path.name == MANIFEST or DATA_FILE.fullmatch(path.name)]
    if own and not (overwrite and (folder / MANIFEST).exists()):
        way_out = "pass overwrite=True, or " if (folder / MANIFEST).exists() else ""
        raise ChecksameError(f"{folder} already holds {own[0].name}: {way_out}choose another folder")
    for path in own:
        path.unlink()


def _plain_copy(tensor: Tensor) -> Tensor:
    """Return a dense copy on the host, so that a small view does not bring its whole storage."""
    tensor = tensor.detach()
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor  # a DTensor's own shard
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return tensor.resolve_conj().to("cpu", memory_format=torch.contiguous_format, copy=True)
