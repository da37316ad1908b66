"""Attention written straight from the manual's definitions. It shares no code with the reference."""

import torch

import checksame

FLAGS = ("window", "window_right", "chunked", "spans", "tree", "custom_mask", "alibi", "soft_cap")


def seen_keys(batch, i):
    m, n = batch.case.qo_lens[i], batch.case.kv_lens[i]
    p, key = torch.arange(n - m, n, device=batch.device)[:, None], torch.arange(n, device=batch.device)
    if batch.custom_mask is not None:
        start = sum(a * b for a, b in zip(batch.case.qo_lens[:i], batch.case.kv_lens[:i], strict=True))
        return batch.custom_mask[start : start + m * n].view(m, n)
    in_window = (p - key <= batch.window_left) | (batch.window_left < 0)
    seen = in_window & ((key <= p) | (not batch.causal))
    if batch.window_right >= 0:
        seen &= key <= p + batch.window_right
    if batch.chunk_size:
        seen &= key // batch.chunk_size == p // batch.chunk_size
    for a, b in [] if batch.spans is None else batch.spans[i].tolist():
        shared = (a <= p) & (p <= b) & (a <= key) & (key <= b) & (a < b)
        seen |= shared & in_window if batch.clamp_spans else shared
    if batch.tree_parents is not None:
        lineage = torch.eye(m, dtype=torch.bool, device=batch.device)
        for node, parent in enumerate(batch.tree_parents[batch.qo_indptr[i] :][:m].tolist()):
            if parent >= 0:
                lineage[node] |= lineage[parent]
        seen[:, n - m :] &= lineage
    return seen


def attention(batch, mask=seen_keys, bias=lambda scores, b, h, p, key: scores):
    (k, v), outs, lses = batch.unpaged(), [], []
    for i, (m, n) in enumerate(zip(batch.case.qo_lens, batch.case.kv_lens, strict=True)):
        q = batch.q[batch.qo_indptr[i] :][:m].float()
        own_k, own_v = (
            x[batch.cu_seqlens_k[i] :][:n].float().repeat_interleave(batch.case.group, 1) for x in (k, v)
        )
        scores = torch.einsum("mhd,nhd->hmn", q, own_k) * batch.sm_scale
        h, p, key = (
            torch.arange(*ends, device=batch.device) for ends in ((batch.q_heads,), (n - m, n), (n,))
        )
        if cap := batch.logits_soft_cap:
            scores = cap * torch.tanh(scores / cap)
        if batch.alibi_slopes is not None:
            scores = scores - batch.alibi_slopes[:, None, None] * (p[:, None] - key).abs()
        scores = bias(scores, i, h[:, None, None], p[:, None], key).masked_fill(~mask(batch, i), -torch.inf)
        outs.append(torch.einsum("hmn,nhd->mhd", scores.softmax(-1).nan_to_num(), own_v))
        lses.append(scores.logsumexp(-1).T)
    return torch.cat(outs).to(batch.dtype), torch.cat(lses)


def declared(**more):
    lengths = dict.fromkeys(("no_keys", "no_queries", "more_queries_than_keys"), True)
    return checksame.backend(dtypes=("fp16", "bf16", "fp32"), **dict.fromkeys(FLAGS, True), **lengths, **more)


@declared()
def right(batch):
    return attention(batch)
