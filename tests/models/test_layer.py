import pytest

from checksame.errors import ChecksameError
from checksame.models import WELL_KNOWN, Layer
from checksame.problem import Request


def heads(layer):
    return layer.settings["q_heads"], layer.settings["kv_heads"]


def test_ranks_divide_the_heads_and_replicate_too_few_kv_heads():
    layer = Layer.paged("model", 64, 4, 128)
    assert [heads(layer.sharded(tp)) for tp in layer.tp_sizes] == [(64, 4), (32, 2), (16, 1), (8, 1), (4, 1)]
    assert heads(Layer.mla("model", 128).sharded(8)) == (16, 1)


def test_a_rank_keeps_the_slopes_of_its_own_heads():
    layer = Layer.paged("model", 4, 4, 128, alibi=(0.5, 0.25, 0.125, 0.0625))
    assert layer.sharded(2).settings["alibi"] == (0.5, 0.25)


@pytest.mark.parametrize("tp", [0, 3, 4])
def test_an_impossible_number_of_ranks_is_refused_with_the_possible_ones(tp):
    with pytest.raises(ChecksameError, match=r"40 query heads and 10 KV heads.* 1, 2, 5, 10, 20, 40$"):
        Layer.paged("phi-4", 40, 10, 128).sharded(tp)


def test_every_well_known_layer_is_a_case_on_each_of_its_ranks():
    for layer in WELL_KNOWN:
        for tp in layer.tp_sizes:
            assert layer.sharded(tp).case([Request(2, 40)]).q_heads * tp == layer.settings["q_heads"]
