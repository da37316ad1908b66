"""Differences that two right runs have, each beside the fault that looks like it."""

import pytest
import torch

import checksame


def where(report):
    return report.first_divergence and (report.first_divergence.step, report.first_divergence.name)


@pytest.mark.parametrize(("runner_up", "found"), [(4.97, None), (0.0, (1, "input_ids"))])
def test_a_greedy_fork_passes_only_at_a_near_tie(dump, randn, runner_up, found):
    def run(choice, lift):
        logits = randn(1, 3, 64)
        logits[0, -1, :2] = torch.tensor([5.0, runner_up + lift])
        first = {"input_ids": torch.tensor([[7, 8, 9]]), "logits": logits}
        second = {"input_ids": torch.tensor([[choice]]), "logits": randn(1, 1, 64, seed=choice)}
        return dump({"step0.pt": first, "step1.pt": second})

    report = checksame.diff(run(0, 0), run(1, 0.06))
    assert (where(report), report.ok) == (found, not found)
    assert report.caveats == ([] if found else ["1 request was compared only up to a fork at a near tie"])
    assert report.token_forks[0].margins[0] == pytest.approx(5 - runner_up, abs=0.02)


@pytest.mark.parametrize(("runner_up", "found"), [(3.97, None), (2.0, (0, "layers.0.router"))])
def test_a_router_that_returns_sparse_scores_may_flip_at_a_near_tie(dump, randn, runner_up, found):
    def run(choice, lift):
        logits = randn(12, 8)
        logits[5, :2] = torch.tensor([4.0, runner_up + lift])
        chosen = logits.argmax(1).index_fill(0, torch.tensor(5), choice)
        scores = torch.nn.functional.one_hot(chosen, 8) * logits.sigmoid()
        outputs = scores.T[:, :, None] * randn(8, 12, 32)  # every expert gets every token
        layer = {
            "router": scores,
            "router.1": logits,
            "experts": outputs.flatten(0, 1),
            "moe": outputs.sum(0),
        }
        named = {f"layers.0.{name}": value for name, value in layer.items()}
        return dump({"step0.pt": {"input_ids": torch.arange(12)[None], **named}})

    report = checksame.diff(run(0, 0), run(1, 0.06))
    assert (where(report), len(report.expert_flips)) == (found, int(not found))


def test_calls_of_one_module_pair_in_any_order(tmp_path, randn):
    def run(name, seeds):
        with checksame.record(tmp_path / name) as recorder:
            for seed in seeds:
                recorder.tensor("rotary_emb", randn(6, 16, seed=seed))
        return tmp_path / name

    assert checksame.diff(run("a", [1, 2]), run("b", [2, 1])).ok
    assert not checksame.diff(tmp_path / "a", run("c", [2, 3])).ok


@pytest.mark.parametrize(("size", "found"), [(8, None), (1, (0, "layers.0.attn.o_proj"))])
def test_only_huge_scores_excuse_a_jump_in_attention(dump, randn, noisy, size, found):
    inputs = {f"layers.0.attn.{part}_proj": randn(16, 64) * size for part in "qk"}
    a, b = (dump({"step0.pt": inputs | {"layers.0.attn.o_proj": noisy(randn(16, 64), e)}}) for e in (0, 0.15))
    assert where(checksame.diff(a, b)) == found


def test_a_layers_own_output_can_be_left_out_without_its_parts(dump, randn):
    a, b = (
        dump({"step0.pt": {"layers.0.mlp": randn(4, 8), "layers.0": randn(4, 8, seed=s)}}) for s in (0, 1)
    )
    assert [item.key.name for item in checksame.diff(a, b, exclude="layers.?").comparisons] == [
        "layers.0.mlp"
    ]


def test_a_call_that_is_right_on_both_sides_leaves_the_headline_to_a_later_fault(tmp_path, randn, noisy):
    def run(name, noise, factor):
        k, v = randn(32, 4, 64, seed=1), randn(32, 4, 64, seed=2)
        q = noisy(randn(32, 4, 64) * 12, noise)  # scores so sharp that rounding picks other keys
        heads_first = (x.float().transpose(0, 1) for x in (q, k, v))
        out = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, scale=1.0)
        with checksame.record(tmp_path / name) as recorder:
            recorder.attention(q, k, v, out.transpose(0, 1).bfloat16(), sm_scale=1.0, kv_lens=[32], layer=0)
            recorder.next_step()
            recorder.tensor("mlp", v * factor, layer=0)
        return tmp_path / name

    a, b = run("a", 0, 1), run("b", 0.01, 2)
    assert where(checksame.diff(a, b, replay=False)) == (0, "attention.out")
    assert where(checksame.diff(a, b)) == (1, "mlp")


@pytest.mark.parametrize(("factor", "found"), [(1, None), (1.1, (1, "decoder.layers.0.self_attn"))])
def test_an_encoders_drift_counts_only_in_cross_attention(dump, randn, noisy, factor, found):
    errors = {
        "encoder_outputs": 0.3,
        "decoder.layers.0.self_attn": 0.005,
        "decoder.layers.1.encoder_attn": 0.2,
    }
    encoder = {f"encoder.layers.{n}": error for n, error in enumerate((0.02, 0.05, 0.13, 0.3))}

    def run(noise, factor):
        steps = [
            {name: noisy(randn(16, 64), noise * e) for name, e in own.items()} for own in (encoder, errors)
        ]
        steps[1]["decoder.layers.0.self_attn"] *= factor
        return dump({f"step{at}.pt": tensors for at, tensors in enumerate(steps)})

    assert where(checksame.diff(run(0, 1), run(1, factor))) == found


@pytest.mark.parametrize(("weights", "passes"), [([0.25, 0.75], True), ([0.75, 0.25], False)])
def test_experts_may_come_in_any_order_if_each_keeps_its_weight(dump, weights, passes):
    def run(experts, weights):
        tensors = {"topk_ids": torch.tensor([experts] * 4), "topk_weights": torch.tensor([weights] * 4)}
        return dump({f"layer_0_{name}.pt": value for name, value in tensors.items()})

    assert checksame.diff(run([3, 5], [0.75, 0.25]), run([5, 3], weights)).ok == passes
