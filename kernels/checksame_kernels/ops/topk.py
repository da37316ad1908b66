"""Top-k MLA: each query token attends to its own list of slots, which stays on the device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from math import e, log2
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from checksame_kernels.errors import CapacityError, PlanError
from checksame_kernels.families import topk
from checksame_kernels.families.registry import KERNEL_CHOICES
from checksame_kernels.families.settings import MLA_LATENT_DIM
from checksame_kernels.families.topk import TopkOperands, TopkSchedule, TopkVariant
from checksame_kernels.ops.library import define, outside_graphs
from checksame_kernels.ops.packed_cache import token_pool
from checksame_kernels.ops.wrapper import NO_PLAN, WRAPPERS, Registered, check_output, check_sinks
from checksame_kernels.planning.capacity import WORKSPACE_BYTES
from checksame_kernels.runtime.arguments import (
    HALF_DTYPES,
    check_choice,
    check_count,
    check_finite,
    check_tensor,
    outer_strides,
    rows_of,
)
from checksame_kernels.runtime.build import sources_in_use
from checksame_kernels.runtime.chips import chip_of, resolve
from checksame_kernels.runtime.launch import Launch, PreparedCalls, capture_test, load, prepare
from checksame_kernels.runtime.launcher import launcher
from checksame_kernels.runtime.params import AttentionParams, Divisor, KeyLists, Rows, TopkParams

_LISTS = ("cache", "indices", "lens", "extra_cache", "extra_indices", "extra_lens")
_ARGUMENTS = ("q", *_LISTS, "sinks", "out", "lse", "workspace", "tickets", "blocks", "merge_blocks")
_BINDINGS = {
    **{f"attention.{name}.data": name for name in ("q", "out", "lse")},
    **{"attention.sinks": "sinks", "attention.partials": "workspace", "tickets": "tickets"},
    **{
        f"lists.{i}.{field}": prefix + name
        for i, prefix in enumerate(("", "extra_"))
        for field, name in (
            ("rows.data", "cache"),
            ("scales.data", "cache"),
            ("indices", "indices"),
            ("lens", "lens"),
        )
    },
}
_MAX_TOP_K = 2**30


@dataclass(frozen=True)
class TopkSettings:
    operands: TopkOperands
    heads: int
    top_k: int
    extra_top_k: int
    sm_scale: float
    splits: int | None
    family: str


class TopkPlan:
    """The loaded kernels for some settings, and the schedules and launches that runs have needed."""

    def __init__(
        self, settings: TopkSettings, variants: list[TopkVariant], device: torch.device, room: int
    ) -> None:
        """Loads each variant's kernels. `room` is the size of the workspace in bytes."""
        self.settings, self.variants, self.device, self.room = settings, variants, device, room
        self.kernels = [(load(each.kernel, device), load(each.merge, device)) for each in variants]
        self.runs: PreparedCalls[Callable[..., None]] = PreparedCalls()
        self.schedule = lru_cache(maxsize=4096)(self._schedule)

    def _schedule(self, tokens: int) -> tuple[TopkSchedule, tuple[int, int, int]]:
        """Returns the schedule, with its number of tickets and the grids of its two kernels."""
        settings, rows = self.settings, tokens * self.settings.heads
        if settings.splits:
            schedule = TopkSchedule(0, settings.splits)
        else:
            sizes = (tokens, settings.heads, settings.top_k + settings.extra_top_k)
            schedule = topk.best_schedule(self.variants, settings.operands, *sizes, self.room)
        split_rows = rows * schedule.splits if schedule.splits > 1 else 0
        if (needed := split_rows * topk.PARTIAL_ROW_BYTES) > self.room:
            raise CapacityError(f"these splits need a workspace of {needed} bytes; it has {self.room}")
        check_count("tokens x heads", rows, least=0)
        variant = self.variants[schedule.variant]
        tickets = tokens * variant.tiles(settings.heads) * schedule.splits
        return schedule, (tickets, variant.blocks(tickets), rows if split_rows else 0)


class TopkMlaAttention(Registered):
    """Top-k MLA: `plan` once for a model, then `run` for each layer and step, with any number of tokens."""

    def __init__(self, device: torch.device | str | None = None, workspace: Tensor | None = None) -> None:
        """`workspace` is uint8, and may hold anything. Without one, the wrapper allocates 64 MiB."""
        super().__init__()
        self.device = resolve(device)
        if workspace is None:
            workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=self.device)
        check_tensor("workspace", workspace, {"bytes": None}, [torch.uint8], self.device)
        outer_strides("workspace", workspace)
        self._workspace = workspace
        self._plan: TopkPlan | None = None

    @outside_graphs
    def plan(
        self,
        *,
        heads: int,
        top_k: int,
        dtype: torch.dtype,
        sm_scale: float,
        dim: int | None = None,
        cache_format: str | None = None,
        extra_top_k: int = 0,
        splits: int | None = None,
        batch_invariant: bool = False,
        kernel: str = "auto",
    ) -> None:
        """Checks the model's settings and loads the kernels that any batch could need.

        A key has `dim` channels, 576 or 512, of which the first 512 are its value. `cache_format` is None
        for a cache of `dtype`, "fp8_ds_mla" (656 bytes, dim 576) or "fp8_v4" (584 bytes, dim 512).
        `extra_top_k` is the width of the lists into a second pool, if there is one.
        """
        self._plan = None
        if capture_test(self.device)():
            raise PlanError("plan works on the host: call it before the capture, and capture only run")
        operands, chip = checked_operands(dtype, dim, cache_format), chip_of(self.device)
        check_count("heads", heads)
        for name, width in (("top_k", top_k), ("extra_top_k", extra_top_k)):
            check_count(name, width, least=0)
            if width > _MAX_TOP_K:
                raise ValueError(f"{name} is {width}; expected at most {_MAX_TOP_K}")
        check_finite("sm_scale", sm_scale)
        if splits is not None:
            check_count("splits", splits)
        check_choice("kernel", kernel, KERNEL_CHOICES)
        family = topk.family_for(kernel, chip, sm_scale)
        splits = min(splits, topk.MAX_SPLITS) if splits else 1 if batch_invariant else None
        settings = TopkSettings(operands, heads, top_k, extra_top_k, sm_scale, splits, family)
        self._plan = _loaded(settings, self.device, self._workspace.numel(), sources_in_use.get())
        self._output_form = (heads, MLA_LATENT_DIM, dtype)

    def kernel_name(self, tokens: int) -> str:
        """Returns the tile for so many tokens, as family-heads x keys: "sm90-16x64"."""
        plan = self._current_plan()
        return plan.variants[plan.schedule(tokens)[0].variant].name

    def run(
        self,
        q: Tensor,
        cache: Tensor,
        indices: Tensor,
        lens: Tensor | None = None,
        *,
        extra_cache: Tensor | None = None,
        extra_indices: Tensor | None = None,
        extra_lens: Tensor | None = None,
        sinks: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the output `[tokens, heads, 512]` and the base-e LSE `[tokens, heads]`.

        `q` is `[tokens, heads, dim]`, and `cache` is `[pages, page_size, dim or the format's bytes]`.
        `indices`, int32 `[tokens, top_k]`, holds slots (`page * page_size + offset`) in any order. An entry
        is ignored if it is negative, past the pool, or at or after the place `lens[token]`.
        The extra pool has the same format and its own slots, and shares the softmax.
        """
        inputs = (q, cache, indices, lens, extra_cache, extra_indices, extra_lens, sinks)
        if is_compiling():
            out, lse = self._outputs(q.shape[0], out, lse)
            _OPERATOR(self._handle, *inputs, out, lse)
            return out, lse
        plan = self._current_plan()
        key, tokens = launcher().describe(b"0-00-00-00", *inputs, out, lse)
        schedule, grids = plan.schedule(max(tokens, 0))
        if (launch := plan.runs.get((key, schedule))) is None:
            launch = _prepare(plan, schedule, _checked(plan, *inputs, out=out, lse=lse))
            plan.runs.keep(key and (key, schedule), launch)
        if out is None or lse is None:
            out, lse = self._outputs(tokens, out, lse)
        launch(*inputs, out, lse, self._workspace, *grids)
        return out, lse

    def _current_plan(self) -> TopkPlan:
        if self._plan is None:
            raise PlanError(NO_PLAN)
        return self._plan


def checked_operands(dtype: torch.dtype, dim: int | None, cache_format: str | None) -> TopkOperands:
    """Checks the dtype, dim and cache format of a top-k plan, and returns them as TopkOperands.

    `dim` defaults to the format's, or else to 576.
    """
    check_choice("cache_format", cache_format, (None, *topk.CACHE_FORMATS))
    dims = (topk.CACHE_FORMATS[cache_format].dim,) if cache_format else topk.TOPK_DIMS
    suffix = f", with the cache_format {cache_format}," if cache_format else ""
    check_choice(f"dtype{suffix}", dtype, (torch.bfloat16,) if cache_format else HALF_DTYPES)
    check_choice(f"dim{suffix}", dims[0] if dim is None else dim, dims)
    return TopkOperands(dtype, int(dim or dims[0]), cache_format)


@lru_cache(maxsize=256)
def _loaded(settings: TopkSettings, device: torch.device, room: int, _sources: str) -> TopkPlan:
    variants = topk.variants_for(settings.operands, settings.heads, settings.family, chip_of(device))
    if settings.splits:  # then the batch does not choose the tile either
        variants = [min(variants, key=lambda each: each.tiles(settings.heads))]
    return TopkPlan(settings, variants, device, room)


def _checked(plan: TopkPlan, q: Tensor, *tensors: Any, out: Tensor | None, lse: Tensor | None) -> TopkParams:
    """Checks the arguments of `run`, and returns the kernels' parameters, less addresses and the schedule."""
    settings, device, dtype = plan.settings, plan.device, plan.settings.operands.dtype
    main, extra, sinks = tensors[:3], tensors[3:6], tensors[6]
    check_tensor(
        "q", q, {"tokens": None, "heads": settings.heads, "dim": settings.operands.dim}, [dtype], device
    )
    lists = [_lists("", settings.top_k, len(q), plan, *main), KeyLists(page_size=Divisor.of(1))]
    if settings.extra_top_k:
        lists[1] = _lists("extra_", settings.extra_top_k, len(q), plan, *extra)
    elif any(each is not None for each in extra):
        raise ValueError("an extra pool or its lists are given, but the plan's extra_top_k is 0")
    check_sinks(sinks, settings.heads, device)
    axes = {"tokens": len(q), "heads": settings.heads}
    out = check_output("out", out, {**axes, "dim": MLA_LATENT_DIM}, dtype, device)
    lse = check_output("lse", lse, axes, torch.float32, device)
    attention = AttentionParams(
        q=rows_of("q", q),
        out=rows_of("out", out),
        lse=Rows(0, 4 * lse.stride(0), 4 * lse.stride(1)),
        kv_heads=Divisor.of(1),
        group=Divisor.of(settings.heads),
        score_scale=settings.sm_scale * log2(e),
        v_scale=1.0,
    )
    return TopkParams(attention, tuple(lists))


def _lists(
    prefix: str, top_k: int, tokens: int, plan: TopkPlan, cache: Tensor, indices: Tensor, lens: Tensor | None
) -> KeyLists:
    pool = token_pool(f"{prefix}cache", cache, plan.settings.operands, plan.device)
    head = {"kv_heads": 1} if getattr(indices, "ndim", 0) == 3 else {}
    axes = {"tokens": tokens, **head, f"{prefix}top_k": top_k}
    check_tensor(f"{prefix}indices", indices, axes, [torch.int32], plan.device)
    strides = [outer_strides(f"{prefix}indices", indices, alignment=4)[0] // 4, 0]
    if lens is not None:
        check_tensor(f"{prefix}lens", lens, {"tokens": tokens}, [torch.int32], plan.device)
        strides[1] = lens.stride(0)
    return KeyLists(pool.rows, pool.scales, 0, 0, *strides, top_k, pool.slots, Divisor.of(pool.page_size))


def _prepare(plan: TopkPlan, schedule: TopkSchedule, params: TopkParams) -> Callable[..., None]:
    variant, (kernel, merge) = plan.variants[schedule.variant], plan.kernels[schedule.variant]
    params.tile_rows, params.splits = variant.rows, Divisor.of(schedule.splits)
    params.head_tiles = Divisor.of(variant.tiles(plan.settings.heads))
    merging = Launch(merge, params, _BINDINGS, "merge_blocks", overlapping=variant.family == "sm90")
    return prepare(plan.device, _ARGUMENTS, Launch(kernel, params, _BINDINGS, "blocks"), merging)


def _run_operator(wrapper: int, *tensors: Tensor | None) -> None:
    WRAPPERS[wrapper].run(**dict(zip(_ARGUMENTS, tensors, strict=False)))


_OPERATOR = define(
    "topk_mla_attention(SymInt wrapper, Tensor q, Tensor cache, Tensor indices, Tensor? lens, "
    "Tensor? extra_cache, Tensor? extra_indices, Tensor? extra_lens, Tensor? sinks, "
    "Tensor(a!) out, Tensor(b!) lse) -> ()",
    _run_operator,
)
