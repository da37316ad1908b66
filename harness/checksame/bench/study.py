"""The study decode-as-prefill: its shapes, and the padding and loads of each backend's query tile."""

from dataclasses import dataclass, field, replace

from checksame.bench.results import Decode

NAME = "decode-as-prefill"


@dataclass(frozen=True)
class Tile:
    """A backend's query tile in decode."""

    unit: str  # what multiplies: "CUDA cores", "mma.sync" or "wgmma"
    rows: int | None  # None: as many as the group has heads
    packs_heads: bool = True  # a group's heads share a tile; otherwise each has its own
    fp8_rows: int | None = None  # on an fp8 cache, if that differs

    def tiles(self, group: int) -> int:
        """Return the number of tiles for one request and KV head. Each loads all of that head's K and V."""
        return -(-group // (self.rows or group)) if self.packs_heads else group

    def padding(self, group: int, cache: str = "bf16") -> float:
        """Return the share of the tiles' rows that hold no query."""
        rows = self.fp8_rows if cache == "fp8" and self.fp8_rows else self.rows
        return 1 - group / (self.tiles(group) * (rows or group))

    def loaded_bytes(self, shape: Decode) -> int:
        """Return the bytes that all tiles load, counting repeats, which may hit in L2."""
        return self.tiles(shape.group) * shape.kv_bytes + shape.row_bytes


# At head dim 128 and groups of up to 16. docs/decode-as-prefill.md gives the sources.
TILES = {
    "flashinfer-decode": Tile("CUDA cores", None),
    "checksame-sm80": Tile("mma.sync", 16),
    "flashinfer-fa2": Tile("mma.sync", 16),
    "flashinfer-decode-tc": Tile("mma.sync", 16),
    "checksame-sm90": Tile("wgmma", 64, fp8_rows=128),
    "flashinfer-fa3": Tile("wgmma", 128, packs_heads=False),
    "flash-attn-vllm-fa3": Tile("wgmma", 64),
}


@dataclass(frozen=True)
class Study:
    """A base shape, and the values over which each of its fields is swept, one field at a time."""

    base: Decode
    axes: dict[str, tuple[int | str, ...]]
    tiles: dict[str, Tile] = field(default_factory=TILES.copy)

    def along(self, axis: str) -> dict[int | str, Decode]:
        return {value: replace(self.base, **{axis: value}) for value in self.axes[axis]}  # type: ignore[arg-type]

    def shapes(self) -> tuple[Decode, ...]:
        return tuple(dict.fromkeys(shape for axis in self.axes for shape in self.along(axis).values()))


FULL = Study(
    Decode(group=4, keys=2048, batch=32, page_size=16, cache="bf16", kv_heads=8),
    {
        "group": (1, 2, 4, 6, 8, 12, 16),
        "keys": (128, 512, 2048, 8192, 32768),
        "batch": (1, 4, 16, 32, 128),
        "page_size": (1, 16, 64, 256),
        "cache": ("bf16", "fp8"),
    },
)
# For trying the command on a CPU.
SMALL = Study(
    replace(FULL.base, keys=128, batch=2, kv_heads=1),
    {**FULL.axes, "group": (1, 4, 16), "keys": (32, 128), "batch": (1, 2), "page_size": (16, 64)},
)
