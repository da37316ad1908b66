"""What the Triton decode promises beyond its results."""

import pytest
import torch

from checksame.problem import Batch, Case, Request

triton = pytest.importorskip("triton")
kernels = pytest.importorskip("checksame_kernels.triton_decode")


def decode(*requests, **changes):
    batch = Batch(Case(requests, q_heads=2, kv_heads=1, head_dim=64, page_order="shuffled"))
    names = ("q", "k_cache", "v_cache", "kv_indptr", "kv_indices", "kv_last_page_len", "sm_scale")
    return kernels.decode(**{name: getattr(batch, name) for name in names} | changes)


def test_a_request_has_the_same_bits_in_any_batch():
    alone, _ = decode(Request(1, 300, id=5))
    together, _ = decode(Request(1, 70), Request(1, 300, id=5))
    assert torch.equal(alone[0], together[1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": torch.zeros(2, 2, 64).half()}, "one query a request"),
        ({"q": torch.zeros(1, 2, 64)}, "float16 or bfloat16"),
        ({"q": torch.zeros(1, 2, 32).half()}, "do not fit"),
        ({"q": torch.zeros(1, 2, 128).half()[..., ::2]}, "contiguous"),
        ({"out": torch.zeros(1, 1, 64).half()}, "out must be"),
        ({"sinks": torch.zeros(3)}, "sinks must be"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        decode(Request(1, 3), **changes)


def test_both_kernels_compile_for_a_gpu():
    """The interpreter accepts Python that the compiler does not."""
    from triton.backends.compiler import GPUTarget

    pointers = dict.fromkeys(("kv_indptr", "kv_indices", "last_page_len"), "*i32")
    pointers |= dict.fromkeys(("partials", "sinks", "lse"), "*fp32")
    constants = dict.fromkeys(("QK", "QK_TILE", "PE", "V", "V_TILE", "HEADS", "KEYS"), 16)
    constants |= {"PARTS": 4, "SINKS": True, "OPERAND": triton.language.bfloat16}
    for function in (kernels._attend_range, kernels._merge_ranges):
        kernel = triton.jit(function)
        types = {
            p.name: "constexpr" if p.is_constexpr else p.annotation_type or pointers.get(p.name, "*bf16")
            for p in kernel.params
        }
        source = triton.compiler.ASTSource(kernel, types, {k: v for k, v in constants.items() if k in types})
        assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
