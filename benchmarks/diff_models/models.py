"""The architectures: trained models where a small one is published, and otherwise random weights."""

import json
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

PROMPTS = [
    "The tide went out at dawn, and the boats lay on their sides in the mud of the harbour.",
    "To sort a list in Python, call",
    "Seven of the nine judges agreed that the law was",
]
_LONG = 256  # tokens
_SMALL = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.08,  # scores of about 1, so that attention is neither flat nor one-hot
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MLA = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "q_lora_rank": 48,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "head_dim": 16,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 64,
}
_EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 64}
_WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}


@dataclass(frozen=True)
class Architecture:
    source: str  # a model on the hub, or a model type that gets random weights
    config: dict[str, Any] = field(default_factory=dict)
    loader: str = "AutoModelForCausalLM"
    held_out: bool = False  # first run after the rule's constants had been chosen

    @property
    def trained(self) -> bool:
        return "/" in self.source

    def load(self, dtype: torch.dtype) -> Any:
        if self.trained:
            return getattr(transformers, self.loader).from_pretrained(self.source, dtype=dtype, **self.config)
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(self.source, **_SMALL | self.config))
        for name, parameter in model.named_parameters():
            # Weights are rounded as a checkpoint's are. Rotary frequencies are buffers, and stay in fp32.
            noise = torch.randn_like(parameter) * 0.1 * ("norm" in name)
            parameter.data = (parameter.data + noise).bfloat16().to(dtype)
        return model.eval()

    def prompts(self) -> list[list[int]]:
        if self.trained:
            return AutoTokenizer.from_pretrained(self.source)(PROMPTS).input_ids
        generator = torch.Generator().manual_seed(1)
        return [torch.randint(3, 512, (length,), generator=generator).tolist() for length in (19, 7, 10)]

    def long_prompt(self) -> list[int]:
        if self.trained:
            return AutoTokenizer.from_pretrained(self.source)(json.__doc__).input_ids[:_LONG]
        return torch.randint(3, 512, (_LONG,), generator=torch.Generator().manual_seed(2)).tolist()


ARCHITECTURES = {
    "smollm2": Architecture("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "pythia": Architecture("EleutherAI/pythia-70m"),
    "t5": Architecture("google-t5/t5-small", loader="AutoModelForSeq2SeqLM"),
    "whisper": Architecture("openai/whisper-tiny", loader="AutoModelForSpeechSeq2Seq"),
    "granite-moe": Architecture("ibm-granite/granite-3.1-1b-a400m-instruct", {"num_hidden_layers": 6}),
    "mixtral": Architecture("mixtral", {"num_local_experts": 8}),
    "gpt-oss": Architecture("gpt_oss", {"num_local_experts": 16, **_WINDOWS}),
    "deepseek-v3": Architecture("deepseek_v3", _MLA),
    "gemma3": Architecture("gemma3_text", {"query_pre_attn_scalar": 32, **_WINDOWS}),
    "qwen3-moe": Architecture("qwen3_moe", {"num_experts": 32, **_EXPERTS}),
    "gpt2": Architecture("openai-community/gpt2", held_out=True),
    "flan-t5": Architecture("google/flan-t5-small", loader="AutoModelForSeq2SeqLM", held_out=True),
    "deepseek-v2": Architecture("deepseek_v2", _MLA | {"q_lora_rank": None}, held_out=True),
    "glm4-moe": Architecture(
        "glm4_moe", {"n_routed_experts": 16, "first_k_dense_replace": 1, **_EXPERTS}, held_out=True
    ),
    "olmoe": Architecture("olmoe", {"num_experts": 16, "num_experts_per_tok": 4}, held_out=True),
    "cohere2": Architecture("cohere2", _WINDOWS, held_out=True),
    "phi3": Architecture("phi3", held_out=True),
    "olmo2": Architecture("olmo2", held_out=True),
}
