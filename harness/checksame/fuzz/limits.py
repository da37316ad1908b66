"""What a campaign may draw: how large, and which specialisations."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from checksame.backends import Contract
from checksame.errors import ChecksameError
from checksame.models import Layer
from checksame.problem import Case, Request
from checksame.problem.case import FEATURE_NAMES, OPTION_NAMES
from checksame.running.pool import WORKER_BYTES
from checksame.spelling import suggestion


@dataclass(frozen=True)
class Limits:
    """How large a drawn case may be. The defaults suit a CPU."""

    keys: int = 8500  # of a request
    queries: int = 300
    requests: int = 300
    page_size: int = 256
    flops: float = 3e8  # of a case
    elements: int = 2**20  # in its K; a quarter as many in its q
    skipped_elements: int = 2**23  # of a pool, below its first page: so few that a kernel may copy them
    vast_bytes: int = 0  # for pools whose first page lies past 2^31 elements
    vast_one_in: int = 25
    # Only giant cases go past these, up to `keys` and `queries`. They must fit in `giant_bytes`.
    usual_keys: int = 131072
    usual_queries: int = 1100
    giant_bytes: int = 0

    @classmethod
    def on(cls, device_type: str, free_bytes: int = 0, jobs: int = 1) -> "Limits":
        """Return the limits for a device. Memory enters in coarse steps,
        so that a seed draws the same cases from run to run."""
        cpu = device_type == "cpu"  # where untouched pages cost only addresses
        beside_others = free_bytes - (jobs - 1) * WORKER_BYTES  # vast pools take turns
        room = free_bytes * 0.75 if cpu else min(free_bytes / 4, beside_others / 2)
        vast = next((size for size in (9 << 30, 5 << 30) if size <= room), 0)
        room = free_bytes / 2 if cpu else min(free_bytes / 2, beside_others)
        giant = next((size << 30 for size in (36, 24, 12, 6, 3) if size << 30 <= room), 0)
        if cpu:
            return cls(vast_bytes=vast, usual_keys=cls.keys, usual_queries=cls.queries, giant_bytes=giant)
        return cls(2**22 + 4096, 2**16 + 256, 700, 1024, 2e10, 2**25, 2**27, vast, 60, giant_bytes=giant)

    def up_to(self, keys: int | None, queries: int | None) -> "Limits":
        """Return these limits with other maxima for a request, where given."""
        keys = keys or max(self.keys, queries or 0)
        return replace(self, keys=keys, queries=min(queries or self.queries, keys))

    @cached_property
    def usual(self) -> "Limits":
        """The limits of all cases but giant ones."""
        keys, queries = min(self.keys, self.usual_keys), min(self.queries, self.usual_queries)
        return replace(self, keys=keys, queries=queries)


@dataclass(frozen=True)
class Scope:
    """Narrows what backends declare, since each specialisation may cost a compile. Empty means no limit."""

    dtypes: Collection[str] = ()
    head_dims: Collection[tuple[int, int]] = ()
    page_sizes: Collection[int] = ()
    options: Collection[str] | None = None  # of OPTION_NAMES; the others are never drawn
    without: Collection[str] = ()  # of FEATURE_NAMES
    options_at_once: int = 2
    heads: Sequence[tuple[int, int]] = ()  # query and KV heads
    fixed: Mapping[str, Sequence[Any]] = field(
        default_factory=dict, hash=False
    )  # case keys, and their values
    layers: Sequence[Layer] = ()  # of a model; every case then has the settings of one of them

    def __post_init__(self) -> None:
        for names, known, what in (
            (self.options or (), OPTION_NAMES, "option"),
            (self.without, FEATURE_NAMES, "feature"),
        ):
            for name in names:
                if name not in known:
                    raise ChecksameError(f"there is no {what} {name!r}{suggestion(name, known)}")
        for q_heads, kv_heads in self.heads:
            if q_heads % kv_heads:
                raise ChecksameError(f"{q_heads} query heads cannot share {kv_heads} KV heads")
        for layer in self.layers:  # the harness cannot express every model
            layer.case([Request(1, 1)])

    def narrow(self, contract: Contract) -> Contract:
        changes: dict[str, Any] = dict.fromkeys(self.without, False)
        if self.options is not None:
            changes |= {name: False for name in OPTION_NAMES if name not in self.options}
        for names in contract.required:  # without any of these it would serve nothing
            if all(name in changes for name in names):
                changes = {
                    name: off for name, off in changes.items() if name not in names or name in self.without
                }
        changes["mla_options"] = [name for name in contract.mla_options if name not in changes]
        if self.dtypes:
            wanted = Contract(dtypes=self.dtypes).dtypes
            changes["dtypes"] = [dtype for dtype in contract.dtypes if dtype in wanted]
        if self.head_dims:
            changes["head_dims"] = [pair for pair in contract.dim_pairs if pair in self.head_dims]
        if self.page_sizes:
            changes["page_sizes"] = [size for size in self.page_sizes if contract.serves_page_size(size)]
        return replace(contract, **changes)

    def holds(self, case: Case) -> bool:
        """Return whether the scope allows the case's head counts and settings. `narrow` applies the rest."""

        def of(layer: Layer) -> bool:
            plain = layer.case([Request(1, 1)])
            return all(getattr(case, key) == getattr(plain, key) for key in layer.settings)

        heads = not self.heads or (case.q_heads, case.kv_heads) in self.heads
        fixed = all(getattr(case, key) in values for key, values in self.fixed.items())
        return heads and fixed and (not self.layers or any(map(of, self.layers)))
