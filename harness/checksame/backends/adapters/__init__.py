"""The built-in backends. An adapter's module, and its peer, are imported only when it is asked for."""

from typing import Any

from checksame.backends.protocol import BuiltIn


def _entry(target: str, summary: str, default: bool = True, **options: Any) -> BuiltIn:
    return BuiltIn(f"{__name__}.{target}", options, summary, default)


_OURS, _SDPA = "own_kernels:OwnKernels", "torch_sdpa:TorchSdpa"
_FLASH, _FLASHINFER = "flash_attn.adapter:FlashAttn", "flashinfer.adapter:Flashinfer"
_FA4, _VLLM, _SGLANG = "flash_attn_4.adapter:FlashAttn4", "vllm.adapter:", "sglang.adapter:"

BUILT_IN: dict[str, BuiltIn] = {
    "checksame": _entry(_OURS, "our CUDA kernels; emulated on a CPU"),
    "checksame-sm80": _entry(_OURS, "ours, mma.sync kernels only", False, kernel="sm80"),
    "checksame-sm90": _entry(_OURS, "ours, Hopper kernels only", False, kernel="sm90"),
    "checksame-invariant": _entry(_OURS, "ours, the same bits in any batch", False, batch_invariant=True),
    "torch": _entry(_SDPA, "SDPA's math path, in fp32", kernel="math"),
    "torch-fa2": _entry(_SDPA, "SDPA's FlashAttention-2 kernel", kernel="fa2"),
    "torch-cudnn": _entry(_SDPA, "SDPA's cuDNN kernel", kernel="cudnn"),
    "flex": _entry("flex:Flex", "torch's FlexAttention; compiled on a GPU", False),
    "flex-mods": _entry("flex:Flex", "the same, with an example mask_mod and score_mod", False, mods=True),
    "triton": _entry("triton_decode:TritonDecode", "our split-KV decode; interpreted on a CPU"),
    "flashinfer-fa2": _entry(_FLASHINFER, "prefill and MLA, mma.sync template", kernel="fa2"),
    "flashinfer-fa3": _entry(_FLASHINFER, "prefill and MLA, Hopper template", kernel="fa3"),
    "flashinfer-decode": _entry(_FLASHINFER, "decode on CUDA cores", kernel="decode"),
    "flashinfer-decode-tc": _entry(_FLASHINFER, "decode on tensor cores", kernel="decode-tc"),
    "flashinfer-xqa": _entry("flashinfer.xqa:Xqa", "XQA: decode and speculative decode"),
    "flashinfer-top-k": _entry("flashinfer.top_k:FlashinferTopK", "top-k on its dense MLA, as pages of 1"),
    "flash-attn": _entry(_FLASH, "the first installed of the four builds below, paged"),
    "flash-attn-unpaged": _entry(_FLASH, "the same, on K and V read back from the cache", paged=False),
    "flash-attn-vllm-fa3": _entry(_FLASH, "vllm.vllm_flash_attn, FA3", False, build="vllm-fa3"),
    "flash-attn-vllm-fa2": _entry(_FLASH, "vllm.vllm_flash_attn, FA2", False, build="vllm-fa2"),
    "flash-attn-standalone": _entry(_FLASH, "vllm_flash_attn", False, build="standalone"),
    "flash-attn-upstream": _entry(_FLASH, "flash_attn", False, build="upstream"),
    "flash-attn-4": _entry(_FA4, "flash_attn.cute, paged", False),
    "flash-attn-4-unpaged": _entry(_FA4, "the same, on K and V read back from the cache", False, paged=False),
    "flashmla": _entry("flashmla.adapter:FlashMla", "flash_mla, or the copy in vllm"),
    "flashmla-fp8": _entry("flashmla.adapter:DenseFp8", "vllm's dense decode in fp8"),
    "flashmla-sparse-decode": _entry("flashmla.adapter:SparseDecode", "top-k, on a packed fp8 cache"),
    "flashmla-sparse-prefill": _entry("flashmla.adapter:SparsePrefill", "top-k, on a bf16 cache"),
    "vllm-unified": _entry(f"{_VLLM}Unified", "vLLM's Triton attention, in one pass", False, split=False),
    "vllm-unified-split": _entry(f"{_VLLM}Unified", "the same, split-KV as in the server", False, split=True),
    "vllm-decode": _entry(f"{_VLLM}Decode", "vLLM's Triton split-KV decode, also for MLA", False),
    "vllm-chunked": _entry(f"{_VLLM}Chunked", "vLLM's Triton chunked prefill and paged decode", False),
    "sglang-decode": _entry(f"{_SGLANG}Decode", "SGLang's Triton split-KV decode", False),
    "sglang-extend": _entry(f"{_SGLANG}Extend", "SGLang's Triton prefill", False, wide_dots=False),
    "sglang-extend-16bit": _entry(f"{_SGLANG}Extend", "the same, never in fp8", False, wide_dots=True),
    "routed": _entry("routed:Routed", "a server's choice among the others, step by step", False),
}
