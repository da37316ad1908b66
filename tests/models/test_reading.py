import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from checksame.attention.scores.alibi import standard_slopes
from checksame.errors import ChecksameError
from checksame.models import read_model
from checksame.models.reading import layers_in

LLAMA = {"model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
QWEN = {
    **LLAMA,
    "model_type": "qwen2",
    "num_hidden_layers": 28,
    "sliding_window": 4096,
    "max_window_layers": 20,
}
YARN = {"type": "yarn", "factor": 40, "mscale_all_dim": 1.0}
DEEPSEEK = {"model_type": "deepseek_v3", "num_attention_heads": 128, "rope_scaling": YARN}
DEEPSEEK_SCALE = pytest.approx(192**-0.5 * (1 + 0.1 * math.log(40)) ** 2)


def paged(q_heads, kv_heads, dim, v_dim=None, **more):
    return {
        "kind": "paged",
        "q_heads": q_heads,
        "kv_heads": kv_heads,
        "head_dim": dim,
        "v_head_dim": v_dim or dim,
        **more,
    }


def mla(heads, **more):
    return {**paged(heads, 1, 576, 512, **more), "kind": "mla"}


# As the models' publishers write them, which is seldom as transformers saves them.
READ = {
    "head dim from the width": (LLAMA, [paged(32, 8, 128)]),
    "no model type": ({"num_attention_heads": 6, "head_dim": 80}, [paged(6, 6, 80)]),
    "a window that is off": ({**QWEN, "use_sliding_window": False}, [paged(32, 8, 128)]),
    "a window in the last layers": (
        {**QWEN, "use_sliding_window": True},
        [paged(32, 8, 128), paged(32, 8, 128, window_left=4095)],
    ),
    "a window in all layers, by default": (
        {**LLAMA, "model_type": "mistral"},
        [paged(32, 8, 128, window_left=4095)],
    ),
    "no window": ({**LLAMA, "model_type": "mistral", "sliding_window": None}, [paged(32, 8, 128)]),
    "alternating layers, unlisted": (
        {**LLAMA, "model_type": "gemma2", "query_pre_attn_scalar": 144, "sliding_window_size": 4096},
        [
            paged(32, 8, 256, sm_scale=1 / 12, logits_soft_cap=50, **mask)
            for mask in ({"window_left": 4095}, {})
        ],
    ),
    "a text config of defaults, and images": (
        {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text", "sliding_window": 1024}},
        [
            paged(8, 4, 256, window_left=1023),
            paged(8, 4, 256, window_left=1023, spans=True, clamp_spans=True),
            paged(8, 4, 256),
            paged(8, 4, 256, spans=True),
        ],
    ),
    "two head dims": (
        {"model_type": "gemma4_text", "attention_k_eq_v": True, "num_global_key_value_heads": 2},
        [paged(8, 4, 256, window_left=511, sm_scale=1), paged(8, 2, 512, sm_scale=1)],
    ),
    "sinks": (
        {"model_type": "gpt_oss"},
        [paged(64, 8, 64, window_left=127, sinks=True), paged(64, 8, 64, sinks=True)],
    ),
    "chunks": (
        {"model_type": "llama4", "text_config": {"model_type": "llama4_text"}},
        [paged(40, 8, 128, chunk_size=8192), paged(40, 8, 128)],
    ),
    "a hybrid": ({"model_type": "qwen3_next", "full_attention_interval": 4}, [paged(16, 2, 256)]),
    "MLA": (
        DEEPSEEK,
        [mla(128, sm_scale=DEEPSEEK_SCALE), paged(128, 128, 192, 128, sm_scale=DEEPSEEK_SCALE)],
    ),
    "top-k": ({**DEEPSEEK, "model_type": "deepseek_v32"}, [mla(128, sm_scale=DEEPSEEK_SCALE, top_k=2048)]),
    "a known class": (
        {**LLAMA, "model_type": "mine", "architectures": ["Qwen3ForCausalLM"]},
        [paged(32, 8, 128)],
    ),
    "multi-query": (
        {"model_type": "falcon", "hidden_size": 4544, "num_attention_heads": 71, "num_kv_heads": 71},
        [paged(71, 1, 64)],
    ),
    "ALiBi": (
        {"model_type": "bloom", "n_embed": 768, "n_head": 12},
        [paged(12, 12, 64, alibi=standard_slopes(12))],
    ),
    "ALiBi under the scale": (
        {
            "model_type": "falcon",
            "hidden_size": 128,
            "num_attention_heads": 2,
            "alibi": True,
            "multi_query": False,
        },
        [paged(2, 2, 64, alibi=(2**-7, 2**-11))],
    ),
    "a flat multimodal config": ({**QWEN, "model_type": "qwen2_5_vl"}, [paged(32, 8, 128)]),
}
REFUSED = {
    "mamba2 has no attention layers": {"model_type": "mamba2"},
    "'baichuan' is unknown": {**LLAMA, "model_type": "baichuan"},
    "has no num_attention_heads": {"hidden_size": 64},
    "num_key_value_heads must be": {**LLAMA, "num_key_value_heads": "8"},
    "head_dim must be positive": {**LLAMA, "head_dim": -1},
    "must be a multiple of kv_heads": {**LLAMA, "num_key_value_heads": 5},
    "layer 1 has the unknown type 'ring_attention'": {
        **LLAMA,
        "layer_types": ["full_attention", "ring_attention"],
    },
    "has no sliding_window": {**LLAMA, "layer_types": ["sliding_attention"]},
    "it has no attention layers": {**LLAMA, "layer_types": ["linear_attention"]},
    "sets sliding_window, which llama does not have": {**LLAMA, "sliding_window": 64},
    "sets dual_chunk_attention_config": {**QWEN, "dual_chunk_attention_config": {"chunk_size": 8}},
    "has no text_config": {"model_type": "llava"},
    "holds no JSON object": [],
}


@pytest.mark.parametrize(("config", "expected"), READ.values(), ids=READ)
def test_each_kind_of_layer_is_read(config, expected):
    assert [layer.settings for layer in layers_in(config)] == expected


@pytest.mark.parametrize(("message", "config"), REFUSED.items(), ids=REFUSED)
def test_what_is_not_understood_is_refused_by_name(tmp_path, message, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ChecksameError, match=message):
        read_model(str(tmp_path))


def test_a_name_is_fetched_from_the_hub(tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    (saved := tmp_path / "saved").write_text(json.dumps(LLAMA), encoding="utf-8-sig")
    monkeypatch.setattr(hub, "hf_hub_download", lambda *name: {("meta/llama", "config.json"): saved}[name])
    assert [layer.settings for layer in read_model("meta/llama", tp=16)] == [paged(2, 1, 128)]
    with pytest.raises(ChecksameError, match="no file or folder meta/other, and the Hub gives no config"):
        read_model("meta/other")


def test_the_reader_agrees_with_what_transformers_models_call():
    pytest.importorskip("transformers", "5.27")
    script = Path(__file__).parents[2] / "benchmarks" / "model_configs.py"
    models = ["gemma4", "gpt_oss", "llama4_text", "mistral4", "mimo_v2_flash"]
    done = subprocess.run([sys.executable, script, *models], capture_output=True, text=True, timeout=300)
    assert done.stdout.count(": agrees: ") == len(models), done.stdout + done.stderr
