"""The Hopper kernels of csrc/sm90: which problems they serve, their tiles, and their launch."""

import math
from dataclasses import dataclass

from checksame_kernels.families import tensor_maps
from checksame_kernels.families.settings import MLA_LATENT_DIM, MLA_ROPE_DIM, Operands, Settings
from checksame_kernels.families.variants import MEMORY_RATE, Costs, Family, Order, Run, Variant
from checksame_kernels.runtime.arguments import ELEMENT_NAMES, FP8
from checksame_kernels.runtime.build import HOST, Specialisation
from checksame_kernels.runtime.chips import HOPPER, Chip
from checksame_kernels.runtime.launch import Kernel, Launch
from checksame_kernels.runtime.params import HopperParams

_SHARED_BYTES = 227 * 1024
_MIN_BOX_KEYS = 8  # a bulk copy must cover whole periods of the swizzle
_MLA_ROWS, _MLA_KEYS, _CONSUMER_ROWS = 64, 64, 64
_MERGE_SLICES = 16
_WGMMA_RATE = 6000.0  # floating-point operations for each multiprocessor and nanosecond, with the softmax
_FP8_RATE = 7500.0
_CONSUMER_RATES = {1: 0.77, 2: 1.0, 3: 1.25}  # multiply prefill's rate, by its number of consumer warpgroups
_WIDENING, _ROTATING = 0.3, 0.7  # what the loader's conversions add to a step's time
_L2_RATE = 2500.0  # bytes a nanosecond


@dataclass(frozen=True, eq=False, kw_only=True)
class HopperVariant(Variant):
    merge: Specialisation
    box_keys: int  # 0: no bulk copies

    def specialisations(self) -> list[Specialisation]:
        return [self.kernel, self.merge]

    def grids(self, tickets: int, has_splits: bool) -> tuple[int, int]:
        return min(tickets, self.workers), min(tickets * _MERGE_SLICES, 5 * self.workers) * has_splits

    def launches(self, kernels: list[Kernel], run: Run) -> list[Launch]:
        """The persistent attention kernel, then the split-KV merge as a programmatic dependent launch."""
        (plain,) = super().launches(kernels, run)
        params = HopperParams(attention=run.params, block_rows=self.rows)
        bindings = {f"attention.{path}": name for path, name in plain.bindings.items()}
        maps = self._set_tensor_maps(params, run)
        for name in maps:  # a map's addresses and size change with what it describes
            followed = {"address": f"{name}.data", "spare_address": "plan"}
            if name.startswith("q"):
                followed["axes.1.size"] = "tokens"
            bindings |= {
                f"{name}.{own}": run.bindings[path] for own, path in followed.items() if run.bindings
            }
        return [
            Launch(kernels[0], params, bindings, "blocks", maps),
            Launch(kernels[1], run.params, plain.bindings, "merge_blocks", overlapping=True),
        ]

    def _set_tensor_maps(self, params: HopperParams, run: Run) -> list[str]:
        """Returns the names of the maps that the kernel uses."""
        settings, operands, maps = run.settings, run.settings.operands, {}
        dims = (MLA_LATENT_DIM, MLA_ROPE_DIM) if operands.mla else (operands.qk_dim, operands.v_dim)
        if operands.fp8_query:  # a map counts pairs of bytes
            dims = (dims[0] // 2, dims[1] // 2)
        pages = (run.pool_pages, settings.page_size, settings.kv_heads)
        for dim, pool, rows in zip(dims, ("k", "v"), ("q", "q_pe"), strict=True):
            if self.box_keys:
                maps[pool], units = tensor_maps.of_pool(getattr(run.params, pool), *pages, dim, self.box_keys)
                setattr(params, f"{pool}_units", units)
                params.log2_box_keys = self.box_keys.bit_length() - 1
            if operands.mla:
                queries = getattr(run.params, rows)
                maps[rows] = tensor_maps.of_queries(queries, run.tokens, settings.q_heads, dim, _MLA_ROWS)
        for name, tensor_map in maps.items():
            tensor_map.spare_address = run.params.plan
            setattr(params, name, tensor_map)
        return list(maps)


def obstacle(settings: Settings, chip: Chip) -> str | None:
    """Why the Hopper kernels cannot serve a plan, or None."""
    operands = settings.operands
    usual_mla = (operands.qk_dim, operands.v_dim) == (MLA_LATENT_DIM + MLA_ROPE_DIM, MLA_LATENT_DIM)
    usual_mla &= operands.fp8_cache == operands.fp8_query
    obstacles = {
        "need a GPU of compute capability 9.0": chip.arch not in (HOPPER, HOST),
        "need a positive sm_scale": not settings.sm_scale > 1e-30,
        "serve no window_right, chunk_size, spans, tree_parents, custom_mask or alibi_slopes": (
            operands.general_masks
        ),
        "serve no fused RoPE on fp8 queries": operands.fp8_query and operands.fused_rope,
        "serve head dims up to 256": not operands.mla and operands.v_dim > 256,
        "serve MLA only with 512 + 64 channels, queries of the cache's dtype, and no window or soft cap": (
            operands.mla and (not usual_mla or settings.window_left >= 0 or settings.logits_soft_cap > 0)
        ),
    }
    return next((f"the sm90 kernels {reason}" for reason, applies in obstacles.items() if applies), None)


def variants_for(settings: Settings, chip: Chip) -> list[Variant]:
    operands = settings.operands
    if operands.mla:
        return [_mla(settings, chip)]
    # At dim 64 the softmax outlasts the products, and a third consumer has registers enough to hide it.
    # At dim 128 a single one spreads a small batch over twice as many multiprocessors.
    plain = not (operands.fp8_cache or operands.fused_rope)
    choices = {64: (2, 3), 128: (1, 2)}.get(operands.qk_dim, (2,)) if plain else (2,)
    return [_prefill(settings, chip, consumers) for consumers in choices]


def _box_keys(settings: Settings, keys: int) -> int:
    box_keys = math.gcd(settings.page_size, keys)
    return box_keys if box_keys >= _MIN_BOX_KEYS and not settings.by_address else 0


def _mla(settings: Settings, chip: Chip) -> Variant:
    operands, heads = settings.operands, settings.q_heads
    producer, box_keys = operands.fp8_query, _box_keys(settings, _MLA_KEYS)
    if producer and box_keys < _MLA_KEYS // 4:  # each of the producer's four warps loads one box
        box_keys = 0
    return HopperVariant(
        kernel=_specialise("sm90/mla.cu", operands, 3 + producer, BULK_COPIES=int(box_keys > 0)),
        merge=_merge_kernel(operands),
        # One bulk copy fetches a tile's queries, so its rows are whole queries, or heads of a single one.
        rows=_MLA_ROWS // heads * heads or _MLA_ROWS,
        keys=_MLA_KEYS,
        workers=chip.multiprocessors,
        costs=_costs(operands, chip, _MLA_ROWS, _MLA_KEYS),
        order=Order.DEALT,
        one_query=heads > _MLA_ROWS,
        box_keys=box_keys,
    )


def _widens(operands: Operands) -> bool:
    return operands.fp8_cache and not operands.fp8_query


def _prefill(settings: Settings, chip: Chip, consumers: int) -> Variant:
    operands = settings.operands
    fp8, rows = operands.fp8_query, _CONSUMER_ROWS * consumers
    # These have no registers for the queries, but the shared memory to load the next item's early.
    query_stages = 2 if consumers == 3 or (fp8 and operands.v_dim <= 128) else 1
    converts = _widens(operands) or operands.fused_rope
    # As many scores as fit in registers beside the output.
    keys = 128 if operands.v_dim <= 128 or fp8 else 64 if converts else 80
    widths = [dim if fp8 else 2 * dim for dim in (operands.qk_dim, operands.v_dim)]  # in bytes
    box_keys = 0 if converts or any(width % 128 for width in widths) else _box_keys(settings, keys)
    qk_bytes, v_bytes = (-(-width // 128) * 128 for width in widths)
    room = _SHARED_BYTES - 2048 - rows * qk_bytes * query_stages
    stages = room // (keys * (qk_bytes + v_bytes + fp8 * operands.v_dim))  # in fp8, V is also held transposed
    loader_registers = 72 if operands.fused_rope else 56 if converts else 40 if consumers == 2 else 32
    kernel = _specialise(
        "sm90/prefill.cu",
        operands,
        consumers + 1,
        QK_DIM=operands.qk_dim,
        V_DIM=operands.v_dim,
        KEYS=keys,
        STAGES=min(stages, 4),
        BULK_COPIES=int(box_keys > 0),
        QUERY_STAGES=query_stages,
        SOFT_CAP=int(settings.logits_soft_cap > 0),
        FP8_CACHE=int(operands.fp8_cache),
        FP8_OUT=int(settings.out_dtype == FP8),
        FUSED_ROPE=int(operands.fused_rope),
        QUERIES_IN_REGISTERS=int(operands.qk_dim <= 128 and not converts and query_stages == 1),
        LOADER_REGISTERS=loader_registers,
    )
    return HopperVariant(
        kernel=kernel,
        merge=_merge_kernel(operands),
        rows=rows,
        keys=keys,
        workers=chip.multiprocessors,
        costs=_costs(operands, chip, rows, keys),
        order=Order.BLENDED,
        box_keys=box_keys,
    )


def _specialise(source: str, operands: Operands, warpgroups: int, **defines: int) -> Specialisation:
    types = (("ELEMENT", ELEMENT_NAMES[operands.dtype]), ("FP8_PRODUCTS", int(operands.fp8_query)))
    return Specialisation(source, 128 * warpgroups, _SHARED_BYTES, (*types, *defines.items()))


def _merge_kernel(operands: Operands) -> Specialisation:
    defines = (
        ("ELEMENT", ELEMENT_NAMES[operands.dtype]),
        ("V_DIM", operands.v_dim),
        ("SLICES", _MERGE_SLICES),
    )
    threads = 192 if operands.v_dim == 192 else 128  # whole rows, at four channels a thread
    return Specialisation("sm90/merge_splits.cu", threads, defines=defines)


def _costs(operands: Operands, chip: Chip, rows: int, keys: int) -> Costs:
    mla = operands.mla  # whose blocks cannot start one item while they finish another
    converting = _WIDENING * _widens(operands) + _ROTATING * operands.fused_rope
    rate = (_FP8_RATE if operands.fp8_query else _WGMMA_RATE) * (
        1 if mla else _CONSUMER_RATES[rows // _CONSUMER_ROWS]
    )
    return Costs(
        launch=1000.0 if mla else 4000.0 + 12000.0 * converting,
        step=(1 + converting) * 2 * rows * keys * (operands.qk_dim + operands.v_dim) / rate,
        step_shared=0.0,
        step_memory=keys * operands.key_bytes / (MEMORY_RATE * chip.multiprocessors),
        item=4700.0 if mla else 2000.0,
        split=700.0 if mla else 200.0,
        merge=1500.0,
        merge_split=100.0,
        merge_spread_row=2 * 4 * operands.v_dim / _L2_RATE,
    )


FAMILY = Family(
    "sm90",
    variants_for,
    obstacle,
    archs=(HOPPER,),
    always_fastest=lambda settings: settings.operands.mla,
)
