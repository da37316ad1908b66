"""examples/decoder_graph.py: a decoder's whole step as one graph."""

import runpy
from pathlib import Path

import pytest

import checksame_kernels as ck

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/decoder_graph.py"))


def test_200_replays_match_the_plain_model(device):
    errors = EXAMPLE["serve"](device, 200)
    assert len(errors) > 20
    assert errors.max() <= EXAMPLE["TOLERANCE"]


@pytest.mark.parametrize("call", ["apply_rope", "append_kv_slots"])
def test_the_comparison_shows_a_step_that_leaves_a_call_out(device, monkeypatch, call):
    monkeypatch.setattr(ck, call, lambda *_: None)
    assert not EXAMPLE["serve"](device, 4).max() <= EXAMPLE["TOLERANCE"]
