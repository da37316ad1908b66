"""Paged attention and MLA in CUDA C++. On the device "cpu" the same source runs emulated."""

from checksame_kernels.append import append_kv, append_mla
from checksame_kernels.capacity import Capacity
from checksame_kernels.chips import unavailable_reason
from checksame_kernels.errors import BuildError, CapacityError, LaunchError, PageTableError, PlanError
from checksame_kernels.launch import EmulatedGraph
from checksame_kernels.merging import merge
from checksame_kernels.mla import MlaAttention
from checksame_kernels.page_table import PageTable
from checksame_kernels.paged import PagedAttention
from checksame_kernels.pools import PointerPages
from checksame_kernels.rope import Rope, apply_rope
from checksame_kernels.settings import HEAD_DIMS
from checksame_kernels.validation import validate

__all__ = [
    "HEAD_DIMS",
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
    "append_kv",
    "append_mla",
    "apply_rope",
    "merge",
    "unavailable_reason",
    "validate",
]
