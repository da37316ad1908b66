"""The structs of csrc/common/params.h, sm90/params.h, topk/params.h and launcher/recipe.h.

The launcher's build checks each against its header, field by field; see `layout_checks`.
"""

from collections.abc import Iterable, Iterator, Mapping
from ctypes import Structure, c_char, c_double, c_float, c_int32, c_int64, c_uint8, c_uint32, c_uint64, sizeof
from typing import Any


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


def layout_checks(structs: Iterable[type[Structure]], constants: Mapping[str, int]) -> Iterator[str]:
    """Yields C++ assertions that the structs and constants of these names are as Python declares them."""
    yield "#include <stddef.h>\n#include <type_traits>"
    for expression, value in constants.items():
        yield f'static_assert({expression} == {value}, "Python has another {expression}");'
    for struct in structs:
        name = struct.__name__
        padded = f"({sizeof(struct)} + alignof({name}) - 1) / alignof({name}) * alignof({name})"
        yield f'static_assert(sizeof({name}) == {padded}, "Python has another size of {name}");'
        for field, kind, *_ in struct._fields_:
            member, is_float = f"{name}::{field}", int(kind in (c_float, c_double))
            yield (
                f"static_assert(offsetof({name}, {field}) == {getattr(struct, field).offset} && "
                f"sizeof({member}) == {sizeof(kind)} && "
                f'std::is_floating_point_v<decltype({member})> == {is_float}, "Python has another {member}");'
            )


class Rows(Structure):
    _fields_ = (("data", c_uint64), *fields(c_int64, "token_stride head_stride"))


class Pool(Structure):
    _fields_ = (("data", c_uint64), *fields(c_int64, "page_stride slot_stride head_stride"))


class Divisor(Structure):
    _fields_ = fields(c_uint32, "value multiplier shift")

    @classmethod
    def of(cls, value: int) -> "Divisor":
        """Returns the multiplier and shift with which a kernel divides by `value`."""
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


class MapAxis(Structure):
    _fields_ = fields(c_int64, "size stride box")


class TensorMap(Structure):
    _fields_ = (
        *fields(c_int64, "address channels"),
        ("axes", MapAxis * 4),
        *fields(c_int64, "axis_count spare_address"),
    )


class MapUnits(Structure):
    _fields_ = fields(c_int32, "head_channels page_units head_units")


class HopperParams(Structure):
    _fields_ = (
        *fields(TensorMap, "k v q q_pe"),
        ("attention", AttentionParams),
        *fields(c_int32, "log2_box_keys block_rows"),
        *fields(MapUnits, "k_units v_units"),
    )


class AppendParams(Structure):
    _fields_ = (
        ("places", c_uint64),
        *fields(Rows, "k v"),
        *fields(Pool, "k_pool v_pool"),
        *fields(c_int32, "heads k_dim v_dim fp8_cache"),
        *fields(c_float, "k_scale v_scale"),
        *fields(c_int32, "slot_bytes page_size"),
        *fields(c_int64, "slot_stride pool_slots"),
    )


class RopeParams(Structure):
    _fields_ = (
        ("positions", c_uint64),
        *fields(Rows, "q k"),
        ("rotation", Rotation),
        *fields(c_int32, "q_heads k_heads"),
        ("position_stride", c_int64),
    )


class MergeParams(Structure):
    _fields_ = fields(c_uint64, "outs lses out lse") + fields(c_int32, "parts rows dim")


class KeyLists(Structure):
    _fields_ = (
        *fields(Pool, "rows scales"),
        *fields(c_uint64, "indices lens"),
        *fields(c_int64, "indices_stride lens_stride"),
        ("top_k", c_int32),
        ("slots", c_uint32),
        ("page_size", Divisor),
    )


class TopkParams(Structure):
    _fields_ = (
        ("attention", AttentionParams),
        ("lists", KeyLists * 2),
        *fields(Divisor, "head_tiles splits"),
        *fields(c_int32, "tile_rows tickets"),
    )


class PackParams(Structure):
    _fields_ = (
        ("slot_mapping", c_uint64),
        *fields(Rows, "ckv k_pe"),
        *fields(Pool, "rows scales"),
        *fields(c_int32, "slot_bytes page_size"),
        *fields(c_int64, "slot_stride pool_slots"),
    )


class Binding(Structure):
    _fields_ = fields(c_int32, "offset bytes argument")


class Recipe(Structure):
    _fields_ = (
        *fields(c_uint64, "function context"),
        *fields(c_int32, "device threads shared_bytes overlapping blocks_argument"),
        *fields(c_int32, "binding_count map_count params_bytes"),
        ("bindings", Binding * 40),
        ("map_offsets", c_int32 * 4),
        ("name", c_char * 32),
        ("params", c_uint8 * 1024),
    )


STRUCTS = (
    *(Rows, Pool, Divisor, Paging, Rotation, AttentionParams, AppendParams, RopeParams, MergeParams),
    *(MapAxis, TensorMap, MapUnits, HopperParams, KeyLists, TopkParams, PackParams, Binding, Recipe),
)
