"""Holds the reference and our kernels to what real peers gave on a GPU."""

from dataclasses import replace

import pytest
import torch

from checksame.backends.adapters import BUILT_IN
from checksame.goldens import BUILT_IN_GOLDENS, read_folder
from checksame.goldens.record import with_reduced_variants
from checksame.goldens.witness import Goldens
from checksame.problem.named import named_cases, select
from checksame.running.runner import Runner

GOLDENS = Goldens(BUILT_IN_GOLDENS)
ON_A_CPU = [selected for selected in select([], torch.device("cpu")) if GOLDENS.of(selected)]


def test_every_golden_has_the_inputs_of_a_named_case():
    variants = with_reduced_variants(select([], torch.device("cpu"), full=True))
    for selected in variants:
        GOLDENS.admit(selected)
    assert sum(len(GOLDENS.of(selected)) for selected in variants) == len(read_folder(BUILT_IN_GOLDENS))


def test_the_goldens_are_small_and_come_from_each_peer_on_a_gpu():
    recordings = read_folder(BUILT_IN_GOLDENS)
    assert sum(path.stat().st_size for path in BUILT_IN_GOLDENS.glob("*.safetensors")) <= 6_000_000
    peers = {name for name, entry in BUILT_IN.items() if entry.default and name.startswith("flash")}
    assert {each.backend for each in recordings} >= peers
    assert {each.name.split("/")[0] for each in recordings} == {c.name.split("/")[0] for c in named_cases()}
    assert all(each.device.startswith("NVIDIA") for each in recordings)


@pytest.mark.parametrize("selected", ON_A_CPU, ids=lambda selected: selected.case.name)
def test_the_reference_and_our_kernels_agree_with_the_recordings(selected):
    case = replace(selected.case, checks=(), serving=None, steps=())
    live = "torch" if case.cache_format in ("fp8_per_token_head", "nvfp4") else "checksame"  # ours lack those
    ran = Runner([live], "cpu").run(case, witness=GOLDENS.witness(selected))
    assert ran.results[live].outcome == "pass"
    assert [result.finding for result in ran.witnessed.results.values()] == [None] * len(GOLDENS.of(selected))
    assert max(difference.share for difference in ran.witnessed.differences.values()) <= 1
