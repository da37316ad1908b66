"""Builds kernels ahead, with or without a GPU: `python -m checksame_kernels.prebuild --arch sm_90a`."""

import argparse
import itertools
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from checksame_kernels.errors import BuildError
from checksame_kernels.families.settings import HEAD_DIMS, Operands, Settings
from checksame_kernels.ops.append import append_kernel
from checksame_kernels.ops.merging import BATCHES, merge_kernel
from checksame_kernels.ops.mla import mla_operands
from checksame_kernels.ops.rope import rope_kernel
from checksame_kernels.planning.routing import every_variant
from checksame_kernels.runtime.arguments import FP8, HALF_DTYPES
from checksame_kernels.runtime.build import HOST, Specialisation, build_kernel, build_planner
from checksame_kernels.runtime.chips import EMULATED, Chip

# Each head dim, dtype and compiled feature at least once.
SAMPLE = (
    Operands(torch.float16, 64, 64),
    Operands(torch.bfloat16, 128, 128),
    Operands(torch.float16, 192, 128, fp8_cache=True, fused_rope=True),
    Operands(torch.bfloat16, 256, 256),
    Operands(torch.bfloat16, 128, 128, general_masks=True),
    mla_operands(torch.bfloat16),
)


def operands_of(extent: str) -> list[Operands]:
    if extent == "sample":
        return list(SAMPLE)
    flags = (False, True) if extent == "all" else (False,)
    combinations = itertools.product(HALF_DTYPES, HEAD_DIMS, flags, flags, flags)
    paged = [Operands(dtype, *dims, False, *options) for dtype, dims, *options in combinations]
    return paged + [mla_operands(dtype) for dtype in HALF_DTYPES]


def _plans(operands: Operands, extent: str) -> list[Settings]:
    """Hopper has builds for a soft cap, an fp8 output, and pages that are too small for bulk copies."""
    plain = Settings(operands, 1, 1, 16, False, True, 1.0, operands.dtype, False, "auto")
    caps, outs = ((0.0, 1.0), (operands.dtype, FP8)) if extent == "all" else ((0.0,), (operands.dtype,))
    return [
        replace(plain, page_size=size, logits_soft_cap=cap, out_dtype=out)
        for size, cap, out in itertools.product((1, 16), caps, outs)
    ]


def kernels_for(chip: Chip, extent: str) -> list[Specialisation]:
    variants = [
        variant
        for each in operands_of(extent)
        for plan in _plans(each, extent)
        for variant in every_variant(plan, chip)
    ]
    attention = list(dict.fromkeys(kernel for variant in variants for kernel in variant.specialisations()))
    dtypes = HALF_DTYPES[:1] if extent == "sample" else HALF_DTYPES
    merges = [merge_kernel(dtype, parts) for dtype in dtypes for parts in BATCHES]
    return attention + merges + [make(dtype) for make in (append_kernel, rope_kernel) for dtype in dtypes]


def _chip(arch: str) -> Chip:
    if arch == HOST:
        return EMULATED
    if not (match := re.fullmatch(r"sm_(\d+)(\d)a?", arch)):
        raise argparse.ArgumentTypeError(f"expected {HOST} or a name such as sm_80, not {arch!r}")
    return Chip.of((int(match[1]), int(match[2])), multiprocessors=2)


def _build(chip: Chip, kernel: Specialisation) -> str:
    log = build_kernel(kernel, chip.arch).with_suffix(".log").read_text(encoding="utf-8")
    usage = ", ".join(re.findall(r"\d+ (?:registers|bytes spill stores)", log))
    settings = " ".join(str(value) for _, value in kernel.defines)
    return f"{chip.arch} {kernel.source} {settings}: {usage or 'built'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", action="append", type=_chip, required=True, help="sm_80, sm_90a, host, ...")
    parser.add_argument(
        "--extent",
        choices=("sample", "plain", "all"),
        default="sample",
        help="plain: every dtype and head dim; all: with fp8, fused RoPE and soft caps too",
    )
    options = parser.parse_args()
    jobs = [(chip, kernel) for chip in options.arch for kernel in kernels_for(chip, options.extent)]
    try:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            planner = pool.submit(build_planner)
            for line in pool.map(lambda job: _build(*job), jobs):
                print(line, flush=True)
            planner.result()
    except BuildError as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
