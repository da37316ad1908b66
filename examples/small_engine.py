"""A small engine for Llama-like models, whose modules have vLLM's names and return what vLLM's do.

It has flat tokens, fused `qkv_proj` and `gate_up_proj`, `(hidden, residual)`, chunked prefill, several
requests in a step, and logits for last tokens only. Its weights come from a transformers model.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Chunks = list[tuple[int, int]]  # for each request of a step: its number, and how many tokens it has there


def fused(*parts: nn.Linear) -> nn.Linear:
    weight = torch.cat([part.weight for part in parts])
    linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = nn.Parameter(weight)
    if parts[0].bias is not None:
        linear.bias = nn.Parameter(torch.cat([part.bias for part in parts]))
    return linear


class RMSNorm(nn.Module):
    def __init__(self, source: Any) -> None:
        super().__init__()
        self.weight, self.eps = source.weight, source.variance_epsilon

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        total = x.float() if residual is None else x.float() + residual
        out = functional.rms_norm(total, self.weight.shape, self.weight.float(), self.eps).to(x.dtype)
        return out if residual is None else (out, total.to(x.dtype))


class RotaryEmbedding(nn.Module):
    def __init__(self, dim: int, base: float) -> None:
        super().__init__()
        self.dim, self.base = dim, base

    def forward(self, positions: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        angles = positions[:, None, None] * self.base ** (-torch.arange(0, self.dim, 2) / self.dim)
        turned = []
        for x in tensors:
            first, second = x.float().view(len(x), -1, self.dim).chunk(2, -1)
            pairs = torch.complex(first, second) * torch.polar(torch.ones_like(angles), angles)
            turned.append(torch.cat([pairs.real, pairs.imag], -1).flatten(1).to(x.dtype))
        return tuple(turned)


class Attention(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim
        self.cache: dict[int, list[Tensor]] = defaultdict(list)  # by request: [2, kv_heads, tokens, dim]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, chunks: Chunks) -> Tensor:
        sizes, outs = [size for _, size in chunks], []
        parts = (x.view(len(x), -1, self.dim).transpose(0, 1).float().split(sizes, 1) for x in (q, k, v))
        for (request, size), queries, *new in zip(chunks, *parts, strict=True):
            self.cache[request].append(torch.stack(new))
            keys, values = torch.cat(self.cache[request], 2)
            mask = torch.ones(size, keys.shape[1], dtype=torch.bool).tril(keys.shape[1] - size)
            outs.append(functional.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True))
        return torch.cat(outs, 1).transpose(0, 1).flatten(1).to(q.dtype)


class SelfAttention(nn.Module):
    def __init__(self, source: Any) -> None:
        super().__init__()
        parts, config = (source.q_proj, source.k_proj, source.v_proj), source.config
        self.dim, self.sizes = source.head_dim, [part.out_features for part in parts]
        self.qkv_proj, self.o_proj = fused(*parts), fused(source.o_proj)
        if hasattr(source, "q_norm"):
            self.q_norm, self.k_norm = RMSNorm(source.q_norm), RMSNorm(source.k_norm)
        rope = getattr(config, "rope_parameters", None) or vars(config)
        self.rotary_emb, self.attn = RotaryEmbedding(self.dim, rope["rope_theta"]), Attention(self.dim)

    def forward(self, positions: Tensor, x: Tensor, chunks: Chunks) -> Tensor:
        q, k, v = self.qkv_proj(x).split(self.sizes, -1)
        if hasattr(self, "q_norm"):
            q = self.q_norm(q.view(len(q), -1, len(self.q_norm.weight))).flatten(1)
            k = self.k_norm(k.view(len(k), -1, len(self.k_norm.weight))).flatten(1)
        return self.o_proj(self.attn(*self.rotary_emb(positions, q, k), v, chunks))


class SiluAndMul(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        gate, up = x.float().chunk(2, -1)
        return (functional.silu(gate) * up).to(x.dtype)


class MLP(nn.Module):
    def __init__(self, source: Any) -> None:
        super().__init__()
        self.gate_up_proj, self.act_fn = fused(source.gate_proj, source.up_proj), SiluAndMul()
        self.down_proj = fused(source.down_proj)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_up_proj(x)))


class FusedMoE(nn.Module):
    def __init__(self, source: Any, top_k: int, renormalize: bool) -> None:
        super().__init__()
        self.w13, self.w2 = source.gate_up_proj, source.down_proj
        self.top_k, self.renormalize = top_k, renormalize

    def forward(self, x: Tensor, router_logits: Tensor) -> Tensor:
        weights, chosen = router_logits.float().softmax(-1).topk(self.top_k)
        weights = weights / weights.sum(-1, keepdim=True) if self.renormalize else weights
        inner = SiluAndMul()(torch.einsum("tkoi,ti->tko", self.w13[chosen].float(), x.float()).to(x.dtype))
        return torch.einsum("tk,tkoi,tki->to", weights, self.w2[chosen].float(), inner.float()).to(x.dtype)


class SparseMoE(nn.Module):
    def __init__(self, source: Any) -> None:
        super().__init__()
        self.gate = nn.Linear(*reversed(source.gate.weight.shape), bias=False)
        self.gate.weight = source.gate.weight
        self.experts = FusedMoE(
            source.experts, source.gate.top_k, getattr(source.gate, "norm_topk_prob", True)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, self.gate(x))


class DecoderLayer(nn.Module):
    def __init__(self, source: Any) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = (
            RMSNorm(source.input_layernorm),
            SelfAttention(source.self_attn),
        )
        self.post_attention_layernorm = RMSNorm(source.post_attention_layernorm)
        self.mlp = SparseMoE(source.mlp) if hasattr(source.mlp, "experts") else MLP(source.mlp)

    def forward(self, positions: Tensor, x: Tensor, residual: Tensor | None, chunks: Chunks) -> tuple:
        x, residual = (self.input_layernorm(x), x) if residual is None else self.input_layernorm(x, residual)
        x, residual = self.post_attention_layernorm(self.self_attn(positions, x, chunks), residual)
        return self.mlp(x), residual


class Engine(nn.Module):
    def __init__(self, source: Any) -> None:
        super().__init__()
        self.model = nn.Module()
        self.model.embed_tokens = nn.Embedding.from_pretrained(source.model.embed_tokens.weight)
        self.model.layers = nn.ModuleList(map(DecoderLayer, source.model.layers))
        self.model.norm, self.lm_head = RMSNorm(source.model.norm), fused(source.lm_head)

    def forward(self, input_ids: Tensor, positions: Tensor, chunks: Chunks) -> Tensor:
        model: Any = self.model
        x, residual = model.embed_tokens(input_ids), None
        for layer in model.layers:
            x, residual = layer(positions, x, residual, chunks)
        last = torch.tensor([size for _, size in chunks]).cumsum(0) - 1
        return self.lm_head(model.norm(x, residual)[0][last])

    @torch.no_grad()
    def generate(self, prompts: list[list[int]], new_tokens: int, budget: int = 16) -> list[list[int]]:
        """Decode greedily. A step takes the decoding requests, then prompts up to `budget` tokens in all."""
        for module in self.modules():
            getattr(module, "cache", {}).clear()
        tokens, done = [list(prompt) for prompt in prompts], [0] * len(prompts)
        while waiting := [r for r, own in enumerate(tokens) if len(own) < len(prompts[r]) + new_tokens]:
            chunks, places = [], []
            for r in sorted(waiting, key=lambda r: done[r] < len(prompts[r])):
                if size := min(len(tokens[r]) - done[r], budget - len(places)):
                    chunks.append((r, size))
                    places += [(tokens[r][at], at) for at in range(done[r], done[r] + size)]
                    done[r] += size
            ids, positions = torch.tensor(places).T
            logits = self(input_ids=ids, positions=positions, chunks=chunks)
            for (r, _), choice in zip(chunks, logits.argmax(-1).tolist(), strict=True):
                tokens[r] += [choice] * (done[r] == len(tokens[r]))
        return [own[len(prompt) :] for own, prompt in zip(tokens, prompts, strict=True)]
