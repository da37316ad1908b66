"""General masks and ALiBi, against plain torch in float64."""

import math
from dataclasses import dataclass, field

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import checksame_kernels as ck

FP8 = torch.float8_e4m3fn
DIM = 64


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def visible_keys(requests, options):
    """For each request, booleans [queries, keys]."""
    option = {"causal": True, "window_left": -1, "window_right": -1, **options}.get
    token = bit = 0
    for index, (queries, keys) in enumerate(requests):
        p, k = torch.arange(keys - queries, keys)[:, None], torch.arange(keys)
        in_window = (p - k <= option("window_left")) | (option("window_left") < 0)
        seen = in_window & ((k <= p + option("window_right")) | (option("window_right") < 0))
        if option("causal") and option("custom_mask") is None:
            seen &= k <= p
        if chunk := option("chunk_size"):
            seen &= k // chunk == p // chunk
        for a, b in [] if option("spans") is None else option("spans")[index].tolist():
            shared = (a < b) & (a <= p) & (p <= b) & (a <= k) & (k <= b)
            seen |= shared & in_window if option("clamp_spans") else shared
        if option("tree_parents") is not None:
            lineage = torch.eye(queries, dtype=torch.bool)
            for child, parent in enumerate(option("tree_parents")[token : token + queries].tolist()):
                if parent >= 0:
                    lineage[child] |= lineage[parent]
            seen &= torch.cat([torch.ones(queries, keys, dtype=torch.bool), lineage], 1)[:, queries:]
        if option("custom_mask") is not None:
            seen &= option("custom_mask")[bit : bit + queries * keys].reshape(queries, keys)
        token, bit = token + queries, bit + queries * keys
        yield seen


def rotated(x, positions):
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * 1e4 ** (-torch.arange(half).double() / half)
    pairs = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles)
    return torch.cat([pairs.real, pairs.imag], -1)


@dataclass
class Problem:
    """Random tensors for (queries, keys) pairs. Every key that no query sees is NaN in the cache."""

    requests: list
    options: dict = field(default_factory=dict)
    q_heads: int = 4
    page_size: int = 16
    dim: int = DIM
    sinks: bool = False

    def __post_init__(self):
        generator = torch.Generator().manual_seed(0)
        queries, keys = torch.tensor(self.requests, dtype=torch.int64).reshape(-1, 2).T
        width = -(-max(keys.tolist(), default=0) // self.page_size)
        blocks = torch.randperm(len(keys) * width, generator=generator).reshape(len(keys), width)
        self.table = ck.PageTable.from_block_table(blocks, keys, queries, self.page_size)
        self.q = torch.randn(int(queries.sum()), self.q_heads, self.dim, generator=generator).half()
        self.sink_logits = torch.randn(self.q_heads, generator=generator) if self.sinks else None
        self.visible, self.kv = list(visible_keys(self.requests, self.options)), []
        pool = torch.full((blocks.numel(), self.page_size, 2, 2, self.dim), math.nan)
        dtype = self.options.get("kv_dtype", torch.float16)
        for pages, seen in zip(blocks, self.visible, strict=True):
            self.kv.append(torch.randn(seen.shape[1], 2, 2, self.dim, generator=generator).to(dtype).float())
            used = seen.any(0).nonzero()[:, 0]
            pool[pages[used // self.page_size], used % self.page_size] = self.kv[-1][used]
        self.pool = pool.transpose(1, 2).to(dtype)

    def plan(self, wrapper, table=None, **changes):
        shape = {"q_heads": self.q_heads, "kv_heads": 2, "qk_dim": self.dim, "dtype": torch.float16}
        wrapper.plan(table or self.table, **shape, **(self.options | changes))

    def run(self, device, **changes):
        self.plan(wrapper := ck.PagedAttention(device), **changes)
        sinks = self.sink_logits.to(device) if self.sinks else None
        return wrapper.run(self.q.to(device), self.pool.to(device), sinks=sinks)

    def expected(self):
        outs, lses = [self.q[:0].double()], [self.q[:0, :, 0].double()]
        rows = self.q.double().split([queries for queries, _ in self.requests])
        for q, kv, seen in zip(rows, self.kv, self.visible, strict=True):
            k, v = kv.double().repeat_interleave(self.q_heads // 2, 2).unbind(1)
            p, key = torch.arange(len(k) - len(q), len(k)), torch.arange(len(k))
            if "rope" in self.options:
                q, k = rotated(q, p), rotated(k, key)
            scores = torch.einsum("qhd,khd->hqk", q, k) * self.dim**-0.5
            if cap := self.options.get("logits_soft_cap"):
                scores = cap * torch.tanh(scores / cap)
            if (slopes := self.options.get("alibi_slopes")) is not None:
                scores -= slopes.double()[:, None, None] * (p[:, None] - key).abs()
            scores = scores.masked_fill(~seen, -math.inf)
            lse = scores.logsumexp(-1)
            if self.sinks:
                lse = lse.logaddexp(self.sink_logits.double()[:, None])
            outs.append(torch.einsum("hqk,khd->qhd", (scores - lse[..., None]).exp().nan_to_num(), v))
            lses.append(lse.T)
        return torch.cat(outs), torch.cat(lses)

    def check(self, out, lse):
        """A lost or extra key moves the LSE by its weight, which these tolerances show for 2,000 keys."""
        expected_out, expected_lse = self.expected()
        rounded = 4e-3 if self.options.keys() & {"rope", "logits_soft_cap"} else 2e-5
        torch.testing.assert_close(lse.cpu().double(), expected_lse, atol=rounded, rtol=3e-7)
        rtol = 2**-4 if out.dtype == FP8 else 2**-10
        torch.testing.assert_close(out.cpu().double(), expected_out, atol=2e-3 + 2 * rounded, rtol=rtol)


def random_tree(requests, reach=1000, seed=0):
    generator = torch.Generator().manual_seed(seed)
    children = [j for queries, _ in requests for j in range(queries)]
    return ints([int(torch.randint(max(j - reach, -1), j, (), generator=generator)) for j in children])


def random_mask(requests, share=0.5, run=1, seed=0):
    """Columns are hidden from all queries in runs of `run`, and further single entries at random."""
    generator = torch.Generator().manual_seed(seed)
    masks = [torch.zeros(0, dtype=torch.bool)]
    for queries, keys in requests:
        columns = (torch.rand(keys, generator=generator) < share).repeat_interleave(run)[:keys]
        masks.append((columns & (torch.rand(queries, keys, generator=generator) < 0.8)).flatten())
    return torch.cat(masks)


DECODE = [(1, 300), (0, 5), (2, 0), (7, 257), (8, 3)]
PREFILL = [(150, 290), (33, 33), (0, 0), (40, 7), (1, 130)]
SLOPES = torch.tensor([0.5, 0.01, 0.0, -0.02])


def every_form(requests):
    spans = ints([[[keys // 3, keys - 2], [7, 7], [0, keys // 2], [-1, -1]] for _, keys in requests])
    return {
        "window-right": {"causal": False, "window_left": 70, "window_right": 9},
        "chunks": {"chunk_size": 48},
        "chunks-not-causal": {"chunk_size": 100, "causal": False},
        "spans": {"spans": spans, "window_left": 5},
        "clamped-spans": {"spans": spans, "window_left": 5, "clamp_spans": True},
        "tree": {"tree_parents": random_tree(requests)},
        "deep-tree": {"tree_parents": random_tree(requests, reach=2), "window_left": 140},
        "custom": {"custom_mask": random_mask(requests, run=90)},
        "alibi": {"alibi_slopes": SLOPES, "causal": False},
        "all": {
            "window_left": 200,
            "window_right": 3,
            "chunk_size": 270,
            "spans": spans,
            "tree_parents": random_tree(requests, reach=4),
            "custom_mask": random_mask(requests, share=0.7, run=20),
            "alibi_slopes": SLOPES,
        },
    }


@pytest.mark.parametrize("requests", [DECODE, PREFILL], ids=["decode", "prefill"])
@pytest.mark.parametrize("form", every_form([]))
def test_each_mask_gives_the_reference(device, requests, form):
    problem = Problem(requests, every_form(requests)[form])
    problem.check(*problem.run(device))
    on_device = {name: x.to(device) for name, x in problem.options.items() if isinstance(x, torch.Tensor)}
    problem.check(*problem.run(device, splits=3, **on_device))


@pytest.mark.parametrize("requests", [DECODE, PREFILL], ids=["decode", "prefill"])
@pytest.mark.parametrize(
    "options",
    [{"logits_soft_cap": 2.0, "out_dtype": FP8}, {"kv_dtype": FP8}, {"rope": ck.Rope(), "splits": 2}],
    ids=["cap-and-fp8-out", "fp8-cache", "rope"],
)
def test_masks_combine_with_the_other_options(device, requests, options):
    problem = Problem(requests, every_form(requests)["all"] | options, page_size=5, sinks=True)
    problem.check(*problem.run(device))


@pytest.mark.gpu
@pytest.mark.parametrize("requests", [DECODE, PREFILL], ids=["decode", "prefill"])
@pytest.mark.parametrize("dim", [128, 192, 256])
def test_masks_at_the_other_tile_shapes(requests, dim):
    problem = Problem(requests, every_form(requests)["all"], dim=dim)
    problem.check(*problem.run(torch.device("cuda", 0)))


@st.composite
def problems(draw):
    requests = draw(st.lists(st.tuples(st.integers(0, 70), st.integers(0, 400)), max_size=3))
    seed, reach = draw(st.integers(0, 99)), st.integers(0, 5) | st.integers(0, 300)
    spans = [[sorted(draw(st.integers(0, keys)) for _ in "ab") for _ in "123"] for _, keys in requests]
    forms = {
        "causal": st.just(False),
        "window_left": reach,
        "window_right": reach,
        "chunk_size": reach,
        "spans": st.just(ints(spans).reshape(-1, 3, 2) - ints([0, 1])),
        "clamp_spans": st.just(True),
        "tree_parents": st.integers(1, 70).map(lambda n: random_tree(requests, n, seed)),
        "custom_mask": st.integers(1, 200).map(lambda n: random_mask(requests, 0.5, n, seed)),
        "splits": st.integers(1, 9),
        "batch_invariant": st.just(True),
    }
    options = draw(st.fixed_dictionaries({}, optional=forms))
    q_heads = draw(st.sampled_from([2, 6, 40]))
    options["alibi_slopes"] = torch.linspace(0, 0.03, q_heads)
    return Problem(requests, options, q_heads, page_size=draw(st.sampled_from([1, 7, 16])))


@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(problem=problems())
def test_drawn_masks_give_the_reference(device, problem):
    problem.check(*problem.run(device))


def test_alibi_is_exact_next_to_a_far_position(device):
    """Keys repeat one page, so that the query's position is 2^24 + 15 with only its window in memory."""
    near = Problem([(3, 16)], {"alibi_slopes": SLOPES, "window_left": 13})
    blocks = torch.zeros(1, 2**20 + 1, dtype=torch.int32)
    near.check(*near.run(device, table=ck.PageTable.from_block_table(blocks, [2**24 + 16], [3], 16)))


def test_masks_on_pointer_pages(device):
    problem = Problem(DECODE, every_form(DECODE)["all"])
    pages = [page.transpose(1, 2)[None].contiguous().to(device) for page in problem.pool]
    problem.plan(wrapper := ck.PagedAttention(device), problem.table.to_pointers(pages))
    problem.check(*wrapper.run(problem.q.to(device), ck.PointerPages(pages[0], 0)))


def test_batch_invariant_bits_hold_under_masks(device):
    batch = [(3, 2300), (40, 50)]
    tree, mask = random_tree(batch), random_mask(batch, share=0.9, run=30)
    results = []
    for requests in (batch[:1], batch):
        tokens, bits = sum(m for m, _ in requests), sum(m * n for m, n in requests)
        options = {"tree_parents": tree[:tokens], "custom_mask": mask[:bits], "batch_invariant": True}
        problem = Problem(batch, {"tree_parents": tree, "custom_mask": mask})
        blocks = problem.table.block_table()[: len(requests)]
        table = ck.PageTable.from_block_table(blocks, *reversed(list(zip(*requests, strict=True))), 16)
        problem.q = problem.q[:tokens]
        results.append(problem.run(device, table=table, **options)[0][:3])
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("request_", "options", "key_tiles"),
    [
        ((1, 9000), {"custom_mask": (torch.arange(9000) % 4000) < 10}, 3),
        ((1, 9000), {"chunk_size": 4400}, 2),
        ((1, 9000), {"window_left": 3, "spans": ints([[[8700, 8999]]])}, 3),
        ((1024, 1024), {"tree_parents": ints([-1] + [0] * 1023)}, 2 * 64),
    ],
    ids=["custom", "chunks", "spans", "tree"],
)
def test_key_tiles_that_no_row_sees_are_skipped(request_, options, key_tiles):
    """Forced splits give one work item for each key tile that is visited."""
    Problem([request_], options, q_heads=2).plan(wrapper := ck.PagedAttention("cpu"), splits=128)
    assert wrapper._plan.schedule.items <= key_tiles


def captured(wrapper, q, pool):
    if q.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            return graph, *wrapper.run(q, pool)
    with ck.EmulatedGraph() as graph:
        return graph, *wrapper.run(q, pool)


@pytest.mark.parametrize("form", ["chunks", "tree", "custom", "all"])
def test_a_graph_serves_later_masks(device, form):
    wrapper = ck.PagedAttention(device, ck.Capacity(requests=5, tokens=224, pages=100))
    q = torch.zeros(224, 4, DIM, dtype=torch.float16, device=device)
    pool = torch.zeros(100, 2, 16, 2, DIM, dtype=torch.float16, device=device)
    first = every_form([(2, 9)])[form]
    Problem([(2, 9)], first).plan(wrapper)
    graph, out, lse = captured(wrapper, q, pool)
    later = [Problem(each, every_form(each)[form]) for each in (PREFILL, DECODE, [(224, 1600)])]
    unmasked = {"causal": "custom_mask" not in first, "window_left": first.get("window_left", -1)}
    for problem in (*later, Problem(DECODE, unmasked)):
        problem.plan(wrapper)
        tokens = len(problem.q)
        q[:tokens], pool[: len(problem.pool)] = problem.q, problem.pool
        graph.replay()
        problem.check(out[:tokens], lse[:tokens])


def test_a_graph_refuses_masks_that_it_cannot_serve():
    small, large = (Problem([(8, keys)], {"custom_mask": random_mask([(8, keys)])}) for keys in (9, 30_000))
    small.plan(wrapper := ck.PagedAttention("cpu"))
    captured(wrapper, small.q, large.pool)
    with pytest.raises(ck.CapacityError, match="or with the largest mask"):
        large.plan(wrapper)
    small.plan(wrapper := ck.PagedAttention("cpu"), custom_mask=None)
    captured(wrapper, small.q, small.pool)
    with pytest.raises(ck.PlanError, match="without general masks"):
        small.plan(wrapper)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tree_parents": ints([-1, 0, -1, 1, 0])}, r"request 1: tree_parents\[3\] = 1 is no earlier query"),
        ({"tree_parents": ints([-2, 0, -1, 0, 0])}, r"request 0: tree_parents\[0\] = -2"),
        ({"tree_parents": ints([-1])}, r"tree_parents has shape \[1\]; expected \[tokens=5\]"),
        ({"tree_parents": [-1] * 5}, "tree_parents is a list"),
        (
            {"spans": ints([[[0, 8]], [[2, 4]]])},
            r"request 1: spans\[1, 0\] = \[2, 4\] lies outside its 4 keys",
        ),
        ({"spans": ints([[[-1, 3]], [[0, 0]]])}, r"request 0: spans\[0, 0\] = \[-1, 3\]"),
        ({"spans": torch.zeros(2, 1, 2, dtype=torch.int64)}, "the dtype of spans is torch.int64"),
        (
            {"custom_mask": torch.ones(29, dtype=torch.bool)},
            r"custom_mask has shape \[29\]; expected .*=30\]",
        ),
        ({"custom_mask": torch.ones(30, dtype=torch.uint8)}, "the dtype of custom_mask"),
        ({"alibi_slopes": torch.ones(4, device="meta")}, "alibi_slopes is on meta"),
        ({"alibi_slopes": torch.tensor([0, 0, math.inf, 0])}, r"alibi_slopes\[2\] is inf"),
        ({"window_right": -2}, "window_right is -2"),
        ({"chunk_size": 1.5}, "chunk_size is 1.5"),
        ({"chunk_size": 4, "kernel": "sm90"}, "sm90 kernels serve no window_right, chunk_size"),
    ],
)
def test_a_bad_mask_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        Problem([(2, 9), (3, 4)]).plan(ck.PagedAttention("cpu"), **options)
