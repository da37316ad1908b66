"""A wrapper's device buffers (the plan and the split-KV workspace), and what a captured graph fixes."""

import ctypes
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from checksame_kernels.errors import CapacityError, PlanError
from checksame_kernels.families.settings import Settings
from checksame_kernels.families.variants import Variant
from checksame_kernels.planning import planner
from checksame_kernels.planning.capacity import WORKSPACE_BYTES, Capacity, graph_workspace_bytes, room_for
from checksame_kernels.planning.masks import Masks
from checksame_kernels.planning.planner import Room, Schedule
from checksame_kernels.planning.validation import PINNED_LEAD, HostTable
from checksame_kernels.runtime.arguments import check_tensor, outer_strides


@dataclass(frozen=True)
class Captured:
    """The settings, kernel and sizes that captured CUDA graphs have fixed. Later plans must keep to them."""

    settings: Settings
    variant: Variant
    tokens: int  # rows of q
    pool_pages: int
    workspace_bytes: int  # 0 where a graph leaves out the split-KV merge

    def check_replayable(self, table: HostTable, settings: Settings) -> None:
        """Raises unless the graphs can serve this batch."""
        if settings.operands.general_masks and not self.settings.operands.general_masks:
            raise PlanError("a graph captured this wrapper without general masks or ALiBi; use another one")
        for name, was in vars(self.settings).items():
            if (now := getattr(settings, name)) != was:
                raise PlanError(f"a graph captured this wrapper with {name} {was}; use another one for {now}")
        if table.tokens > self.tokens:
            raise CapacityError(
                f"the batch has {table.tokens} tokens; the captured q has {self.tokens}. "
                "Graphs of different sizes need a wrapper each"
            )
        table.check_pool(self.pool_pages)


class Buffers:
    """The device buffers for the plan and the split-KV workspace.

    Both grow with the plans until a graph captures their addresses.
    """

    def __init__(self, device: torch.device, workspace: Tensor | None) -> None:
        self._device, self._owns_workspace = device, workspace is None
        if workspace is not None:
            check_tensor("workspace", workspace, {"bytes": None}, [torch.uint8], device)
            outer_strides("workspace", workspace)
        self.workspace = self._empty(0, torch.uint8) if workspace is None else workspace
        self.words = self._empty(0, torch.int32)  # the plan of csrc/common/plan.h
        self.captured: Captured | None = None

    def room(self) -> Room:
        """Returns how large the next plan may be."""
        if self.captured:
            return Room(self.words.numel(), self.captured.workspace_bytes)
        return Room(2**31 - 1, WORKSPACE_BYTES if self._owns_workspace else self.workspace.numel())

    def reserve(
        self,
        schedule: Schedule,
        capacity: Capacity | None,
        settings: Settings,
        splits: int | None,
        masks: Masks,
    ) -> None:
        """Makes room for the schedule and for any batch within `capacity`, or raises CapacityError."""
        words, workspace_bytes, limit = schedule.words, schedule.workspace_bytes, self.room()
        if words > limit.words:
            raise CapacityError(
                f"the plan takes {4 * words} bytes, and a captured graph holds its buffer at "
                f"{4 * limit.words}: capture with a wrapper of larger capacity"
                + (", or with the largest mask" if settings.operands.general_masks else "")
            )
        if (self.captured or not self._owns_workspace) and workspace_bytes > limit.workspace_bytes:
            raise CapacityError(
                f"these splits need a workspace of {workspace_bytes} bytes; it has {limit.workspace_bytes}"
            )
        if self.captured:
            return

        if capacity:
            spare = room_for(capacity, settings, schedule.variant, splits, masks)
            words, workspace_bytes = max(words, spare.words), max(workspace_bytes, spare.workspace_bytes)
        else:
            words = max(words, planner.likely_words(0, 0, settings, schedule.variant))
        if words > self.words.numel():
            self.words = self._empty(words * 3 // 2, torch.int32)
        self._grow_workspace(workspace_bytes)

    def upload(self, schedule: Schedule, masks: NDArray[np.int32], table: HostTable) -> None:
        """Queues the plan's copy to the device, on the current stream."""
        head, pinned = schedule.head, table.pinned
        start = PINNED_LEAD - len(head) // 4
        if pinned is None or start < 0 or len(masks):
            parts = (np.frombuffer(head, np.int32), masks, table.pages.view(np.int32))
            source = torch.from_numpy(np.concatenate(parts))
        else:
            ctypes.memmove(pinned.data_ptr() + 4 * start, head, len(head))
            source = pinned.as_strided((schedule.words,), (1,), start)
        # The driver stages pageable memory before it returns, and torch keeps pinned memory until it is read.
        self.words.as_strided((schedule.words,), (1,)).copy_(source, non_blocking=True)

    def capture(self, launch: Captured, capacity: Capacity | None, splits: int | None) -> bool:
        """Notes a launch that a graph captures. Returns whether its replays may have to merge splits."""
        if capacity and not self.captured:  # only now is it known how many tokens a replay can have
            most = replace(capacity, tokens=min(launch.tokens, capacity.tokens))
            self._grow_workspace(graph_workspace_bytes(most, launch.settings, launch.variant, splits))
        may_split = launch.workspace_bytes > 0 or capacity is not None
        tokens, pages, workspace = launch.tokens, launch.pool_pages, self.workspace.numel() * may_split
        if earlier := self.captured:  # later plans must suit every graph
            tokens, pages = min(tokens, earlier.tokens), min(pages, earlier.pool_pages)
            workspace = min(workspace, earlier.workspace_bytes)
        self.captured = Captured(launch.settings, launch.variant, tokens, pages, workspace)
        return may_split

    def _grow_workspace(self, size: int) -> None:
        if self._owns_workspace and size > self.workspace.numel():
            self.workspace = self._empty(size, torch.uint8)

    def _empty(self, size: int, dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):  # an inference tensor could not be refilled outside that mode
            return torch.empty(size, dtype=dtype, device=self._device)
