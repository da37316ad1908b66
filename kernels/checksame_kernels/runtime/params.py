"""The structs of csrc/common/params.h and csrc/sm90/params.h, field by field."""

from ctypes import Structure, c_double, c_float, c_int32, c_int64, c_uint32, c_uint64
from typing import Any


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Rows(Structure):
    _fields_ = (("data", c_uint64), *fields(c_int64, "token_stride head_stride"))


class Pool(Structure):
    _fields_ = (("data", c_uint64), *fields(c_int64, "page_stride slot_stride head_stride"))


class Divisor(Structure):
    _fields_ = fields(c_uint32, "value multiplier shift")

    @classmethod
    def of(cls, value: int) -> "Divisor":
        value = int(value)
        shift = (value - 1).bit_length()
        return cls(value, 2**32 * (2**shift - value) // value + 1, shift)


class Paging(Structure):
    _fields_ = (("page_size", Divisor), ("by_address", c_int32))


class Rotation(Structure):
    _fields_ = fields(c_double, "turns log2_decay") + fields(c_int32, "pairs interleaved")


class AttentionParams(Structure):
    _fields_ = (
        *fields(c_uint64, "plan partials"),
        *fields(Rows, "q q_pe out lse"),
        *fields(Pool, "k v"),
        ("sinks", c_uint64),
        ("rotation", Rotation),
        ("paging", Paging),
        *fields(Divisor, "kv_heads group"),
        *fields(c_int32, "causal window_left fp8_out"),
        *fields(c_float, "score_scale cap v_scale out_scale"),
    )


class TensorMap(Structure):
    _fields_ = (("opaque", c_uint64 * 16),)


class HopperParams(Structure):
    _fields_ = (
        *fields(TensorMap, "k v q q_pe"),
        ("attention", AttentionParams),
        *fields(c_int32, "log2_box_keys block_rows"),
        ("padding", c_uint64 * 8),  # the device's struct is rounded up to the alignment of its maps
    )


class AppendParams(Structure):
    _fields_ = (
        ("places", c_uint64),
        *fields(Rows, "k v"),
        *fields(Pool, "k_pool v_pool"),
        *fields(c_int32, "heads k_dim v_dim fp8_cache"),
        *fields(c_float, "k_scale v_scale"),
    )


class RopeParams(Structure):
    _fields_ = (
        ("positions", c_uint64),
        *fields(Rows, "q k"),
        ("rotation", Rotation),
        *fields(c_int32, "q_heads k_heads"),
    )


class MergeParams(Structure):
    _fields_ = fields(c_uint64, "outs lses out lse") + fields(c_int32, "parts rows dim")
