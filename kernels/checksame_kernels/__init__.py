"""Paged attention and MLA in CUDA C++. On the device "cpu" the same source runs emulated."""

from checksame_kernels import compat
from checksame_kernels.errors import BuildError, CapacityError, LaunchError, PageTableError, PlanError
from checksame_kernels.families.settings import HEAD_DIMS, MLA_DIMS, Rope
from checksame_kernels.ops.append import append_kv, append_kv_slots, append_mla, append_mla_slots
from checksame_kernels.ops.append_packed import append_mla_packed
from checksame_kernels.ops.merging import merge
from checksame_kernels.ops.mla import MlaAttention
from checksame_kernels.ops.paged import PagedAttention
from checksame_kernels.ops.pools import PointerPages
from checksame_kernels.ops.rope import apply_rope
from checksame_kernels.ops.topk import TopkMlaAttention
from checksame_kernels.planning.capacity import Capacity
from checksame_kernels.planning.page_table import PageTable
from checksame_kernels.planning.validation import slot_mapping, validate
from checksame_kernels.runtime.chips import unavailable_reason
from checksame_kernels.runtime.emulated_graph import EmulatedGraph

__all__ = [
    "HEAD_DIMS",
    "MLA_DIMS",
    "BuildError",
    "Capacity",
    "CapacityError",
    "EmulatedGraph",
    "LaunchError",
    "MlaAttention",
    "PageTable",
    "PageTableError",
    "PagedAttention",
    "PlanError",
    "PointerPages",
    "Rope",
    "TopkMlaAttention",
    "append_kv",
    "append_kv_slots",
    "append_mla",
    "append_mla_packed",
    "append_mla_slots",
    "apply_rope",
    "merge",
    "slot_mapping",
    "unavailable_reason",
    "validate",
]

compat.alias_moved_modules()
