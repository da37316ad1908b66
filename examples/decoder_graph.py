"""Serves a small decoder with one CUDA graph for its whole step, while requests join, grow and leave.

    python examples/decoder_graph.py [--steps 200] [--device cpu]

The graph holds every layer's projections, RoPE, KV append and attention. Between replays the host only
plans the next batch and refills three small tensors. When a request leaves, the logits of all its tokens are
compared with a plain forward pass that has no cache. On a CPU the kernels and the graph are emulated.
"""

import argparse
import random
from dataclasses import dataclass, field

import torch
from torch.nn import functional

import checksame_kernels as ck

LAYERS, WIDTH, VOCABULARY = 3, 128, 97
Q_HEADS, KV_HEADS, DIM = 4, 2, 64
PAGE_SIZE, MAX_LENGTH = 16, 96
MAX_REQUESTS, MAX_TOKENS = 6, 24  # of a step; longer prompts are prefilled in chunks
POOL_PAGES = MAX_REQUESTS * MAX_LENGTH // PAGE_SIZE
TOLERANCE = 0.02  # for logits of size 1 from an fp16 model


class Decoder:
    """Random weights. `attend(layer, q, k, v)` is left to the caller, and includes RoPE."""

    def __init__(self, device, dtype):
        generator = torch.Generator().manual_seed(0)

        def weight(rows, columns):
            values = torch.randn(rows, columns, generator=generator) / rows**0.5
            return values.half().to(device, dtype)

        self.embedding, self.head = weight(VOCABULARY, WIDTH), weight(WIDTH, VOCABULARY)
        shapes = ((WIDTH, (Q_HEADS + 2 * KV_HEADS) * DIM), (Q_HEADS * DIM, WIDTH), (WIDTH, 256), (256, WIDTH))
        self.layers = [[weight(*shape) for shape in shapes] for _ in range(LAYERS)]

    def __call__(self, token_ids, attend):
        x = self.embedding[token_ids]
        for layer, (qkv, output, up, down) in enumerate(self.layers):
            heads = (normalised(x) @ qkv).unflatten(1, (-1, DIM))
            x = x + attend(layer, *heads.split([Q_HEADS, KV_HEADS, KV_HEADS], dim=1)).flatten(1) @ output
            x = x + functional.silu(normalised(x) @ up) @ down
        return normalised(x) @ self.head


def normalised(x):
    return functional.layer_norm(x, [WIDTH])


@dataclass
class Request:
    tokens: list  # the prompt, then what has been sampled
    final_length: int
    cached: int = 0  # tokens whose K and V are in the pool
    pages: list = field(default_factory=list)
    logits: list = field(default_factory=list)


class Engine:
    def __init__(self, device):
        self.model = Decoder(device, torch.float16)
        self.attention = ck.PagedAttention(device, ck.Capacity(MAX_REQUESTS, MAX_TOKENS, POOL_PAGES))
        shape = (LAYERS, POOL_PAGES, 2, PAGE_SIZE, KV_HEADS, DIM)
        # NaN in unused slots shows that no kernel reads them.
        self.pools = torch.full(shape, torch.nan, dtype=torch.float16, device=device)
        self.free_pages = list(range(POOL_PAGES))

        # The graph's inputs. Rows past the batch are padding: the append skips their slot of -1.
        self.token_ids = torch.zeros(MAX_TOKENS, dtype=torch.int64, device=device)
        self.positions = torch.zeros(MAX_TOKENS, dtype=torch.int32, device=device)
        self.slots = torch.full((MAX_TOKENS,), -1, device=device)

        # The capture fixes the kernel's tile, so use a typical batch. An eager step first loads the kernels.
        self.plan([[0]] * MAX_REQUESTS, [1] * MAX_REQUESTS, [1] * MAX_REQUESTS)
        self.model(self.token_ids, self.attend)
        if device.type == "cuda":
            self.graph = torch.cuda.CUDAGraph()
            capture = torch.cuda.graph(self.graph)
        else:
            capture = self.graph = ck.EmulatedGraph(torch_ops=True)
        with capture:
            self.logits = self.model(self.token_ids, self.attend)

    def attend(self, layer, q, k, v):
        ck.apply_rope(q, k, self.positions)
        ck.append_kv_slots(k, v, self.slots, self.pools[layer])
        return self.attention.run(q, self.pools[layer])[0]

    def plan(self, pages, kv_lens, qo_lens):
        """One page table and one plan serve every layer."""
        blocks = torch.tensor([(each + [0] * POOL_PAGES)[:POOL_PAGES] for each in pages])
        table = ck.PageTable.from_block_table(blocks, kv_lens, qo_lens, PAGE_SIZE)
        self.attention.plan(table, q_heads=Q_HEADS, kv_heads=KV_HEADS, qk_dim=DIM, dtype=torch.float16)
        return table

    def step(self, requests):
        """Runs as many of the requests' new tokens as fit, and samples for those that have caught up."""
        token_ids, counts = [], []
        for request in requests:
            new = request.tokens[request.cached :][: MAX_TOKENS - len(token_ids)]
            token_ids += new
            counts.append(len(new))
            request.cached += len(new)
            while len(request.pages) * PAGE_SIZE < request.cached:
                request.pages.append(self.free_pages.pop())
        table = self.plan([each.pages for each in requests], [each.cached for each in requests], counts)

        rows = len(token_ids)
        self.token_ids[:rows] = torch.tensor(token_ids)
        self.positions[:rows] = table.positions()[1]
        self.slots[:rows] = ck.slot_mapping(table, POOL_PAGES)
        self.slots[rows:] = -1
        self.graph.replay()

        for request, logits in zip(requests, self.logits[:rows].cpu().float().split(counts), strict=True):
            request.logits.append(logits)
            if request.cached == len(request.tokens):
                request.tokens.append(int(logits[-1].argmax()))

    def release(self, request):
        self.pools[:, request.pages] = torch.nan
        self.free_pages += request.pages


def plain_attention(_, q, k, v):
    """Causal attention with RoPE over one whole request, in plain torch."""
    angles = torch.arange(len(q))[:, None, None] * 1e4 ** (-torch.arange(0, DIM, 2) / DIM)

    def rotated(x):
        a, b = x.chunk(2, dim=-1)
        return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], dim=-1)

    k, v = (x.repeat_interleave(Q_HEADS // KV_HEADS, dim=1) for x in (rotated(k), v))
    by_head = (x.transpose(0, 1) for x in (rotated(q), k, v))
    return functional.scaled_dot_product_attention(*by_head, is_causal=True).transpose(0, 1)


def serve(device, steps):
    """Returns, for each request, the largest difference between its logits and the reference's."""
    engine, reference, rng = Engine(device), Decoder("cpu", torch.float32), random.Random(0)
    running, errors = [], []
    for step in range(steps):
        if len(running) < MAX_REQUESTS and (not running or rng.random() < 0.2):
            prompt = [rng.randrange(VOCABULARY) for _ in range(rng.randint(1, MAX_LENGTH // 2))]
            running.append(Request(prompt, final_length=len(prompt) + rng.randint(1, MAX_LENGTH // 2)))
        engine.step(running)
        for request in [each for each in running if each.cached >= each.final_length or step == steps - 1]:
            running = [each for each in running if each is not request]
            engine.release(request)
            if request.cached:
                expected = reference(torch.tensor(request.tokens[: request.cached]), plain_attention)
                errors.append((torch.cat(request.logits) - expected).abs().max())
    return torch.stack(errors)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    errors = serve(torch.device(options.device), options.steps)
    print(
        f"{options.steps} replays served {len(errors)} requests; logits are off by {errors.max():.4f} at most"
    )
    if not errors.max() <= TOLERANCE:
        raise SystemExit(f"FAIL: the tolerance is {TOLERANCE}")


if __name__ == "__main__":
    main()
