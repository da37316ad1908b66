"""Tables of attention behaviour that is in a model's code but not in its config, such as sinks.

They are keyed by transformers' names for model types.
"""


def _each(names: str, value: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), value)


SINKS = {"gpt_oss", "flint", "granite_swa", "granitemoe_swa", "deepseek_v4", "hy_v4", "hy_v4_vl_text"}
SINKS_IN_WINDOWS = {"mimo_v2_flash"}
GEMMA_4 = {"gemma4_text", "gemma4_unified_text"}
UNSCALED = {*GEMMA_4, "gemma3n_text", "gpt_neo"}  # the softmax scale is 1
ZAMBA = {"zamba", "zamba2"}  # attention sees two hidden states side by side, and scales as for one
MLA_WITHOUT_YARN_SCALE = {"kimi_linear", "dots3_note_text"}
# Not causal, unless `is_decoder` is set.
ENCODERS = {
    *(
        "bert",
        "bert-generation",
        "camembert",
        "data2vec-text",
        "electra",
        "ernie",
        "megatron-bert",
        "rembert",
    ),
    *("roberta", "roberta-prelayernorm", "roc_bert", "roformer", "xlm-roberta", "xlm-roberta-xl", "xmod"),
}

# Models that bring their own code, and whose attention is that of another type.
SAME_AS = {
    **_each("internlm2 minicpm deepseek xverse orion", "llama"),
    "kimi_k2": "deepseek_v3",
    "mimo": "qwen2",
}

REFUSED = {
    **_each("mamba mamba2 falcon_mamba rwkv xlstm", "has no attention layers"),
    **_each(
        "big_bird bigbird_pegasus reformer doge kolibri1_1 glm5_next_text",
        "has a sparse attention of its own, which no case expresses",
    ),
    **_each(
        "cpmant prophetnet xlnet t5 mt5 inkling_text inkling2_text inkling2_loop_text",
        "adds a learned bias to its scores, which no case expresses",
    ),
}
