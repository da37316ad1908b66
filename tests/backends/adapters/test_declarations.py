"""What the adapters declare. Run this file as a script to rewrite the table in docs/backends.md."""

import re
from pathlib import Path

import pytest
import torch

from checksame.attention import OPTIONAL
from checksame.backends import Unavailable
from checksame.backends.adapters import BUILT_IN
from checksame.backends.adapters.common import import_peer
from checksame.backends.loading import load_target
from checksame.backends.registry import load_all

DOCS = Path(__file__).parents[3] / "docs" / "backends.md"
TABLE = re.compile(r"^\| Backend \| Serves .*\n(?:\|.*\n)+", re.MULTILINE)
FLAGS = ("prefill", "hnd", "pointers", "no_keys")


def spelled(numbers):
    """Abbreviate the evenly spaced run that a list starts with."""
    numbers = list(numbers)
    run = 2
    while run < len(numbers) and numbers[run] - numbers[run - 1] == numbers[1] - numbers[0]:
        run += 1
    start = [f"{numbers[0]}, {numbers[1]} ... {numbers[run - 1]}"] if run > 4 else numbers[:run]
    return ", ".join(map(str, [*start, *numbers[run:]]))


def options_in(contract, kind):
    usable = (each for each in OPTIONAL if kind in each.kinds)
    return [
        each.name
        for each in usable
        if all(contract.declares(name, kind) for name in (each.name, *each.drawn_with))
    ]


def row_of(name):
    adapter, options = load_target(BUILT_IN[name].target), BUILT_IN[name].options
    contract = adapter.declare(**options)
    served = [flag for flag in FLAGS if getattr(contract, flag, False)]
    if hasattr(adapter, "append"):
        served.append("append")
    if hasattr(adapter, "capture") and getattr(adapter, "captures", lambda **_: True)(**options):
        served.append("graph")
    dims = [spelled(qk for qk, v in contract.dim_pairs if qk == v)]
    dims += [f"{qk}/{v}" for qk, v in contract.dim_pairs if qk != v]
    widths = [f"{qk}/{v}" for qk, v in contract.mla_dims]
    pages = "any" if contract.page_multiple == 1 else f"{contract.page_multiple}n"
    return [
        f"`{name}`",
        ", ".join(served),
        ", ".join([*dims, *options_in(contract, "paged")]) if contract.paged else "",
        ", ".join([*widths, *options_in(contract, "mla")]) if contract.mla else "",
        spelled(contract.groups or ["any"]),
        spelled(contract.page_sizes or [pages]),
        ", ".join(contract.same_bits),
    ]


def declared_table():
    headings = [
        "Backend",
        "Serves",
        "GQA: head dims, options",
        "MLA: widths, options",
        "Groups",
        "Page sizes",
        "Same bits",
    ]
    lines = [f"| {' | '.join(row)} |\n" for row in (headings, *map(row_of, BUILT_IN))]
    return "".join([lines[0], "|---" * len(headings) + "|\n", *lines[1:]])


def test_the_table_in_the_docs_is_what_the_adapters_declare():
    assert TABLE.search(DOCS.read_text())[0] == declared_table(), f"run `python {__file__}`"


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


if __name__ == "__main__":
    DOCS.write_text(TABLE.sub(declared_table(), DOCS.read_text()))
