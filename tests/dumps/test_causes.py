from dataclasses import replace

import pytest
import torch

import checksame
from checksame.attention.rotation import Rope, rotate

KEYS, ROPE = 24, Rope(base=1e4)


@pytest.fixture
def call(tmp_path, randn):
    """Records a decode step. `before` edits the recorded K or V, and `inside` what the kernel reads."""

    def write(side, rope=ROPE, before=lambda x: x, inside=lambda x: x, **filters):
        at = torch.arange(KEYS)[:, None]
        q, k = rotate(randn(1, 8, 64), at[-1:], rope), rotate(randn(KEYS, 4, 64, seed=1), at, rope)
        q, k, v = (x.bfloat16() for x in (q, before(k), before(randn(KEYS, 4, 64, seed=2))))
        heads_first = (x.float().transpose(0, 1) for x in (q, inside(k), inside(v)))
        out = torch.nn.functional.scaled_dot_product_attention(*heads_first, enable_gqa=True)
        with checksame.record(tmp_path / side, **filters) as recorder:
            recorder.attention(
                q, k, v, out.transpose(0, 1).bfloat16(), sm_scale=0.125, kv_lens=[KEYS], layer=0
            )
        return tmp_path / side

    return write


def filled(key, content):
    return lambda x: torch.cat([x[:key], content(x)[None].to(x), x[key + 1 :]])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"inside": lambda x: x[:, [0, 2, 1, 3]]}, "B is wrong: it swaps the KV heads 1 and 2"),
        ({"inside": lambda x: x.flip(1)}, "reads the KV heads in another order: 3 for 0, 2 for 1"),
        ({"inside": filled(23, lambda x: x[0] * 0)}, "reads zeros from the slot of the newest key"),
        ({"inside": filled(7, lambda x: x[0] * 0)}, "reads zeros from the slot of key 7 of 24"),
        ({"inside": filled(23, lambda x: x[5])}, "stale slot: key 5 in place of the newest key"),
        ({"before": lambda x: x[:, [0, 2, 1, 3]]}, "the KV heads are swapped: B's 1 is A's 2"),
        ({"before": filled(23, lambda x: x[0] * 0)}, "in B, the slot of key 23 holds zeros"),
        ({"before": filled(23, lambda x: x[22])}, "in B, the slot of key 23 is stale: it holds key 22"),
        ({"before": filled(23, lambda x: x[0].flip(1))}, "key 23 holds unrelated values"),
        ({"rope": replace(ROPE, base=1e6)}, "the RoPE base or frequency scaling differs"),
        ({"rope": replace(ROPE, scale=2.0)}, "RoPE's positions differ"),
        ({"rope": replace(ROPE, interleaved=True)}, "RoPE pairs other channels"),
    ],
)
def test_the_cause_is_named(call, fault, cause):
    assert cause in checksame.diff(call("a"), call("b", **fault)).first_divergence.cause


def test_keys_that_merely_differ_get_no_such_cause(call, noisy):
    first = checksame.diff(call("a"), call("b", before=lambda x: noisy(x, 0.5))).first_divergence
    assert first.cause.startswith("both are right; their inputs already differ")


def test_rotary_tables_show_the_base_and_the_pairing(dump):
    def table(base, interleaved=False):
        cos = (torch.arange(20)[:, None] * base ** -(torch.arange(16) / 16)).cos()
        return dump({"rotary_emb.pt": cos.repeat_interleave(2, 1) if interleaved else cos.repeat(1, 2)})

    assert "RoPE base" in checksame.diff(table(1e4), table(1e6)).first_divergence.cause
    assert "pairs other channels" in checksame.diff(table(1e4), table(1e4, True)).first_divergence.cause


def test_a_filter_may_name_one_part_of_a_call(call):
    report = checksame.diff(*(call(side, include=["attention.out"]) for side in "ab"))
    assert [item.key.name for item in report.comparisons] == ["attention.out"]


def test_an_encoders_layers_are_kept_apart_from_the_decoders(dump, randn):
    names = [f"{stack}.block.{n}.SelfAttention.v" for stack in ("encoder", "decoder") for n in range(2)]
    good = {name: randn(4, 32, seed=at) for at, name in enumerate(names)}
    report = checksame.diff(dump({"x.pt": good}), dump({"x.pt": good | {names[3]: -good[names[3]]}}))
    assert "encoder  0\nno step  ==\nlayer    0\nno step  =X" in str(report)
    assert "this is an input" not in str(report)
