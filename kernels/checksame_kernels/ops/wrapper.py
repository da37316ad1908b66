"""What paged attention and MLA share: the plan's buffers, and what a captured graph asks of later plans."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from checksame_kernels.errors import CapacityError, PlanError
from checksame_kernels.families.settings import Settings
from checksame_kernels.families.variants import Run, Variant
from checksame_kernels.ops.pools import Pools
from checksame_kernels.planning import planner, routing
from checksame_kernels.planning.capacity import WORKSPACE_BYTES, Capacity, graph_workspace_bytes, room_for
from checksame_kernels.planning.masks import Masks
from checksame_kernels.planning.page_table import PageTable
from checksame_kernels.planning.planner import Room, Schedule
from checksame_kernels.planning.scanning import scanned
from checksame_kernels.planning.structs import MAX_SPLITS
from checksame_kernels.planning.validation import HostTable, to_host
from checksame_kernels.runtime.arguments import (
    check_count,
    check_tensor,
    check_writable,
    outer_strides,
    rows_of,
)
from checksame_kernels.runtime.chips import chip_of, resolve
from checksame_kernels.runtime.launch import Kernel, is_capturing
from checksame_kernels.runtime.params import AttentionParams, Rows


class Plan(NamedTuple):
    table: HostTable
    settings: Settings
    schedule: Schedule
    kernels: list[Kernel]
    splits: int | None = None


@dataclass(frozen=True)
class _Captured:
    """What the graphs that hold this wrapper's launches have fixed."""

    settings: Settings
    variant: Variant
    tokens: int
    pool_pages: int
    workspace_bytes: int  # 0 where a graph leaves out the merge


class Wrapper:
    """One plan at a time, on one device. Its plans, runs and replays must be ordered, as on one stream."""

    def __init__(
        self,
        device: torch.device | str | None = None,
        capacity: Capacity | None = None,
        workspace: Tensor | None = None,
    ) -> None:
        """`capacity` sizes the buffers ahead, for graphs. `workspace` is uint8, and may hold anything."""
        if not isinstance(capacity, Capacity | None):
            raise ValueError(f"capacity is {capacity!r}; expected a Capacity or None")
        self.device = resolve(device)
        self.capacity = capacity
        self._chip = chip_of(self.device)
        self._owns_workspace = workspace is None
        if workspace is not None:
            check_tensor("workspace", workspace, {"bytes": None}, [torch.uint8], self.device)
            outer_strides("workspace", workspace)
        self._workspace = self._empty(0, torch.uint8) if workspace is None else workspace
        self._words = self._empty(0, torch.int32)
        self._plan: Plan | None = None
        self._captured: _Captured | None = None

    @property
    def kernel_name(self) -> str:
        """The kernel of the current plan, as family-rows x keys: "sm80-16x64"."""
        return self._current_plan().schedule.variant.name

    def _begin_plan(self, table: PageTable) -> HostTable:
        self._plan = None  # a plan that fails must not leave the last one in force
        if is_capturing(self.device):
            raise PlanError("plan works on the host: call it before the capture, and capture only run")
        host = scanned(table) or to_host(table)
        if self.capacity:
            needs = {"requests": len(host.kv_lens), "tokens": host.tokens, "pages": len(host.pages)}
            for name, limit in vars(self.capacity).items():
                if needs[name] > limit:
                    raise CapacityError(f"the batch has {needs[name]} {name}; the capacity is {limit}")
        return host

    def _finish_plan(self, table: HostTable, settings: Settings, splits: int | None, masks: Masks) -> None:
        if splits is not None:
            check_count("splits", splits)
            splits = min(splits, MAX_SPLITS)
        check_count("tokens x q_heads", table.tokens * settings.q_heads, least=0)
        if self._captured:
            _check_replayable(self._captured, table, settings)
            variants = [self._captured.variant]
        else:
            variants = routing.candidates(settings, self._chip, table)
        general = settings.operands.general_masks
        section = masks.section(table, settings, self.device) if general else planner.NO_MASKS
        schedule = planner.best_schedule(table, section, settings, variants, splits, self._room())
        kernels = schedule.variant.load(self.device)
        self._reserve(schedule, settings, splits, masks)
        # From pageable memory the driver stages the words before it returns, so they may then be freed.
        words = np.concatenate([schedule.head, section, table.pages.view(np.int32)])
        self._words[: schedule.words].copy_(torch.from_numpy(words), non_blocking=True)
        self._plan = Plan(table, settings, schedule, kernels, splits)

    def _room(self) -> Room:
        if self._captured:
            return Room(self._words.numel(), self._captured.workspace_bytes)
        return Room(2**31 - 1, WORKSPACE_BYTES if self._owns_workspace else self._workspace.numel())

    def _reserve(self, schedule: Schedule, settings: Settings, splits: int | None, masks: Masks) -> None:
        words, workspace_bytes = schedule.words, schedule.workspace_bytes
        if self._captured and words > self._words.numel():
            raise CapacityError(
                f"the plan takes {4 * words} bytes, and a captured graph holds its buffer at "
                f"{4 * self._words.numel()}: capture with a wrapper of larger capacity"
                + (", or with the largest mask" if settings.operands.general_masks else "")
            )
        if (self._captured or not self._owns_workspace) and workspace_bytes > (
            limit := self._room().workspace_bytes
        ):
            raise CapacityError(f"these splits need a workspace of {workspace_bytes} bytes; it has {limit}")
        if self._captured:
            return

        if self.capacity:
            spare = room_for(self.capacity, settings, schedule.variant, splits, masks)
            words, workspace_bytes = max(words, spare.words), max(workspace_bytes, spare.workspace_bytes)
        else:
            words = max(words, planner.likely_words(0, 0, settings, schedule.variant))
        if words > self._words.numel():
            self._words = self._empty(words * 3 // 2, torch.int32)
        if workspace_bytes > self._workspace.numel() and self._owns_workspace:
            self._workspace = self._empty(workspace_bytes, torch.uint8)

    def _empty(self, size: int, dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):  # an inference tensor could not be refilled outside that mode
            return torch.empty(size, dtype=dtype, device=self.device)

    def _current_plan(self) -> Plan:
        if self._plan is None:
            raise PlanError("there is no valid plan: call plan first, and again after one that failed")
        return self._plan

    def _query_rows(self, name: str, q: Tensor, dim: int, tokens: int | None = None) -> Rows:
        """With a capacity, q may be a static buffer with more rows than the plan has tokens."""
        plan = self._current_plan()
        axes = {"tokens": tokens, "q_heads": plan.settings.q_heads, "dim": dim}
        check_tensor(name, q, axes, [plan.settings.operands.dtype], self.device)
        if len(q) < plan.table.tokens or (len(q) > plan.table.tokens and not self.capacity):
            raise PlanError(f"{name} has {len(q)} tokens, but the plan has {plan.table.tokens}: is it stale?")
        return rows_of(name, q)

    def _run(
        self, params: AttentionParams, pools: Pools, tokens: int, out: Tensor | None, lse: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        plan = self._current_plan()
        settings, variant = plan.settings, plan.schedule.variant
        axes = {"tokens": tokens, "q_heads": settings.q_heads}
        out = self._output("out", out, {**axes, "dim": settings.operands.v_dim}, settings.out_dtype)
        lse = self._output("lse", lse, axes, torch.float32)
        params.out = rows_of("out", out, alignment=8 * out.element_size())
        params.lse = Rows(lse.data_ptr(), 4 * lse.stride(0), 4 * lse.stride(1))
        params.k, params.v = pools.k, pools.v

        tickets, has_splits = plan.schedule.items * settings.kv_heads, plan.schedule.workspace_bytes > 0
        if is_capturing(self.device):  # later plans may hold more work, and with a capacity may split it
            tickets, has_splits = max(tickets, variant.workers), has_splits or self.capacity is not None
            self._widen_workspace(plan, tokens)
            self._note_capture(plan, tokens, pools.pages, self._workspace.numel() * has_splits)
        params.plan, params.partials = self._words.data_ptr(), self._workspace.data_ptr()
        if tickets:
            variant.launch(
                plan.kernels, Run(self.device, params, settings, tokens, pools.pages, tickets, has_splits)
            )
        return out, lse

    def _widen_workspace(self, plan: Plan, tokens: int) -> None:
        """At the first capture, which shows how many tokens its replays can have."""
        if self.capacity and self._owns_workspace and not self._captured:
            most = replace(self.capacity, tokens=min(tokens, self.capacity.tokens))
            size = graph_workspace_bytes(most, plan.settings, plan.schedule.variant, plan.splits)
            if size > self._workspace.numel():
                self._workspace = self._empty(size, torch.uint8)

    def _note_capture(self, plan: Plan, *sizes: int) -> None:
        if earlier := self._captured:
            sizes = tuple(map(min, sizes, (earlier.tokens, earlier.pool_pages, earlier.workspace_bytes)))
        self._captured = _Captured(plan.settings, plan.schedule.variant, *sizes)

    def _output(self, name: str, given: Tensor | None, axes: dict[str, int], dtype: torch.dtype) -> Tensor:
        if given is None:
            return torch.empty(*axes.values(), dtype=dtype, device=self.device)
        check_tensor(name, given, axes, [dtype], self.device)
        check_writable(name, given)
        return given


def _check_replayable(captured: _Captured, table: HostTable, settings: Settings) -> None:
    if settings.operands.general_masks and not captured.settings.operands.general_masks:
        raise PlanError(
            "a graph captured this wrapper without general masks or ALiBi; use another one for them"
        )
    for name, was in vars(captured.settings).items():
        if (now := getattr(settings, name)) != was:
            raise PlanError(f"a graph captured this wrapper with {name} {was}; use another one for {now}")
    if table.tokens > captured.tokens:
        raise CapacityError(
            f"the batch has {table.tokens} tokens; the captured q has {captured.tokens}. "
            "Graphs of different sizes need a wrapper each"
        )
    table.check_pool(captured.pool_pages)
