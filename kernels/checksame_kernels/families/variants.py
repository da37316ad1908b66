"""What a kernel family tells the planner and the wrappers: its tiles, their costs, and how to launch them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum

import torch

from checksame_kernels.families.settings import Settings
from checksame_kernels.runtime.build import Specialisation
from checksame_kernels.runtime.chips import Chip
from checksame_kernels.runtime.launch import Kernel, Launch, load, prepare
from checksame_kernels.runtime.params import AttentionParams

# An H100's memory bandwidth for each multiprocessor, in bytes a nanosecond. The cost models use that chip's
# rates everywhere: only their ratios matter.
MEMORY_RATE = 23.0

GRIDS = ("blocks", "merge_blocks")  # the arguments of a launch that `Variant.grids` gives


class Order(IntEnum):
    """How the planner orders work items; see csrc/planner/job.h."""

    LONGEST_FIRST = 0
    BLENDED = 1
    DEALT = 2


@dataclass(frozen=True)
class Costs:
    """The cost model's times, in nanoseconds; csrc/planner/job.h explains each."""

    launch: float
    step: float
    step_shared: float
    step_memory: float
    item: float
    split: float
    merge: float
    merge_split: float = 0.0
    merge_tile_row: float = 0.0
    merge_spread_row: float = 0.0


@dataclass(frozen=True)
class Run:
    """The checked arguments of an attention call.

    `bindings` maps a field of `params`, or "tokens", to the name of the call argument that is added to it at
    each launch, such as a tensor's address.
    """

    device: torch.device
    params: AttentionParams
    settings: Settings
    tokens: int  # rows of q
    pool_pages: int
    tickets: int = 0  # work items x KV heads
    has_splits: bool = False
    bindings: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Variant:
    """One tile shape of an attention kernel. Variants compare by identity, which every `plan` hashes."""

    kernel: Specialisation
    rows: int  # of queries x heads in a tile
    keys: int  # in a tile
    workers: int  # blocks that run at once
    costs: Costs
    order: Order = Order.LONGEST_FIRST
    one_query: bool = False  # a tile must not span two queries
    resident: int = 1  # blocks on a multiprocessor

    @property
    def name(self) -> str:
        return f"{self.kernel.source.partition('/')[0]}-{self.rows}x{self.keys}"

    def specialisations(self) -> list[Specialisation]:
        return [self.kernel]

    def load(self, device: torch.device) -> list[Kernel]:
        return [load(kernel, device) for kernel in self.specialisations()]

    def grids(self, tickets: int, has_splits: bool) -> tuple[int, int]:
        """Returns the grid sizes of the attention kernel and of the separate split-KV merge (0 for none)."""
        return tickets, 0

    def launches(self, kernels: list[Kernel], run: Run) -> list[Launch]:
        """Describes the launches of a call. `kernels` is what `load` returned."""
        bindings = {path: name for path, name in run.bindings.items() if path != "tokens"}
        return [Launch(kernels[0], run.params, bindings, "blocks")]

    def launch(self, kernels: list[Kernel], run: Run) -> None:
        """Launches a run at once. It must have no `bindings`: its `params` hold absolute addresses."""
        prepare(run.device, GRIDS, *self.launches(kernels, run))(*self.grids(run.tickets, run.has_splits))


@dataclass(frozen=True)
class Family:
    """The kernels for one generation of GPUs. To add one, list it in `families.registry.FAMILIES`."""

    name: str  # for `plan(kernel=...)`, and the folder in csrc
    variants: Callable[[Settings, Chip], list[Variant]]  # from narrow to wide
    obstacle: Callable[[Settings, Chip], str | None] = lambda *_: None  # why it cannot serve a plan
    archs: tuple[str, ...] | None = None  # where `kernel="auto"` considers it; None for everywhere
    always_fastest: Callable[[Settings], bool] = lambda _: False  # so earlier families need no estimate
