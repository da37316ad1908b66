import pytest
import torch

import checksame
from checksame.errors import ChecksameError


def diff(a, b, **options):
    return checksame.diff(a, b, allow_missing=True, **options)


def place(report):
    first = report.first_divergence
    return first and (first.layer, first.name.split(".", 3)[-1])


def editing(path, change):
    return lambda engine: engine.get_submodule(path).register_forward_hook(lambda _, __, out: change(out))


def with_other_names(folder):
    """Rename a recording's modules, so that no name says what its tensor is."""
    manifest = folder / "checksame-manifest.jsonl"
    others = {
        "model.layers": "blocks",
        "self_attn.attn": "mixer.core",
        "self_attn": "mixer",
        "o_proj": "second",
    }
    others |= {"input_layernorm": "ln_a", "post_attention_layernorm": "ln_b", "lm_head": "unembed"}
    for old, new in (others | {"embed_tokens": "tok"}).items():
        manifest.write_text(manifest.read_text().replace(old, new))
    return folder


@pytest.fixture(scope="module")
def right(llama):
    return llama.engine()


def test_fused_and_split_tensors_are_paired_by_their_values(llama, right):
    report = diff(llama.a, right)
    assert (report.ok, report.caveats) == (True, [])
    assert {
        "self_attn.k_proj = self_attn.qkv_proj[64:96]",
        "mlp.up_proj = mlp.gate_up_proj[96:192]",
        "mlp.act_fn * mlp.up_proj = mlp.act_fn",
        "model.layers.{layer} = model.layers.{layer} + 1",
    } <= {str(link).replace("model.layers.{layer}.", "") for link in report.mapping}
    assert diff(right, llama.a).ok
    assert not checksame.diff(llama.a, right).ok  # the engine's `attn` has no counterpart


def test_a_mapping_can_be_saved_edited_and_given_back(llama, right, tmp_path):
    file = tmp_path / "names.txt"
    found = diff(llama.a, right, save_mapping=file)
    assert diff(llama.a, right, mapping=file).counts == found.counts
    file.write_text(file.read_text().replace("[64:96]", "[96:128]"))
    assert place(diff(llama.a, right, mapping=file)) == (0, "self_attn.k_proj")
    file.write_text("lm_head = head\n")
    with pytest.raises(ChecksameError, match="line 1: B has no tensor head"):
        diff(llama.a, right, mapping=file)


@pytest.mark.parametrize("layer", [0, 2])
@pytest.mark.parametrize(
    ("module", "change", "seen_in"),
    [
        ("self_attn.attn", lambda out: out * 1.1, "self_attn.o_proj"),
        ("mlp.gate_up_proj", lambda out: out * (torch.arange(192) >= 12), "mlp.gate_proj"),
        ("post_attention_layernorm", lambda out: (out[0] * 0.95, out[1]), "post_attention_layernorm"),
    ],
)
def test_a_fault_is_located_even_in_the_first_layer(llama, layer, module, change, seen_in):
    wrong = llama.engine(editing(f"model.layers.{layer}.{module}", change))
    assert place(diff(llama.a, wrong)) == (layer, seen_in)


def test_requests_are_matched_whatever_their_order_and_warm_up(llama):
    report = diff(llama.a, llama.engine(prompts=llama.prompts[::-1], warm_up=True))
    assert (report.ok, report.caveats) == (True, ["1 request ran only in B"])


def test_logits_that_go_to_another_request_fail(llama):
    assert place(diff(llama.a, llama.engine(editing("lm_head", lambda out: out.flip(0))))) == (
        None,
        "lm_head",
    )


def test_sglangs_own_dump_of_two_ranks_pairs_with_transformers(llama):
    right, wrong = llama.sglang(), llama.sglang(editing("model.layers.1.mlp.act_fn", lambda out: out * 1.1))
    report = diff(llama.a, right)
    assert (report.ok, report.caveats) == (True, []), str(report)
    assert "qkv_proj[32:48,96:112]" in str(report)
    assert place(diff(llama.a, wrong)) == place(diff(right, wrong)) == (1, "mlp.act_fn")


def test_a_module_that_the_layers_share_is_recorded_in_each(llama, right):
    def share(engine):
        for layer in engine.model.layers:
            layer.self_attn.rotary_emb = engine.model.layers[0].self_attn.rotary_emb

    assert checksame.diff(right, llama.engine(share), exact=True).ok


def test_padding_is_left_out(llama):
    assert checksame.diff(llama.a, llama.reference("sdpa")).ok


def test_a_pass_without_layers_or_logits_is_no_plain_pass(llama):
    outside = llama.engine(include=["input_ids", "positions", "embed_tokens", "rotary_emb"])
    assert str(diff(llama.a, outside)).startswith("ERROR no layer was compared")
    assert str(diff(llama.a, llama.engine(exclude="layers.1"))).startswith("PASS in part:")


def test_transformers_continuous_batching_passes_against_generate(llama, tmp_path):
    from transformers import ContinuousBatchingConfig, GenerationConfig

    llama.model.set_attn_implementation("sdpa")
    greedy = GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1, pad_token_id=0)
    sizes = ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=16)
    with checksame.record(tmp_path, llama.model):
        llama.model.generate_batch(llama.prompts, greedy, sizes, progress_bar=False)
    report = checksame.diff(llama.a, tmp_path)
    assert (report.ok, report.caveats) == (True, ["1 request ran only in B"]), str(report)  # its warm-up
    assert sum(item.key.name == "lm_head" for item in report.comparisons) == 3


def test_following_the_engine_judges_each_module_alone(llama):
    def two_faults(engine):
        editing("model.layers.0.self_attn.attn", lambda out: out * 1.5)(engine)
        editing("model.layers.2.mlp.act_fn", lambda out: out * 1.05)(engine)

    wrong = llama.engine(two_faults)
    report = diff(llama.reference(follow=diff(llama.a, wrong)), wrong)
    failed = {
        item.key.name
        for item in report.comparisons
        if item.status == "diverged" and item.key.layer is not None
    }
    assert failed == {
        "model.layers.0.self_attn.o_proj",
        "model.layers.2.mlp.act_fn",
        "model.layers.2.mlp.down_proj",
    }


def test_following_a_right_engine_passes_and_needs_the_same_run(llama, right):
    report = diff(llama.a, right)
    assert diff(llama.reference(follow=report), right).ok
    with pytest.raises(ChecksameError, match="input_ids is not as in"):
        llama.reference(prompts=llama.prompts[::-1], follow=report)
    with pytest.raises(ChecksameError, match="follow is a"):
        llama.reference(follow=right)


def flip_at_nearest_tie(logits):
    """Let the third expert just pass the second, for the token in which they are closest."""
    values, experts = logits.float().topk(3)
    token = (values[:, 1] - values[:, 2]).argmin()
    logits = logits.clone()
    logits[token, experts[token, 1:]] = logits[token, experts[token, 1:]].flip(0)
    return logits if values[token, 1] - values[token, 2] < 0.03 else None


def test_an_expert_flip_at_a_near_tie_passes_and_hides_no_later_fault(moe):
    flips = editing("model.layers.0.mlp.gate", flip_at_nearest_tie)
    report = diff(moe.a, moe.engine(flips))
    assert report.ok, str(report)
    assert (report.expert_flips[0].layer, 0 <= report.expert_flips[0].margin < 0.05) == (0, True)
    fault = editing("model.layers.2.self_attn.attn", lambda out: out * 1.2)
    assert place(diff(moe.a, moe.engine(lambda e: (flips(e), fault(e))))) == (2, "self_attn.o_proj")


def test_other_experts_without_a_tie_are_a_fault(moe):
    def misroute(engine):
        experts = engine.get_submodule("model.layers.1.mlp.experts")
        experts.register_forward_pre_hook(lambda _, given: (given[0], torch.roll(given[1], 1, -1)))

    assert place(diff(moe.a, moe.engine(misroute))) == (1, "mlp.experts")


def test_what_only_the_reference_ran_is_no_plain_pass(llama):
    other_prompt = [*llama.prompts[:2], [1, *llama.prompts[2]]]
    report = diff(llama.a, llama.engine(prompts=other_prompt, warm_up=True))
    assert report.caveats == ["1 request ran only in A", "2 requests ran only in B"]
    assert diff(llama.a, llama.engine(steps="0-1")).caveats[0] == "not compared: 2 steps, from step 1 on"
    assert diff(llama.a, llama.engine(exclude=["lm_head", "output"])).caveats == ["logits were not compared"]


@pytest.mark.parametrize(
    ("module", "change", "seen_in"),
    [
        ("model.layers.0.self_attn.attn", lambda out: out * torch.nan, (0, "self_attn.o_proj")),
        ("model.layers.0.input_layernorm", lambda out: out * torch.nan, (0, "input_layernorm")),
        ("model.embed_tokens", lambda out: out.square(), (None, "embed_tokens")),
        ("lm_head", lambda out: out.roll(1, -1), (None, "lm_head")),
    ],
)
def test_garbage_under_other_names_is_still_paired(llama, module, change, seen_in):
    wrong = llama.engine(editing(module, change), exclude="output")
    assert place(diff(llama.a, with_other_names(wrong), steps="0")) == seen_in


def test_a_factor_in_every_layer_is_paired_though_a_norm_undoes_it(llama, tmp_path):
    def scale(engine):
        for layer in engine.model.layers:
            layer.self_attn.o_proj.register_forward_hook(lambda _, __, out: out * 1.1)
            layer.post_attention_layernorm.register_forward_pre_hook(
                lambda _, given: (given[0] / 1.1, given[1])
            )

    wrong, file = with_other_names(llama.engine(scale)), tmp_path / "names.txt"
    assert place(diff(llama.a, wrong, save_mapping=file)) == (0, "self_attn.o_proj")
    assert "o_proj = blocks.{layer}.mixer.second  # guessed" in file.read_text()
    assert place(diff(llama.a, wrong, mapping=file)) == (0, "self_attn.o_proj")
    file.write_text("".join(line for line in file.read_text().splitlines(True) if "guessed" not in line))
    assert diff(llama.a, wrong, mapping=file).caveats == ["attention's results were not compared"]


def test_an_embedding_that_is_scaled_later_is_not_blamed(llama):
    def scale_later(engine):
        embed = engine.model.embed_tokens
        embed.register_forward_hook(lambda _, __, out: out / 8)
        engine.model.layers[0].register_forward_pre_hook(
            lambda _, given: (given[0], given[1] * 8, *given[2:])
        )
        editing("model.layers.1.self_attn.attn", lambda out: out.roll(16, -1))(engine)

    wrong = llama.engine(scale_later)
    assert place(diff(llama.a, wrong)) == (1, "self_attn.o_proj")
    assert place(diff(llama.a, with_other_names(wrong))) == (1, "self_attn.o_proj")


def test_a_divergence_names_the_unpaired_tensors_before_it(llama):
    wrong = llama.engine(
        editing("model.layers.1.self_attn.attn", lambda out: -out), include=["input_ids", "positions", "mlp"]
    )
    assert "B has no counterpart of model.layers.1.input_layernorm, " in str(diff(llama.a, wrong))
