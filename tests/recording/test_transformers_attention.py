import pytest
import torch

import checksame
from checksame.recording.masks import pattern_of

transformers = pytest.importorskip("transformers")


def tiny(dtype=torch.float16, **settings):
    torch.manual_seed(0)
    shape = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 32}
    config = transformers.MistralConfig(
        vocab_size=50,
        num_hidden_layers=2,
        initializer_range=0.1,
        **shape,
        **{"sliding_window": None, **settings},
    )
    return transformers.MistralForCausalLM(config).to(dtype).eval()


def logits(model, attention, mask, **options):
    """Of a prefill and two decode steps, on fixed tokens."""
    model.set_attn_implementation(attention)
    ids = torch.arange(mask.numel()).view(mask.shape) % 47 + 3
    options |= {"max_new_tokens": 3, "pad_token_id": 0, "prefix_allowed_tokens_fn": lambda *_: [7]}
    done = model.generate(
        ids, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **options
    )
    return torch.stack(done.logits)


@pytest.mark.parametrize(
    ("settings", "options"), [({}, {}), ({"sliding_window": 6}, {}), ({}, {"cache_implementation": "static"})]
)
def test_a_padded_batch_matches_sdpa(settings, options, tmp_path):
    model, mask = tiny(**settings), (torch.arange(20) >= torch.tensor([[0], [9]])).long()
    wanted = logits(model, "sdpa", mask)
    with checksame.record(tmp_path):
        got = logits(model, checksame.register_attention("torch"), mask, **options)
    assert (got - wanted).abs().max() < 0.02 * wanted.std()
    assert checksame.replay(tmp_path).counts() == {"right": 6}


def test_what_a_backend_cannot_serve_is_named():
    mask = torch.ones(1, 4, dtype=torch.long)
    with pytest.raises(checksame.ChecksameError, match="fp16, bf16 or fp32"):
        logits(tiny(torch.float64), checksame.register_attention("torch"), mask)
    with pytest.raises(checksame.ChecksameError, match="cannot serve layer 1: does not declare head dim 32"):
        logits(tiny(), checksame.register_attention("torch", layers={1: lambda batch: None}), mask)


def test_masks():
    causal = torch.ones(1, 5, 5, dtype=torch.bool).tril()
    right_padded = pattern_of(causal & (torch.arange(5) < 3), causal=True)
    assert right_padded.queries.tolist() == right_padded.keys.tolist() == [[True] * 3 + [False] * 2]
    assert not pattern_of(torch.ones_like(causal), causal=False).causal
    causal[0, 4, 2] = False
    with pytest.raises(checksame.ChecksameError, match="neither full nor causal"):
        pattern_of(causal, causal=True)
