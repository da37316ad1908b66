"""Times each kernel that could serve a shape, and other builds of it, beside the cost model's choice.

    python benchmarks/kernel_variants.py decode-8x512 prefill --splits 1 4 --build STAGES=2
    python benchmarks/kernel_variants.py decode --tile 16,128,8,1,3,1

A build overrides macros of the sm90 kernels (see sm90.py). A tile gives the fields of `sm80.Tile`.
"""

import argparse
import itertools
from collections.abc import Iterator
from dataclasses import replace
from unittest.mock import patch

import torch

from checksame.backends.adapters.own_kernels import OwnKernels
from checksame.backends.registry import choose_device
from checksame.bench.grid import shapes_named
from checksame.bench.sample import Sample
from checksame.bench.stopwatch import Stopwatch
from checksame.problem import Batch, Case, Tokens
from checksame.problem.size import reduced
from checksame_kernels.families import sm80, sm90
from checksame_kernels.families.settings import Settings
from checksame_kernels.families.variants import Variant
from checksame_kernels.planning import routing
from checksame_kernels.runtime.chips import chip_of


def alternatives(
    settings: Settings, device: torch.device, options: argparse.Namespace
) -> Iterator[tuple[str, Variant]]:
    chip = chip_of(device)
    for variant in routing.every_variant(replace(settings, kernel="sm80"), chip):
        yield variant.name, variant
    for fields in options.tile:
        yield (
            f"sm80 tile {fields}",
            sm80.variant_of(sm80.Tile(*map(int, fields.split(","))), settings.operands, chip),
        )
    for variant in [] if sm90.obstacle(settings, chip) else sm90.variants_for(settings, chip):
        yield variant.name, variant
        defines = dict(variant.kernel.defines)
        for build in options.build:
            changes = dict(change.split("=") for change in build.split(","))
            if changes.keys() <= defines.keys():
                kernel = replace(variant.kernel, defines=tuple((defines | changes).items()))
                yield f"{variant.name} {build}", replace(variant, kernel=kernel)


def time_shape(case: Case, stopwatch: Stopwatch, options: argparse.Namespace) -> None:
    tokens = Tokens.generate(case, stopwatch.device)
    sample = Sample(case, tokens)

    def report(label: str, splits: int) -> None:
        kernels, batch = OwnKernels(stopwatch.device), Batch(replace(case, splits=splits), tokens=tokens)
        kernels.plan(batch)
        out = kernels.run(batch)[0]
        share = sample.error_share(out, "fp32")

        def run() -> None:
            kernels.run(batch, out)

        time = stopwatch.device_time(stopwatch.captured(run) or run)
        print(f"{time:10.1f} us  error {share:.2f}  splits {splits or 'auto':>4}  {label}", flush=True)

    print(case.name)
    with patch.object(routing, "candidates", wraps=routing.candidates) as asked:
        report("the cost model's choice", 0)
    settings = asked.call_args.args[0]
    for (label, variant), splits in itertools.product(
        alternatives(settings, stopwatch.device, options), options.splits
    ):
        with patch.object(routing, "candidates", return_value=[variant]):
            report(label, splits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="+", help="of the benchmark's grid, by name or prefix")
    parser.add_argument("--splits", nargs="+", type=int, default=[0], help="0 leaves it to the cost model")
    parser.add_argument("--build", action="append", default=[], metavar="MACRO=N,...")
    parser.add_argument("--tile", action="append", default=[], metavar="N,N,N,N,N,N")
    options = parser.parse_args()
    stopwatch = Stopwatch(choose_device(None), repeats=20)
    for case in itertools.chain(*map(shapes_named, options.shapes)):
        time_shape(case if stopwatch.on_gpu else reduced(case), stopwatch, options)


if __name__ == "__main__":
    main()
