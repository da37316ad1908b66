"""An attention kernel as the planner and the wrappers see it: its tile, its costs, and how to launch it."""

from dataclasses import dataclass
from enum import IntEnum

import torch

from checksame_kernels.families.settings import Settings
from checksame_kernels.runtime.build import Specialisation
from checksame_kernels.runtime.launch import Kernel, load
from checksame_kernels.runtime.params import AttentionParams

# An H100's share of device memory for each multiprocessor, in bytes a nanosecond. The cost models use that
# chip's rates everywhere: only their ratios matter.
MEMORY_RATE = 23.0


class Order(IntEnum):
    """See csrc/planner/job.h."""

    LONGEST_FIRST = 0
    BLENDED = 1
    DEALT = 2


@dataclass(frozen=True)
class Costs:
    """In nanoseconds; see csrc/planner/job.h."""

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
    device: torch.device
    params: AttentionParams
    settings: Settings
    tokens: int  # rows of q
    pool_pages: int
    tickets: int  # work items x KV heads; under capture, as many as later plans should find blocks for
    has_splits: bool  # under capture, whether later plans may have


@dataclass(frozen=True)
class Variant:
    kernel: Specialisation
    rows: int
    keys: int
    workers: int  # tiles that run at once
    costs: Costs
    order: Order = Order.LONGEST_FIRST
    one_query: bool = False  # a tile must not span two queries
    resident: int = 1  # workers on a multiprocessor

    @property
    def name(self) -> str:
        return f"{self.kernel.source.partition('/')[0]}-{self.rows}x{self.keys}"

    def specialisations(self) -> list[Specialisation]:
        return [self.kernel]

    def load(self, device: torch.device) -> list[Kernel]:
        return [load(kernel, device) for kernel in self.specialisations()]

    def launch(self, kernels: list[Kernel], run: Run) -> None:
        kernels[0].launch(run.tickets, run.params)
