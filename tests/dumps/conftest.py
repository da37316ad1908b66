import itertools
import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file


def _save(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    suffix = path.suffix.lower()
    if isinstance(value, bytes):
        path.write_bytes(value)
    elif suffix == ".safetensors":
        save_file(value, path)
    elif suffix in (".json", ".jsonl"):
        path.write_text(json.dumps(value) + "\n")
    else:
        with path.open("wb") as file:
            if suffix == ".npy":
                np.save(file, value)
            elif suffix == ".npz":
                np.savez(file, **value)
            else:
                torch.save(value, file)


@pytest.fixture(scope="session")
def dump(tmp_path_factory):
    """Writes {relative path: content} into a new folder, each file in the format of its suffix."""
    root, numbers = tmp_path_factory.mktemp("dumps"), itertools.count()

    def write(files):
        folder = root / f"run{next(numbers)}"
        folder.mkdir()
        for name, value in files.items():
            _save(folder / name, value)
        return folder

    return write


@pytest.fixture(scope="session")
def randn():
    def make(*shape, seed=0, dtype=torch.bfloat16):
        return torch.randn(shape, generator=torch.Generator().manual_seed(int(seed))).to(dtype)

    return make


@pytest.fixture(scope="session")
def noisy(randn):
    """Moves every row by `error` of its norm."""

    def add(tensor, error, seed=99):
        noise, wide = randn(*tensor.shape, seed=seed, dtype=torch.float64), tensor.double()
        scale = error * wide.norm(dim=-1, keepdim=True) / noise.norm(dim=-1, keepdim=True)
        return (wide + noise * scale).to(tensor.dtype)

    return add


@pytest.fixture(scope="session")
def sglang_file():
    """The name and content of a file of SGLang's dumper."""

    def make(value, dims=None, world_size=1, **tags):
        meta = {**tags, "world_size": world_size, **({"dims": dims} if dims else {})}
        return {
            "___".join(f"{tag}={text}" for tag, text in tags.items()) + ".pt": {"value": value, "meta": meta}
        }

    return make
