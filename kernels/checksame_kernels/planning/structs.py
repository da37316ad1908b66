"""The structs of csrc/planner and csrc/common/plan.h. The planner's build checks each against its header."""

import struct
from ctypes import Structure, c_double, c_int32, c_int64, c_uint64
from dataclasses import fields as dataclass_fields
from typing import Any

from checksame_kernels.families import variants
from checksame_kernels.runtime.params import fields

# Named as in C++, so that the build can check these too. Sizes count 32-bit words.
CONSTANTS = {
    "kHeaderWords": (HEADER_WORDS := 4),
    "kItemWords": (ITEM_WORDS := 12),
    "kStepWords": (SPARSE_STEP_WORDS := 5),
    "sizeof(MaskHeader) / 4 + kMaskPaddingWords": (MASK_SECTION_WORDS := 4),
    "sizeof(QueryMask) / 4": (QUERY_MASK_WORDS := 6),
    "kMaxSplits": (MAX_SPLITS := 128),
    "kMaxKeys": (MAX_KEYS := 2**30),  # of one request: positions and their differences are 32-bit
    "kInvariantKeys": (INVARIANT_KEYS := 2048),
    "kInvariantSplits": (INVARIANT_SPLITS := 16),
    "kInvariantQueries": (INVARIANT_QUERIES := 4),
    "kLongestFirst": int(variants.Order.LONGEST_FIRST),
    "kBlended": int(variants.Order.BLENDED),
    "kDealt": int(variants.Order.DEALT),
}


class Costs(Structure):
    _fields_ = [(field.name, c_double) for field in dataclass_fields(variants.Costs)]


class Job(Structure):
    _fields_ = (
        *fields(c_uint64, "qo_indptr kv_indptr kv_lens masks"),
        *fields(c_int32, "mask_words requests group kv_heads causal window_left page_words"),
        *fields(c_int32, "rows keys one_query workers multiprocessors order"),
        *fields(c_int32, "splits batch_invariant with_estimate"),
        *fields(c_int64, "max_partial_rows max_words"),
        ("costs", Costs),
    )


class Summary(Structure):
    _fields_ = (
        *fields(c_int64, "items partial_rows steps_offset masks_offset pages_offset words"),
        ("nanoseconds", c_double),
    )


class MaskJob(Structure):
    _fields_ = (
        *fields(c_uint64, "qo_indptr kv_lens spans tree_parents custom_mask alibi_slopes"),
        *fields(c_int32, "requests q_heads causal window_left window_right chunk_size"),
        *fields(c_int32, "spans_per_request clamp_spans"),
    )


class Scan(Structure):
    _fields_ = (
        *fields(c_uint64, "qo_indptr kv_indptr last_page_len entries copy pages"),
        *fields(c_int64, "requests entry_count page_size"),
    )


STRUCTS = (Costs, Job, Summary, MaskJob, Scan)


def _codes(kind: Any) -> str:
    return "".join(_codes(field[1]) for field in kind._fields_) if hasattr(kind, "_fields_") else kind._type_


# The same layouts, for every `plan`: packing a struct takes a fraction of the time of making a Structure.
JOB, SUMMARY, SCAN = (struct.Struct(_codes(kind)) for kind in (Job, Summary, Scan))
