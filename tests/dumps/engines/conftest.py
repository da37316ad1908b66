import itertools
import runpy
from pathlib import Path

import pytest
import torch

import checksame

PROMPTS = [[5, 9, 41, 7, 88, 23, 60, 14, 3, 77, 31, 52, 19], [8, 70, 33, 12], [64, 21, 90, 45, 6, 17, 38]]
SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1, "eos_token_id": None}


class Runs:
    """Records a tiny model with random weights, in transformers and in the example's engine."""

    def __init__(self, folder, kind, **sizes):
        transformers = pytest.importorskip("transformers")
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **SIZES | sizes)
        self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        self._engine = runpy.run_path(str(Path(__file__).parents[3] / "examples/small_engine.py"))["Engine"]
        self._folders = (folder / str(number) for number in itertools.count())
        self.prompts = PROMPTS
        self.a = self.reference()

    def reference(self, attention="eager", prompts=PROMPTS, **options):
        """One batch, padded on the left."""
        self.model.set_attn_implementation(attention)
        ids = torch.tensor([[0] * (max(map(len, prompts)) - len(prompt)) + prompt for prompt in prompts])
        with checksame.record(folder := next(self._folders), self.model, **options):
            self.model.generate(
                ids, attention_mask=(ids > 0).long(), max_new_tokens=3, do_sample=False, pad_token_id=0
            )
        return folder

    def engine(self, edit=lambda engine: None, prompts=PROMPTS, warm_up=False, **options):
        engine = self._engine(self.model)
        edit(engine)
        with checksame.record(folder := next(self._folders), engine, **options):
            if warm_up:
                engine.generate([[1] * 5], 2)
            engine.generate(prompts, 3, budget=10)
        return folder

    def sglang(self, edit=lambda engine: None, ranks=2):
        """The engine as SGLang's forward hook dumps it: leaf modules, in a file for each rank and pass."""
        engine, folder, found, passes = self._engine(self.model), next(self._folders), {}, itertools.count()
        for layer in engine.model.layers:
            layer.self_attn.rotary_emb = engine.model.layers[0].self_attn.rotary_emb
        edit(engine)

        def shard(name, value, rank):
            if isinstance(value, tuple):
                return [shard(name, part, rank) for part in value]
            word, width = name.rpartition(".")[2], value.shape[-1]
            parts = {"qkv_proj": engine.model.layers[0].self_attn.sizes, "gate_up_proj": width // 2}
            parts |= dict.fromkeys(["rotary_emb", "attn", "act_fn"], width)
            if word not in parts:
                return value
            return torch.cat([part.chunk(ranks, -1)[rank] for part in value.split(parts[word], -1)], -1)

        def write(_engine, _args, given, logits):
            found.update(
                {f"model.forward_batch_info.{key}": given[key] for key in ("input_ids", "positions")}
            )
            number, found["logits_processor"] = next(passes), found.pop("lm_head").float()
            for rank in range(ranks):
                (own := folder / f"TP{rank}_PP0_Rank{rank}_pid7").mkdir(parents=True, exist_ok=True)
                torch.save(
                    {name: shard(name, x, rank) for name, x in found.items()}, own / f"Pass{number:05}.pt"
                )
            found.clear()

        for name, module in engine.named_modules(remove_duplicate=False):
            if not list(module.children()):
                module.register_forward_hook(lambda _, __, out, name=name: found.update({name: out}))
        engine.register_forward_hook(write, with_kwargs=True)
        engine.generate(PROMPTS, 3, budget=10)
        return folder


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    experts = {
        "num_experts": 16,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    }
    return Runs(tmp_path_factory.mktemp("moe"), "qwen3_moe", **experts)
