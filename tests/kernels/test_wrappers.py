"""Plans, graphs, capacities, and the errors that name a bad argument."""

import pytest
import torch

import checksame_kernels as ck
from checksame_kernels.ops import wrapper

PAGES, TOKENS = 200, 48
CAPACITY = ck.Capacity(requests=40, tokens=TOKENS, pages=PAGES)


class Model:
    """Static tensors, and a wrapper's two calls on them."""

    def __init__(self, kind, device, kernel="auto", **wrapper_options):
        self.kind, self.device, self.kernel = kind, device, kernel
        self.wrapper = (ck.MlaAttention if kind == "mla" else ck.PagedAttention)(device, **wrapper_options)
        dim, page = (576, (16, 576)) if kind == "mla" else (128, (2, 16, 1, 128))
        generator = torch.Generator().manual_seed(0)
        self.q, self.cache = (
            torch.randn(shape, generator=generator).bfloat16().to(device)
            for shape in ((TOKENS, 4, dim), (PAGES, *page))
        )

    def plan(self, table, **options):
        shape = {"heads": 4} if self.kind == "mla" else {"q_heads": 4, "kv_heads": 1, "qk_dim": 128}
        self.wrapper.plan(
            table, **{"dtype": torch.bfloat16, "sm_scale": 0.07, "kernel": self.kernel, **shape, **options}
        )

    def run(self, tokens=TOKENS, **options):
        q = self.q[:tokens]
        if self.kind == "mla":
            return self.wrapper.run(*q.split([512, 64], -1), *self.cache.split([512, 64], -1), **options)
        return self.wrapper.run(q, self.cache, **options)

    def capture(self, tokens=TOKENS):
        if self.device.type == "cpu":
            with ck.EmulatedGraph() as graph:
                return graph, *self.run(tokens)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            return graph, *self.run(tokens)


@pytest.mark.parametrize("kind", ["paged", "mla"])
@pytest.mark.parametrize("captured", [[(1, 30)], [(TOKENS, 60)]], ids=["from-decode", "from-prefill"])
def test_a_graph_serves_later_plans(device, family, table_of, kind, captured):
    model, fresh = Model(kind, device, family, capacity=CAPACITY), Model(kind, device)
    model.plan(table_of(*captured))
    graph, out, lse = model.capture()
    for requests in ([(1, 2000)], [(20, 70), (0, 0), (20, 20)], [], [(1, 17)] * 40):
        tokens = sum(queries for queries, _ in requests)
        model.plan(table_of(*requests))
        fresh.plan(table_of(*requests))
        expected_out, expected_lse = fresh.run(tokens)
        for _ in range(2):  # a replay must leave the counters as it found them
            out.fill_(777)
            graph.replay()
            torch.testing.assert_close(out[:tokens], expected_out, atol=2**-7, rtol=2**-6)
            torch.testing.assert_close(lse[:tokens], expected_lse, atol=1e-5, rtol=1e-5)
            assert (out[tokens:] == out.new_tensor(777)).all()


@pytest.mark.parametrize("kind", ["paged", "mla"])
@pytest.mark.parametrize("mode", [{}, {"splits": 4}, {"splits": 48}, {"batch_invariant": True}], ids=str)
def test_a_captured_wrapper_plans_every_batch_within_its_capacity(family, kind, mode, device):
    model = Model(kind, device, family, capacity=ck.Capacity(requests=200, tokens=256, pages=200 * 129))
    model.q = model.q.new_zeros(256, 32, model.q.shape[2])
    heads = {"heads" if kind == "mla" else "q_heads": 32}

    def plan(*requests):
        queries, keys = zip(*requests, strict=True)
        blocks = torch.zeros(len(requests), -(-max(keys) // 16), dtype=torch.int32)
        model.plan(ck.PageTable.from_block_table(blocks, keys, queries, 16), **heads, **mode)
        return model.wrapper._plan.schedule.workspace_bytes

    plan((1, 30))
    assert model.wrapper._buffers.workspace.numel() <= 64 << 20
    model.capture(tokens=256)
    batches = ([(1, 2049)] * 200, [(4, 33_000)] * 12, [(4, 6145)] * 64, [(128, 9000)] * 2, [(1, 400_000)])
    assert max(plan(*requests) for requests in batches) > 0


@pytest.mark.parametrize("kind", ["paged", "mla"])
def test_a_replay_uses_the_workspace_that_its_capture_took(device, family, table_of, kind):
    model = Model(kind, device, family, capacity=CAPACITY)
    model.plan(table_of((1, 30)), splits=128)
    model.wrapper._buffers.workspace = model.wrapper._buffers.workspace[
        :16
    ]  # as on a chip whose own reserve is too small
    graph, out, _ = model.capture()
    model.plan(table_of((2, 1000)), splits=128)
    graph.replay()
    assert torch.equal(out[:2], model.run()[0][:2])


def test_a_captured_wrapper_refuses_what_its_graph_cannot_do(device, table_of):
    model = Model("paged", device)
    model.plan(table_of((2, 30)))
    model.capture(tokens=2)
    with pytest.raises(ck.PlanError, match="with causal True"):
        model.plan(table_of((2, 30)), causal=False)
    with pytest.raises(ck.CapacityError, match="3 tokens; the captured q has 2"):
        model.plan(table_of((3, 30)))
    with pytest.raises(ck.PageTableError, match="outside the pool of 200"):
        model.plan(table_of((2, 30), first_page=199))
    with pytest.raises(ck.CapacityError, match="workspace"):
        model.plan(table_of((2, 300)), splits=2)
    many_pages = torch.zeros(1, 10**6, dtype=torch.int32)
    with pytest.raises(ck.CapacityError, match="larger capacity"):
        model.plan(ck.PageTable.from_block_table(many_pages, [16 * 10**6], [1], 16))


@pytest.mark.parametrize(
    ("requests", "message"),
    [([(1, 1)] * 41, "41 requests"), ([(49, 49)], "49 tokens"), ([(1, 3201)], "201 pages")],
)
def test_a_batch_past_the_capacity_is_refused(table_of, requests, message):
    with pytest.raises(ck.CapacityError, match=message):
        Model("paged", "cpu", capacity=CAPACITY).plan(table_of(*requests))


def test_a_run_needs_a_valid_plan(table_of):
    model = Model("paged", "cpu")
    with pytest.raises(ck.PlanError, match="no valid plan"):
        model.run(1)
    model.plan(table_of((1, 5)))
    with pytest.raises(ck.PlanError, match="2 tokens, but the plan has 1"):
        model.run(2)
    with pytest.raises(ValueError, match="sm_scale is nan"):
        model.plan(table_of((1, 5)), sm_scale=float("nan"))
    with pytest.raises(ck.PlanError, match="no valid plan"):
        model.run(1)


def test_a_plan_keeps_its_own_copy_of_the_table(device, table_of):
    model, table = Model("paged", device), table_of((1, 40))
    model.plan(table)
    before = model.run(1)[0]
    table.kv_indices.fill_(PAGES)
    assert torch.equal(model.run(1)[0], before)


@pytest.mark.parametrize("kind", ["paged", "mla"])
def test_a_given_workspace_may_be_dirty_or_small(device, table_of, kind):
    own = Model(kind, device)
    dirty = Model(kind, device, workspace=torch.full((2**16,), 255, dtype=torch.uint8, device=device))
    small = Model(kind, device, workspace=torch.empty(16, dtype=torch.uint8, device=device))
    for model, splits in ((own, 3), (dirty, 3), (small, None)):
        model.plan(table_of((1, 3000)), splits=splits)
    assert torch.equal(dirty.run(1)[0], own.run(1)[0])
    torch.testing.assert_close(small.run(1)[0], own.run(1)[0], atol=2**-8, rtol=2**-6)
    with pytest.raises(ck.CapacityError, match="it has 16"):
        small.plan(table_of((1, 3000)), splits=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_heads": 3}, "no multiple of kv_heads"),
        ({"qk_dim": 72}, r"\(qk_dim, v_dim\) is \(72, 72\)"),
        ({"dtype": torch.float32}, "dtype is torch.float32"),
        ({"window_left": -2}, "window_left is -2"),
        ({"logits_soft_cap": -1.0}, "logits_soft_cap is -1.0"),
        ({"sm_scale": "1"}, "sm_scale is '1'"),
        ({"window_left": [3, 0]}, r"window_left is \[3, 0\]"),
        ({"qk_dim": 128.0}, "qk_dim is 128.0"),
        ({"kernel": "hopper"}, "kernel is 'hopper'"),
        ({"rope": True}, "rope is True"),
        ({"splits": 0}, "splits is 0"),
        ({"rope": ck.Rope(dim=130)}, "RoPE dim is 130"),
        ({"rope": ck.Rope(dim=128 * 0.5)}, "RoPE dim is 64.0; expected an even integer"),
        ({"kernel": "sm90", "sm_scale": -1.0}, "sm90 kernels need a positive sm_scale"),
    ],
)
def test_plan_names_a_bad_argument(table_of, options, message):
    with pytest.raises(ValueError, match=message):
        Model("paged", "cpu").plan(table_of((1, 5)), **options)


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"q": zeros(2, 8, 128)}, r"q has shape \[2, 8, 128\]; expected \[tokens, q_heads=4, dim=128\]"),
        ({"q": zeros(2, 4, 128).half()}, "the dtype of q is torch.float16"),
        ({"q": zeros(2, 4, 256)[..., ::2]}, "last axis must be dense"),
        ({"q": zeros(2, 4, 129)[..., 1:]}, "multiple of 16 bytes"),
        ({"q": zeros(2, 4, 128).to("meta")}, "q is on meta"),
        ({"layout": "HND"}, "kv_heads=1, page_size=16"),
        ({"v_cache": None}, "without a v_cache"),
        ({"v_cache": zeros(2, 16, 1, 128)}, "v_cache has shape"),
        ({"k_cache": zeros(2, 16, 1, 128), "v_cache": zeros(2, 16, 1, 128)}, "request 1: .* pool of 2 pages"),
        ({"k_cache": ck.PointerPages(zeros(1, 2, 1, 16, 128), 0)}, "expected int64 addresses"),
        ({"out": zeros(1, 4, 128).expand(2, 4, 128)}, "expanded tensor cannot be written"),
        ({"lse": zeros(2, 4)}, "the dtype of lse"),
        ({"sinks": torch.zeros(3)}, "sinks has shape"),
        ({"out_scale": 2.0}, "only an fp8 output"),
    ],
)
def test_run_names_a_bad_argument(table_of, arguments, message):
    model = Model("paged", "cpu")
    model.plan(table_of((1, 5), (1, 20)))
    right = {"q": zeros(2, 4, 128), "k_cache": zeros(3, 16, 1, 128), "v_cache": zeros(3, 16, 1, 128)}
    with pytest.raises(ValueError, match=message):
        model.wrapper.run(**{**right, **arguments})


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["paged", "mla"])
def test_run_uses_the_current_stream_and_neither_allocates_nor_synchronises(table_of, kind):
    model = Model(kind, torch.device("cuda", 0))
    model.plan(table_of((TOKENS, 3000)), splits=2)
    expected, lse = model.run()
    out, queries = torch.empty_like(expected), model.q.clone()
    model.q.zero_()
    torch.cuda.synchronize()
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        model.q.copy_(queries)
        model.run(out=out, lse=lse)
        assert not stream.query()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    stream.synchronize()
    assert torch.equal(out, expected)


@pytest.mark.parametrize("requests", [3, 1500], ids=["short schedule", "long schedule"])
def test_a_long_page_list_reaches_the_device_whole(device, monkeypatch, requests):
    """On a GPU it goes through pinned memory, with the schedule if that fits in front of it."""
    if device.type == "cpu":
        empty, scanned = torch.empty, wrapper.scanned
        monkeypatch.setattr(torch, "empty", lambda *size, pin_memory=False, **rest: empty(*size, **rest))
        monkeypatch.setattr(wrapper, "scanned", lambda table, for_gpu: scanned(table, for_gpu=True))
    rows, pages = torch.arange(requests + 1).int(), torch.randperm(18_000).int()
    plans = []
    for indices in (pages, pages.repeat_interleave(2)[::2]):  # a strided list takes the slow path
        table = ck.PageTable(rows, rows * (18_000 // requests), indices, torch.ones(requests).int(), 1)
        attention = ck.PagedAttention(device)
        attention.plan(table, q_heads=4, kv_heads=1, qk_dim=128, dtype=torch.bfloat16)
        assert (attention._plan.table.pinned is not None) == (indices is pages)
        plans.append(attention._buffers.words[: attention._plan.schedule.words].cpu())
    assert torch.equal(*plans)
    assert torch.equal(plans[0][-len(pages) :], pages)
