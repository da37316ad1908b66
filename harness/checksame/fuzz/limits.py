"""What a campaign may draw: how large, and which specialisations."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from checksame.backends import Contract
from checksame.errors import ChecksameError
from checksame.problem.case import FEATURE_NAMES, OPTION_NAMES
from checksame.running.pool import WORKER_BYTES
from checksame.spelling import suggestion


@dataclass(frozen=True)
class Limits:
    """The defaults suit a CPU."""

    keys: int = 8500  # of a request
    queries: int = 300
    requests: int = 300
    page_size: int = 256
    flops: float = 3e8  # of a case
    elements: int = 2**20  # in its K; a quarter as many in its q
    skipped_elements: int = 2**23  # of a pool, below its first page: so few that a kernel may copy them
    vast_bytes: int = 0  # for pools whose first page lies past 2^31 elements
    vast_one_in: int = 25

    @classmethod
    def on(cls, device_type: str, free_bytes: int = 0, jobs: int = 1) -> "Limits":
        """Memory enters in coarse steps, so that a seed draws the same cases from run to run."""
        cpu = device_type == "cpu"  # where untouched pages cost only addresses
        beside_others = free_bytes - (jobs - 1) * WORKER_BYTES  # vast pools take turns
        room = free_bytes * 0.75 if cpu else min(free_bytes / 4, beside_others / 2)
        vast = next((size for size in (9 << 30, 5 << 30) if size <= room), 0)
        return cls(vast_bytes=vast) if cpu else cls(131072, 1100, 700, 1024, 2e10, 2**25, 2**27, vast, 60)


@dataclass(frozen=True)
class Scope:
    """Narrows what backends declare, since each specialisation may cost a compile. Empty means no limit."""

    dtypes: Collection[str] = ()
    head_dims: Collection[tuple[int, int]] = ()
    page_sizes: Collection[int] = ()
    options: Collection[str] | None = None  # of OPTION_NAMES; the others are never drawn
    without: Collection[str] = ()  # of FEATURE_NAMES
    options_at_once: int = 2

    def __post_init__(self) -> None:
        for names, known, what in (
            (self.options or (), OPTION_NAMES, "option"),
            (self.without, FEATURE_NAMES, "feature"),
        ):
            for name in names:
                if name not in known:
                    raise ChecksameError(f"there is no {what} {name!r}{suggestion(name, known)}")

    def narrow(self, contract: Contract) -> Contract:
        changes: dict[str, Any] = dict.fromkeys(self.without, False)
        if self.options is not None:
            changes |= {name: False for name in OPTION_NAMES if name not in self.options}
        if self.dtypes:
            wanted = Contract(dtypes=self.dtypes).dtypes
            changes["dtypes"] = [dtype for dtype in contract.dtypes if dtype in wanted]
        if self.head_dims:
            changes["head_dims"] = [pair for pair in contract.dim_pairs if pair in self.head_dims]
        if self.page_sizes:
            changes["page_sizes"] = [size for size in self.page_sizes if contract.serves_page_size(size)]
        return replace(contract, **changes)
