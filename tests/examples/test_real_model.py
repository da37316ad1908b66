import runpy
from pathlib import Path

import pytest
import torch

import checksame
import checksame_kernels

pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples/real_model.py"))


def test_the_clean_pair_passes_and_planted_faults_are_named(example, tmp_path):
    if reason := checksame_kernels.unavailable_reason(torch.device("cpu")):
        pytest.skip(reason)
    try:
        model, ids = example["load"]()
    except OSError as error:
        pytest.skip(f"cannot download the model: {error}")
    ours, other = tmp_path / "ours", tmp_path / "other"
    example["run"](model, ids, ours, "checksame")
    example["run"](model, ids, other, "torch")
    assert "recomputed in A: 90 right; in B: 90 right" in str(checksame.assert_same(ours, other))

    for fault, layer, cause in (
        ("dropped-key", 23, "leaves out the newest key"),
        ("scale", 29, "used scale 0.13"),
        ("swapped-page", 0, "swaps page"),
    ):
        example["run"](model, ids, other, "torch", {layer: example["FAULTS"][fault]})
        first = checksame.diff(ours, other, steps=0).first_divergence
        assert (first.layer, first.name, first.culprit) == (layer, "attention.out", "b")
        assert cause in first.cause
