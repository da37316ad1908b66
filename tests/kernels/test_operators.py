"""The torch.library operators, under opcheck and torch.compile."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import checksame_kernels as ck

SHAPE = {"q_heads": 4, "kv_heads": 2, "qk_dim": 64, "dtype": torch.float16}
MLA_SHAPE = {"heads": 2, "dtype": torch.bfloat16, "sm_scale": 0.1}


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()


def normal(device, *shape, dtype=torch.float16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def operator_arguments(device, table):
    """Returns the arguments for each operator, and the wrappers, which must stay alive."""
    paged, mla = ck.PagedAttention(device), ck.MlaAttention(device)
    paged.plan(table, **SHAPE)
    mla.plan(table, **MLA_SHAPE)
    q, out, k, v = (normal(device, 5, heads, 64) for heads in (4, 4, 2, 2))
    pool, lse = normal(device, 4, 2, 16, 2, 64), normal(device, 5, 4, dtype=torch.float32)
    latent = [
        normal(device, *shape, dim, dtype=torch.bfloat16)
        for shape in ((5, 2), (4, 16), (5,))
        for dim in (512, 64)
    ]
    slots, arrays = ck.slot_mapping(table).to(device), list(vars(table).values())[:4]
    pools = [half.clone() for half in pool.unbind(1)]
    return {
        "paged_attention": (
            paged._handle,
            q,
            pool,
            None,
            None,
            "NHD",
            lse[0].clone(),
            1.0,
            1.0,
            0.5,
            1.0,
            out,
            lse,
        ),
        "mla_attention": (mla._handle, *latent[:4], None, 1.0, 1.0, latent[0].clone(), lse[:, :2].clone()),
        "append_kv_slots": (k, v, slots, *pools, "NHD", 1.0, 1.0),
        "append_mla_slots": (*latent[4:], slots, *latent[2:4], 1.0),
        "append_kv": (k, v, arrays, 16, pool, None, "NHD", 1.0, 1.0),
        "append_mla": (*latent[4:], arrays, 16, *latent[2:4], 1.0),
        "apply_rope": (q, k, slots.int(), 1e4, 1.0, None, False),
        "merge": (normal(device, 2, 5, 4, 64), normal(device, 2, 5, 4, dtype=torch.float32)),
    }, (paged, mla)


@pytest.mark.parametrize(
    "name",
    [
        *("paged_attention", "mla_attention", "apply_rope", "merge"),
        *("append_kv_slots", "append_mla_slots", "append_kv", "append_mla"),
    ],
)
def test_opcheck(device, table_of, name):
    arguments, _wrappers = operator_arguments(device, table_of((3, 20), (2, 17)))
    results = torch.library.opcheck(getattr(torch.ops.checksame, name).default, arguments[name])
    assert set(results.values()) == {"SUCCESS"}


def layer(attention, x, positions, slots, pool):
    """Works in place on views of a tensor that the graph itself makes, as a model does."""
    q, k, v = (2 * x).split([4, 2, 2], dim=1)
    ck.apply_rope(q, k, positions, ck.Rope(base=5e5))
    ck.append_kv_slots(k, v, slots, pool)
    out, lse = attention.run(q, pool)
    return ck.merge(torch.stack([out, -out]), torch.stack([lse, lse - 1]))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_a_compiled_layer_equals_the_eager_one_and_new_plans_cause_no_recompilation(
    device, table_of, backend
):
    counter = CompileCounterWithBackend(backend)
    compiled, attention = torch.compile(layer, backend=counter, fullgraph=True), ck.PagedAttention(device)
    x, pools = normal(device, 20, 8, 64), [normal(device, 70, 2, 16, 2, 64) for _ in range(2)]
    for requests, options in (
        ([(20, 20)], {}),
        ([(1, 40)] * 20, {"window_left": 9}),
        ([(19, 1000), (1, 3)], {"splits": 3, "chunk_size": 300}),
    ):
        attention.plan(table := table_of(*requests), **SHAPE, **options)
        inputs = (attention, x, table.positions()[1].to(device), ck.slot_mapping(table).to(device))
        assert all(map(torch.equal, compiled(*inputs, pools[0]), layer(*inputs, pools[1])))
        assert torch.equal(*pools)
    assert counter.frame_count == 1

    with pytest.raises(ValueError, match="splits is 0"):
        attention.plan(table, **SHAPE, splits=0)
    with pytest.raises(ck.PlanError, match="no valid plan"):
        compiled(*inputs, pools[0])


def test_compiled_mla_takes_any_number_of_tokens_and_a_copied_wrapper(device, table_of):
    def step(attention, q, rows, table, pool):
        ck.append_mla(*rows.split([512, 64], -1), table, *pool.split([512, 64], -1))
        return attention.run(*q.split([512, 64], -1), *pool.split([512, 64], -1))[0]

    counter = CompileCounterWithBackend("aot_eager")
    compiled, original = torch.compile(step, backend=counter, fullgraph=True), ck.MlaAttention(device)
    attention = copy.deepcopy(original)
    pools = [normal(device, 3, 16, 576, dtype=torch.bfloat16) for _ in range(2)]
    for tokens in (3, 5, 8, 2):
        attention.plan(table := table_of((tokens, 40)), **MLA_SHAPE)
        q, rows = (normal(device, tokens, *heads, 576, dtype=torch.bfloat16) for heads in ((2,), ()))
        assert torch.equal(
            compiled(attention, q, rows, table, pools[0]), step(attention, q, rows, table, pools[1])
        )
    assert counter.frame_count == 2  # for the first size, and for any


def test_a_plan_and_an_append_to_pointer_pages_break_the_graph_and_stay_right(device, table_of):
    def step(attention, q, k, table, cache):
        attention.plan(table, **SHAPE)
        ck.append_kv(k, -k, table, cache)
        return attention.run(q, cache)[0]

    q, k, outs = normal(device, 5, 4, 64), normal(device, 5, 2, 64), []
    for function in (torch.compile(step, backend="aot_eager"), step):
        pages = [normal(device, 3, 2, 2, 16, 64) for _ in range(2)]
        table = table_of((5, 18)).to_pointers(pages)
        outs.append(function(ck.PagedAttention(device), q, k, table, ck.PointerPages(pages[0], 2)))
    assert torch.equal(*outs)
