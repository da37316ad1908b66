"""What paged attention and MLA share: the steps of `plan`, and the launch of a `run`."""

import itertools
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from checksame_kernels.errors import CapacityError, PlanError
from checksame_kernels.families.registry import KERNEL_CHOICES
from checksame_kernels.families.settings import Settings
from checksame_kernels.families.variants import GRIDS, Run, Variant
from checksame_kernels.ops.pools import Pools
from checksame_kernels.planning import planner, routing
from checksame_kernels.planning.buffers import Buffers, Captured
from checksame_kernels.planning.capacity import Capacity
from checksame_kernels.planning.masks import Masks
from checksame_kernels.planning.page_table import PageTable
from checksame_kernels.planning.planner import Schedule
from checksame_kernels.planning.scanning import scanned
from checksame_kernels.planning.structs import MAX_KEYS, MAX_SPLITS
from checksame_kernels.planning.validation import HostTable, to_host
from checksame_kernels.runtime.arguments import (
    check_choice,
    check_count,
    check_finite,
    check_tensor,
    check_writable,
    rows_of,
)
from checksame_kernels.runtime.build import sources_in_use
from checksame_kernels.runtime.chips import chip_of, resolve
from checksame_kernels.runtime.launch import (
    Allocator,
    Kernel,
    PreparedCalls,
    allocator,
    capture_test,
    prepare,
)
from checksame_kernels.runtime.params import AttentionParams, Rows

# Of a prepared launch.
_ARGUMENTS = ("q", "q_pe", "sinks", "k_cache", "v_cache", "out", "lse", "tokens", "plan", "partials", *GRIDS)
_BINDINGS = {"plan": "plan", "partials": "partials", "q.data": "q", "out.data": "out", "lse.data": "lse"}
NO_PLAN = "there is no valid plan: call plan first, and again after one that failed"

# An operator takes only tensors and numbers, so it finds its wrapper here.
WRAPPERS: WeakValueDictionary[int, Any] = WeakValueDictionary()
_handles = itertools.count(2)  # torch.compile would treat 0 and 1 as special sizes


class PreparedRun(NamedTuple):
    launch: Callable[..., None]
    pool_pages: int


class Plan(NamedTuple):
    table: HostTable
    settings: Settings
    schedule: Schedule
    splits: int | None
    kernels: list[Kernel]
    runs: PreparedCalls[PreparedRun]  # shared by all plans with these settings and this variant
    allocate: Allocator
    tokens: int
    max_page: int  # -1 if the pages are addresses, which no pool bounds
    grids: tuple[int, int]


class Registered:
    """A wrapper as torch.compile sees it: a handle for its operator, and the form of its outputs."""

    device: torch.device

    def __init__(self) -> None:
        # All that torch.compile reads of a plan, so that a new one needs no recompilation.
        self._output_form: tuple[int, int, torch.dtype] | None = None  # heads, dim, dtype
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Gives a copy a handle of its own."""
        vars(self).update(state)
        self._register()

    def _register(self) -> None:
        self._handle = next(_handles)
        WRAPPERS[self._handle] = self

    def _outputs(self, tokens: int, out: Tensor | None, lse: Tensor | None) -> tuple[Tensor, Tensor]:
        """Allocates the outputs that were not given."""
        if self._output_form is None:
            raise PlanError(NO_PLAN)
        heads, dim, dtype = self._output_form
        if out is None:
            out = torch.empty(tokens, heads, dim, dtype=dtype, device=self.device)
        if lse is None:
            lse = torch.empty(tokens, heads, dtype=torch.float32, device=self.device)
        return out, lse


class Wrapper(Registered):
    """Holds one plan at a time, on one device. Plans, runs and replays must be ordered, as on one stream."""

    def __init__(
        self,
        device: torch.device | str | None = None,
        capacity: Capacity | None = None,
        workspace: Tensor | None = None,
    ) -> None:
        """`capacity` sizes the buffers ahead, for graphs. `workspace` is uint8, and may hold anything."""
        if not isinstance(capacity, Capacity | None):
            raise ValueError(f"capacity is {capacity!r}; expected a Capacity or None")
        super().__init__()
        self.device = resolve(device)
        self.capacity = capacity
        self._chip = chip_of(self.device)
        self._buffers = Buffers(self.device, workspace)
        self._plan: Plan | None = None

    @property
    def kernel_name(self) -> str:
        """The kernel of the current plan, as family-rows x keys: "sm80-16x64"."""
        return self._current_plan().schedule.variant.name

    def _current_plan(self) -> Plan:
        if self._plan is None:
            raise PlanError(NO_PLAN)
        return self._plan

    def _begin_plan(self, table: PageTable) -> HostTable:
        """Drops the last plan, which must not stay in force if this one fails, and checks the table."""
        self._plan, self._is_capturing = None, capture_test(self.device)
        if self._is_capturing():
            raise PlanError("plan works on the host: call it before the capture, and capture only run")
        host = scanned(table, for_gpu=self.device.type == "cuda") or to_host(table)
        if self.capacity:
            needs = {"requests": len(host.kv_lens), "tokens": host.tokens, "pages": len(host.pages)}
            for name, limit in vars(self.capacity).items():
                if needs[name] > limit:
                    raise CapacityError(f"the batch has {needs[name]} {name}; the capacity is {limit}")
        return host

    def _finish_plan(self, table: HostTable, settings: Settings, splits: int | None, masks: Masks) -> None:
        """Picks a kernel, schedules the batch, copies the schedule to the device, and loads the kernel."""
        check_choice("kernel", settings.kernel, KERNEL_CHOICES)
        if splits is not None:
            check_count("splits", splits)
            splits = min(splits, MAX_SPLITS)
        tokens, buffers = table.tokens, self._buffers
        check_count("tokens x q_heads", tokens * settings.q_heads, least=0)
        if buffers.captured:
            buffers.captured.check_replayable(table, settings)
            variants = [buffers.captured.variant]
        else:
            variants = routing.candidates(settings, self._chip, table)
        general = settings.operands.general_masks
        section = masks.section(table, settings, self.device) if general else planner.NO_MASKS
        schedule = planner.best_schedule(table, section, settings, variants, splits, buffers.room())
        buffers.reserve(schedule, self.capacity, settings, splits, masks)
        buffers.upload(schedule, section, table)

        loaded = _loaded(schedule.variant, settings, self.device, sources_in_use.get())
        grids = schedule.variant.grids(schedule.items * settings.kv_heads, schedule.workspace_bytes > 0)
        max_page = -1 if table.by_address else table.max_page
        self._output_form = (settings.q_heads, settings.operands.v_dim, settings.out_dtype)
        self._plan = Plan(table, settings, schedule, splits, *loaded, tokens, max_page, grids)

    def _find_run(self, key: object, tokens: int) -> PreparedRun | None:
        """Returns the launch prepared for arguments of this layout, if they also fit the current plan."""
        plan = self._plan
        if plan is None or (run := plan.runs.get(key)) is None or plan.max_page >= run.pool_pages:
            return None
        return run if tokens == plan.tokens or (tokens > plan.tokens and self.capacity) else None

    def _query_rows(self, name: str, q: Tensor, dim: int, tokens: int | None = None) -> Rows:
        """Checks queries. With a capacity they may be a static buffer, with more rows than the plan."""
        plan = self._current_plan()
        axes = {"tokens": tokens, "q_heads": plan.settings.q_heads, "dim": dim}
        check_tensor(name, q, axes, [plan.settings.operands.q_dtype], self.device)
        if len(q) < plan.tokens or (len(q) > plan.tokens and not self.capacity):
            raise PlanError(f"{name} has {len(q)} tokens, but the plan has {plan.tokens}: is it stale?")
        return rows_of(name, q)

    def _prepare_run(
        self,
        params: AttentionParams,
        bindings: Mapping[str, str],
        pools: Pools,
        tokens: int,
        out: Tensor | None,
        lse: Tensor | None,
    ) -> PreparedRun:
        """Checks the outputs, and prepares the launch. `params` and `bindings` cover the other inputs."""
        plan = self._current_plan()
        axes = {"tokens": tokens, "q_heads": plan.settings.q_heads}
        out = check_output(
            "out", out, {**axes, "dim": plan.settings.operands.v_dim}, plan.settings.out_dtype, self.device
        )
        lse = check_output("lse", lse, axes, torch.float32, self.device)
        params.out = rows_of("out", out, alignment=8 * out.element_size())
        params.lse = Rows(0, 4 * lse.stride(0), 4 * lse.stride(1))
        params.k, params.v = pools.k, pools.v
        bindings = {**_BINDINGS, **bindings, **pools.bindings("k", "v"), "tokens": "tokens"}
        run = Run(self.device, params, plan.settings, 0, pools.pages, bindings=bindings)
        launches = plan.schedule.variant.launches(plan.kernels, run)
        return PreparedRun(prepare(self.device, _ARGUMENTS, *launches), pools.pages)

    def _launch(
        self,
        run: PreparedRun,
        inputs: tuple[Tensor | None, ...],
        tokens: int,
        out: Tensor | None,
        lse: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Launches a prepared run, allocating `out` and `lse` if they are not given, and returns them.

        `inputs` are the first five of the _ARGUMENTS: q, q_pe, sinks, k_cache and v_cache.
        """
        plan, buffers = self._current_plan(), self._buffers
        heads, dim = plan.settings.q_heads, plan.settings.operands.v_dim
        if out is None:
            out = plan.allocate((tokens, heads, dim), (heads * dim, dim, 1), plan.settings.out_dtype)
        if lse is None:
            lse = plan.allocate((tokens, heads), (heads, 1), torch.float32)
        grids = self._capture(plan, tokens, run.pool_pages) if self._is_capturing() else plan.grids
        run.launch(*inputs, out, lse, tokens, buffers.words, buffers.workspace, *grids)
        return out, lse

    def _capture(self, plan: Plan, tokens: int, pool_pages: int) -> tuple[int, int]:
        """Notes that a CUDA graph is capturing this run, and returns the grid sizes to capture.

        The grids fill the device, since the graph will also be replayed with later plans.
        """
        variant = plan.schedule.variant
        launch = Captured(plan.settings, variant, tokens, pool_pages, plan.schedule.workspace_bytes)
        may_split = self._buffers.capture(launch, self.capacity, plan.splits)
        return variant.grids(max(plan.schedule.items * plan.settings.kv_heads, variant.workers), may_split)


def check_output(
    name: str, given: Tensor | None, axes: dict[str, int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Checks an output. For one that the run will allocate, returns a stand-in with its strides."""
    if given is None:
        return torch.empty(*axes.values(), dtype=dtype, device="meta")
    check_tensor(name, given, axes, [dtype], device)
    check_writable(name, given)
    return given


def checked_window(window_left: int, logits_soft_cap: float) -> int:
    """Checks the window and the soft cap. Returns `window_left`, or -1 if it is too wide to hide any key."""
    check_count("window_left", window_left, least=-1)
    if logits_soft_cap:
        check_finite("logits_soft_cap", logits_soft_cap, positive=True)
    return window_left if window_left < MAX_KEYS else -1


def check_sinks(sinks: Tensor | None, heads: int, device: torch.device) -> None:
    if sinks is not None:
        check_tensor("sinks", sinks, {"q_heads": heads}, [torch.float32], device)
        if not sinks.is_contiguous():
            raise ValueError(f"sinks has the stride {sinks.stride(0)}; it must be dense")


@lru_cache(maxsize=256)
def _loaded(
    variant: Variant, _settings: Settings, device: torch.device, _sources: str
) -> tuple[list[Kernel], PreparedCalls[PreparedRun], Allocator]:
    """Returns the variant's kernels, the runs prepared for them under these settings, and an allocator."""
    return variant.load(device), PreparedCalls(), allocator(device)
