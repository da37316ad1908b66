"""Golden files: safetensors, one for each backend, with an index of its recordings as metadata."""

import fcntl
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from importlib.resources import files
from pathlib import Path
from typing import Any, get_args

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from checksame.errors import ChecksameError
from checksame.reference import Precision

FORMAT = 1
BUILT_IN_GOLDENS = Path(str(files("checksame.golden")))
_TENSORS = ("rows", "out", "lse")


@dataclass(frozen=True, eq=False)
class Recording:
    """Sampled rows of what one backend gave for one case."""

    backend: str
    name: str  # of the case
    reduced: bool
    case: dict[str, Any]  # for the reader; only `digest` decides whether the recording still applies
    digest: str
    versions: dict[str, str]  # "backend", "torch", "cuda", "checksame"
    device: str
    precision: Precision
    lse_base: str
    rows: Tensor  # int64, into [queries * q_heads]
    out: Tensor  # [rows, v_dim]
    lse: Tensor | None  # [rows]
    file: Path | None = None  # where it was read from

    @property
    def key(self) -> str:
        return self.name + " (reduced)" * self.reduced


def path_of(folder: Path, backend: str) -> Path:
    return folder / f"{re.sub(r'[^A-Za-z0-9_-]+', '_', backend).strip('_')[-100:]}.safetensors"


def read_folder(folder: Path) -> list[Recording]:
    if not folder.is_dir():
        raise ChecksameError(f"there is no folder of goldens at {folder}")
    found: dict[tuple[str, str], Recording] = {}
    for path in sorted(folder.glob("[!.]*.safetensors")):
        for recording in read_file(path):
            if (first := found.setdefault((recording.backend, recording.key), recording)) is not recording:
                raise ChecksameError(f"{first.file} and {path} both hold {first.key} of {first.backend}")
    return list(found.values())


def read_file(path: Path) -> list[Recording]:
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            version = int(metadata["format"])
            if version > FORMAT:
                raise ChecksameError(f"{path} has format {version}; this checksame reads format {FORMAT}")
            tensors = {name: file.get_tensor(name).clone() for name in names}  # not a view of the file
        if "checksum" in metadata and metadata["checksum"] != _checksum(tensors):
            raise ValueError("its values do not match its checksum")
        return [_recording(path, facts, key, tensors) for key, facts in json.loads(metadata["index"]).items()]
    except OSError as error:
        raise ChecksameError(f"cannot read {path}: {error.strerror or error}") from error
    except (SafetensorError, KeyError, ValueError, TypeError, AttributeError) as error:
        raise ChecksameError(f"{path} is no golden file, or a damaged one: {error}") from error


def _checksum(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:32]


def _recording(path: Path, facts: dict[str, Any], key: str, tensors: dict[str, Tensor]) -> Recording:
    rows, out, lse = tensors[f"{key}:rows"], tensors[f"{key}:out"], tensors.get(f"{key}:lse")
    shapes_agree = out.ndim == 2 and out.shape[:1] == rows.shape and (lse is None or lse.shape == rows.shape)
    if not (shapes_agree and len(rows) and rows.dtype == torch.int64 and rows.min() >= 0):
        raise ValueError(f"the tensors of {key} do not belong together")
    if facts["precision"] not in get_args(Precision) or facts["lse_base"] not in ("e", "2"):
        raise ValueError(f"{key} has an unknown precision or LSE base")
    return Recording(**facts, rows=rows, out=out, lse=lse, file=path)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock the folder, so that one process at a time reads and rewrites its files."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise ChecksameError(f"cannot write to {folder}: {error.strerror}") from error
    try:
        with suppress(OSError):  # NFS cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def write_file(path: Path, recordings: Iterable[Recording]) -> None:
    """Write the recordings to one file, atomically."""
    index, tensors = {}, {}
    for recording in sorted(recordings, key=lambda recording: recording.key):
        parts = {
            item.name: getattr(recording, item.name) for item in fields(Recording) if item.name != "file"
        }
        for name in _TENSORS:
            if (tensor := parts.pop(name)) is not None:
                tensors[f"{recording.key}:{name}"] = tensor.clone(memory_format=torch.contiguous_format)
        index[recording.key] = parts
    data = save(tensors, {"format": str(FORMAT), "index": json.dumps(index), "checksum": _checksum(tensors)})
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ChecksameError(f"cannot write {path}: {error.strerror}") from error
