"""Right plain-function kernels that round in different ways. None may ever be accused."""

import math

import torch
from torch.nn.functional import scaled_dot_product_attention


def by_request(attend):
    """`attend` gets q, K and V as [q_heads, tokens, dim] in the batch's dtype, and the hidden scores."""

    def kernel(batch):
        outs = []
        for i, n in enumerate(batch.case.kv_lens):
            q = batch.q[batch.qo_indptr[i] : batch.qo_indptr[i + 1]].transpose(0, 1)
            k, v = (
                cache[batch.block_table[i]].flatten(0, 1)[:n].repeat_interleave(batch.case.group, 1)
                for cache in (batch.k_cache, batch.v_cache)
            )
            m = q.shape[1]
            hidden = torch.ones(m, n, dtype=torch.bool).triu(n - m + 1) & batch.causal
            outs.append(attend(q, k.transpose(0, 1), v.transpose(0, 1), hidden, batch.sm_scale))
        return torch.cat(outs, 1).transpose(0, 1).to(batch.dtype)

    kernel.__name__ = attend.__name__
    return kernel


def exact_scores(q, k, hidden, scale):
    return (q.float() @ k.float().mT * scale).masked_fill(hidden, -math.inf)


@by_request
def sdpa(q, k, v, hidden, scale):
    return scaled_dot_product_attention(q[None], k[None], v[None], ~hidden, scale=scale)[0]


@by_request
def all_in_16_bits(q, k, v, hidden, scale):
    scores = (q.float() @ k.float().mT).to(q.dtype) * scale
    return scores.masked_fill(hidden, torch.finfo(q.dtype).min).softmax(-1).float() @ v.float()


@by_request
def rounded_weights(q, k, v, hidden, scale):
    return exact_scores(q, k, hidden, scale).softmax(-1).to(q.dtype).float() @ v.float()


@by_request
def weights_from_the_lse(q, k, v, hidden, scale):
    scores = exact_scores(q, k, hidden, scale)
    return (scores - scores.logsumexp(-1, keepdim=True)).exp() @ v.float()


@by_request
def online_in_base_2(q, k, v, hidden, scale):
    scores = exact_scores(q, k, hidden, scale * math.log2(math.e))
    top, total, out = torch.full_like(scores[..., :1], -1e30), 0, 0
    for part, values in zip(scores.split(128, -1), v.split(128, 1), strict=True):
        new_top = torch.maximum(top, part.amax(-1, keepdim=True))
        weights, decay, top = (part - new_top).exp2(), (top - new_top).exp2(), new_top
        total = total * decay + weights.sum(-1, keepdim=True)
        out = out * decay + (weights.to(q.dtype).float() @ values.float()).to(q.dtype).float()
    return out / total
