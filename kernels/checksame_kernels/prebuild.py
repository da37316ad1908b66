"""Builds kernels ahead, with or without a GPU, so that they later load on a machine without compilers.

    python -m checksame_kernels.prebuild --arch sm_90a --dtype bf16 --head-dim 128 --option fp8-cache

They go to CHECKSAME_CACHE, or else to ~/.cache/checksame. Most flags may be repeated.
"""

import argparse
import itertools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from checksame_kernels.errors import BuildError
from checksame_kernels.families import topk
from checksame_kernels.families.registry import FAMILIES, KERNEL_CHOICES
from checksame_kernels.families.settings import HEAD_DIMS, MLA_DIMS, Operands, Settings
from checksame_kernels.ops.append import append_kernel
from checksame_kernels.ops.append_packed import pack_kernel
from checksame_kernels.ops.merging import BATCHES, merge_kernel
from checksame_kernels.ops.rope import rope_kernel
from checksame_kernels.planning.planner import planner_build
from checksame_kernels.planning.routing import every_variant
from checksame_kernels.runtime.arguments import FP8
from checksame_kernels.runtime.build import HOST, Specialisation, build_kernel
from checksame_kernels.runtime.chips import EMULATED, Chip
from checksame_kernels.runtime.launcher import launcher_build

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
DIMS = {str(qk) if qk == v else f"{qk}/{v}": (qk, v, False) for qk, v in HEAD_DIMS} | {
    f"mla-{qk}/{v}" if i else "mla": (qk, v, True) for i, (qk, v) in enumerate(MLA_DIMS)
}
OPTIONS = ("fp8-cache", "rope", "masks", "fp8-query", "soft-cap", "fp8-out")  # all that selects another build
TOPK_CACHES = (*map(str, topk.TOPK_DIMS), *topk.CACHE_FORMATS)

# Each head dim, each dtype and each option of `Operands` at least once.
SAMPLE = (
    Operands(torch.float16, 64, 64),
    Operands(torch.bfloat16, 128, 128),
    Operands(torch.float16, 192, 128, fp8_cache=True, fused_rope=True),
    Operands(torch.bfloat16, 256, 256),
    Operands(torch.bfloat16, 128, 128, general_masks=True),
    Operands(torch.bfloat16, 576, 512, mla=True),
    Operands(torch.bfloat16, 576, 512, mla=True, fp8_cache=True, fp8_query=True),
)


def operands_for(dtypes: Collection[str], dims: Collection[str], options: Collection[str]) -> list[Operands]:
    """Returns every combination of the named dtypes and dims, with and without each option."""
    switches = list(itertools.product(*(_settings_of(option, options) for option in OPTIONS[:4])))
    return [
        Operands(DTYPES[dtype], qk_dim, v_dim, mla, fp8_cache, rope, masks, fp8_query)
        for dtype in dtypes
        for qk_dim, v_dim, mla in map(DIMS.__getitem__, dims)
        for fp8_cache, rope, masks, fp8_query in switches
        if (fp8_cache or not fp8_query) and not (mla and (rope or masks))
    ]


def operands_of(extent: str) -> list[Operands]:
    return (
        list(SAMPLE) if extent == "sample" else operands_for(DTYPES, DIMS, OPTIONS if extent == "all" else ())
    )


def attention_kernels(
    chip: Chip, operands: Sequence[Operands], options: Collection[str], families: Collection[str]
) -> Iterator[Specialisation]:
    """Yields, with repeats, what plans for these operands could load: with TMA (pages of 16) and without."""
    caps, outs = _settings_of("soft-cap", options), _settings_of("fp8-out", options)
    for each, page_size, family, cap, fp8_out in itertools.product(operands, (1, 16), families, caps, outs):
        out_dtype = FP8 if fp8_out else each.dtype
        settings = Settings(each, 1, 1, page_size, False, True, 1.0, out_dtype, False, family, -1, float(cap))
        if not any(known.name == family and known.obstacle(settings, chip) for known in FAMILIES):
            for variant in every_variant(settings, chip):
                yield from variant.specialisations()


def topk_kernels(
    chip: Chip, dtypes: Collection[str], caches: Collection[str], families: Collection[str]
) -> Iterator[Specialisation]:
    """Yields, with repeats, what top-k plans for any number of heads could load, and the packed appends."""
    for dtype, cache, family, heads in itertools.product(dtypes, caches, families, topk.HOPPER_ROWS):
        if cache in topk.CACHE_FORMATS:
            yield pack_kernel(cache)
            operands = topk.TopkOperands.packed(cache)
        else:
            operands = topk.TopkOperands(DTYPES[dtype], int(cache), None)
        if family != "sm90" or not topk.hopper_obstacle(chip):
            for variant in topk.variants_for(operands, heads, topk.family_for(family, chip), chip):
                yield from (variant.kernel, variant.merge)


def small_kernels(dtypes: Collection[torch.dtype]) -> list[Specialisation]:
    """Returns append, RoPE and merge. The last two also take fp32."""
    with_fp32 = (*dtypes, torch.float32)
    merges = [merge_kernel(dtype, parts) for dtype in with_fp32 for parts in BATCHES]
    return [*merges, *map(append_kernel, dtypes), *map(rope_kernel, with_fp32)]


def _settings_of(option: str, options: Collection[str]) -> tuple[bool, ...]:
    return (False, True) if option in options else (False,)


def _chip(arch: str) -> Chip:
    if arch == HOST:
        return EMULATED
    if not (match := re.fullmatch(r"sm_(\d+)(\d)a?", arch)) or int(match[1]) < 8:
        raise argparse.ArgumentTypeError(f"expected {HOST}, or sm_80 or a later one, not {arch!r}")
    return Chip.of((int(match[1]), int(match[2])), multiprocessors=2)


def _build(chip: Chip, kernel: Specialisation) -> str:
    log = build_kernel(kernel, chip.arch).with_suffix(".log")
    said = log.read_text(encoding="utf-8") if log.exists() else ""
    usage = ", ".join(re.findall(r"\d+ (?:registers|bytes spill stores)", said))
    settings = " ".join(str(value) for _, value in kernel.defines)
    return f"{chip.arch} {kernel.source} {settings}: {usage or 'built'}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--arch", action="append", type=_chip, required=True, help="sm_80, sm_90a, ..., or host to emulate")
    add("--dtype", action="append", choices=DTYPES, help="of the queries; both by default")
    add("--head-dim", action="append", choices=DIMS, help="all, with top-k MLA, if neither is given")
    add("--option", action="append", choices=OPTIONS, help="built with and without it, in every combination")
    add("--top-k", action="append", choices=TOPK_CACHES, help="top-k MLA on this cache: a dim, or a format")
    add("--kernel", action="append", choices=KERNEL_CHOICES, help="as given to plan; auto by default")
    add(
        "--extent",
        choices=("sample", "plain", "all"),
        help="sample: one of each kind, if nothing else is chosen; plain: no options; all: all options",
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    chosen = parser.parse_args(arguments)
    narrowed = chosen.dtype or chosen.head_dim or chosen.option or chosen.top_k
    if narrowed and chosen.extent == "sample":
        parser.error("--extent sample is a fixed list; it takes no --dtype, --head-dim, --top-k or --option")
    options = chosen.option or (OPTIONS if chosen.extent == "all" else ())
    dtypes, families = chosen.dtype or DTYPES, chosen.kernel or ["auto"]
    if narrowed or chosen.extent in ("plain", "all"):
        every_dim = not (chosen.head_dim or chosen.top_k)
        dims, caches = (DIMS, TOPK_CACHES) if every_dim else (chosen.head_dim or (), chosen.top_k or ())
        operands = operands_for(dtypes, dims, options)
    else:
        operands, caches = list(SAMPLE), ("fp8_v4",)
    small = small_kernels([DTYPES[name] for name in dtypes])
    jobs = dict.fromkeys(
        (chip, kernel)
        for chip in chosen.arch
        for kernel in (
            *attention_kernels(chip, operands, options, families),
            *topk_kernels(chip, dtypes, caches, families),
            *small,
        )
    )
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        libraries = [pool.submit(build.built) for build in (planner_build(), launcher_build())]
        for line in pool.map(lambda job: _build(*job), jobs):
            print(line, flush=True)
        for library in libraries:
            library.result()
    except BuildError as error:
        parser.exit(2, f"{error}\n")
    finally:
        pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    main()
