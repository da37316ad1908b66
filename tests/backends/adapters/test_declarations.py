from pathlib import Path

import pytest
import torch

from checksame.backends import Unavailable
from checksame.backends.adapters import BUILT_IN
from checksame.backends.adapters.common import import_peer
from checksame.backends.loading import load_target
from checksame.backends.registry import load_all

DOCS = Path(__file__).parents[3] / "docs" / "backends.md"
FEATURES = {
    "Prefill": "prefill",
    "MLA": "mla",
    "Window": "window",
    "Soft cap": "soft_cap",
    "Sinks": "sinks",
    "RoPE": "rope",
    "fp8 cache": "fp8_cache",
    "fp8 out": "fp8_out",
    "HND": "hnd",
    "Pointers": "pointers",
    "No keys": "no_keys",
}


def spelled_dims(contract):
    if not contract.paged:
        return ""
    equal = [qk for qk, v in contract.dim_pairs if qk == v]
    words = [f"{equal[0]}, {equal[1]} ... {equal[-1]}"] if len(equal) > 4 else map(str, equal)
    return ", ".join([*words, *(f"{qk}/{v}" for qk, v in contract.dim_pairs if qk != v)])


def row_of(name):
    adapter = load_target(BUILT_IN[name].target)
    contract = adapter.declare(**BUILT_IN[name].options)
    captures = getattr(adapter, "captures", lambda **_: True)
    multiple = "any" if contract.page_multiple == 1 else f"{contract.page_multiple}n"
    return {
        "Backend": f"`{name}`",
        **{heading: "yes" if getattr(contract, field) else "" for heading, field in FEATURES.items()},
        "Append": "yes" if hasattr(adapter, "append") else "",
        "Graph": "yes" if hasattr(adapter, "capture") and captures(**BUILT_IN[name].options) else "",
        "Head dims": spelled_dims(contract),
        "Groups": ", ".join(map(str, contract.groups or ["any"])),
        "Page sizes": ", ".join(map(str, contract.page_sizes or [multiple])),
        "Same bits": ", ".join(contract.same_bits),
    }


def test_the_table_in_the_docs_is_what_the_adapters_declare():
    lines = DOCS.read_text().partition("## Features")[2].partition("\n## ")[0].splitlines()
    headings, _, *rows = (
        [c.strip() for c in line.split("|")[1:-1]] for line in lines if line.startswith("|")
    )
    assert [dict(zip(headings, row, strict=True)) for row in rows] == [row_of(name) for name in BUILT_IN]


def test_without_a_gpu_each_peer_says_why_it_cannot_run():
    peers = {name: entry for name, entry in BUILT_IN.items() if name.startswith(("flash", "torch-"))}
    assert load_all(peers, torch.device("cpu")).unavailable == dict.fromkeys(peers, "needs a CUDA device")


def test_a_missing_peer_is_told_from_a_broken_one(tmp_path, monkeypatch):
    (tmp_path / "broken_peer.py").write_text("import its_missing_extension")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(Unavailable, match=r"^absent_peer is not installed"):
        import_peer("absent_peer.kernels")
    with pytest.raises(Unavailable, match=r"broken_peer does not load: .*its_missing_extension"):
        import_peer("broken_peer")
