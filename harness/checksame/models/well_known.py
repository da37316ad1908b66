"""The attention layers of well-known models, before tensor parallelism. Models of one shape share a row."""

from checksame.attention.scores.alibi import standard_slopes
from checksame.models.layer import Layer

_paged, _mla = Layer.paged, Layer.mla
_DEEPSEEK_SCALE = 0.1352337788608801  # 192^-0.5, times the square of YaRN's 0.1 ln 40 + 1

WELL_KNOWN: tuple[Layer, ...] = (
    _paged("llama-2-7b", 32, 32, 128),
    _paged("llama-3-8b", 32, 8, 128),
    _paged("llama-3-70b", 64, 8, 128),
    _paged("llama-3.1-405b", 128, 8, 128),
    _paged("llama-3.2-1b", 32, 8, 64),
    _paged("llama-3.2-3b", 24, 8, 128),
    _paged("llama-4, global", 40, 8, 128),
    _paged("llama-4, chunked", 40, 8, 128, chunk_size=8192),
    _paged("mistral-7b-v0.1", 32, 8, 128, window_left=4095),
    _paged("mixtral-8x22b", 48, 8, 128),
    _paged("qwen2.5-0.5b", 14, 2, 64),
    _paged("qwen2.5-1.5b", 12, 2, 128),
    _paged("qwen2.5-7b", 28, 4, 128),
    _paged("qwen3-30b-a3b", 32, 4, 128),
    _paged("qwen3-235b-a22b", 64, 4, 128),
    _paged("qwen3-next", 16, 2, 256),
    _paged("gemma-2-9b, global", 16, 8, 256, logits_soft_cap=50.0),
    _paged("gemma-2-9b, window", 16, 8, 256, logits_soft_cap=50.0, window_left=4095),
    _paged("gemma-3-1b, window", 4, 1, 256, window_left=511),
    _paged("gemma-3-27b, global", 32, 16, 128, sm_scale=168**-0.5),
    _paged("gemma-3-27b, window", 32, 16, 128, sm_scale=168**-0.5, window_left=1023),
    _paged("gemma-4-31b, global", 32, 4, 512, sm_scale=1.0),
    _paged("gemma-4-31b, window", 32, 16, 256, sm_scale=1.0, window_left=1023),
    _paged("gpt-oss, global", 64, 8, 64, sinks=True),
    _paged("gpt-oss, window", 64, 8, 64, sinks=True, window_left=127),
    _paged("phi-2", 32, 32, 80),
    _paged("phi-3-mini", 32, 32, 96, window_left=2046),
    _paged("phi-4", 40, 10, 128),
    _paged("glm-4-9b", 32, 2, 128),
    _paged("glm-4.5", 96, 8, 128),
    _paged("mimo-v2-flash, global", 64, 4, 192, 128),
    _paged("mimo-v2-flash, window", 64, 8, 192, 128, sinks=True, window_left=128),
    _paged("starcoder", 48, 1, 128),
    _paged("falcon-7b", 71, 1, 64),
    _paged("falcon-180b", 232, 8, 64),
    _paged("bloom-7b1", 32, 32, 128, alibi=standard_slopes(32)),
    _paged("deepseek-v3, unabsorbed", 128, 128, 192, 128, sm_scale=_DEEPSEEK_SCALE),
    _mla("deepseek-v3", 128, sm_scale=_DEEPSEEK_SCALE),
    _mla("glm-4.7-flash", 20, sm_scale=256**-0.5),
)
