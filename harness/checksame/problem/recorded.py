"""Cases whose values lie in a safetensors file beside them: calls cut from a dump."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from checksame.basics.tensors import DTYPES
from checksame.errors import ChecksameError
from checksame.problem.case import Case, CaseError
from checksame.problem.case_file import to_toml

FORMAT = "1"


def _layout(case: Case) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    dtype = DTYPES[case.dtype]
    stored = case.attention.cache.dtype(dtype)
    return {
        "q": ((case.total_queries, case.q_heads, case.qk_dim), dtype),
        "k": ((case.total_keys, case.kv_heads, case.qk_dim), stored),
        **({"v": ((case.total_keys, case.kv_heads, case.v_dim), stored)} if case.kind == "paged" else {}),
        **({"sinks": ((case.q_heads,), torch.float32)} if case.sinks else {}),
    }


def load_tensors(case: Case, device: torch.device) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    try:
        with safe_open(case.tensors, "pt") as file:
            if (version := (file.metadata() or {}).get("checksame", FORMAT)) != FORMAT:
                raise CaseError(f"{case.tensors} has format {version}; this checksame reads format {FORMAT}")
            for name, (shape, dtype) in _layout(case).items():
                found[name] = tensor = file.get_tensor(name).to(device, copy=True)
                if (tensor.shape, tensor.dtype) != (shape, dtype):
                    held = f"{name} as {tensor.dtype} {list(tensor.shape)}"
                    raise CaseError(f"{case.tensors} holds {held}; its case needs {dtype} {list(shape)}")
    except (OSError, SafetensorError) as error:
        raise CaseError(f"cannot read the case's tensors, {case.tensors}: {error}") from error
    return {"v": found["k"][..., : case.v_dim], **found}


def save_case(case: Case, values: Mapping[str, Tensor], folder: Path, stem: str) -> Path:
    """Write STEM.toml and STEM.safetensors. If another case has that name, add a number to this one's."""
    tensors = {name: values[name].cpu().contiguous().clone() for name in _layout(case)}
    data = save(tensors, {"checksame": FORMAT})
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for number in count(1):
            name = stem if number == 1 else f"{stem}-{number}"
            text = to_toml(replace(case, tensors=f"{name}.safetensors"))
            files = {folder / f"{name}.safetensors": data, folder / f"{name}.toml": text.encode()}
            if all(not path.exists() or path.read_bytes() == content for path, content in files.items()):
                break
        for path, content in files.items():
            path.write_bytes(content)
    except OSError as error:
        raise ChecksameError(f"cannot write to {folder}: {error.strerror}") from error
    return folder / f"{name}.toml"
