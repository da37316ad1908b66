"""What a benchmark run measures, and the figures that follow from it. Times are in microseconds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from checksame.models import Layer

Status = Literal["pass", "fail", "unsupported", "unavailable"]


@dataclass(frozen=True)
class Decode:
    """A batch of equal requests with one bf16 query each, and no mask."""

    group: int
    keys: int
    batch: int
    page_size: int
    cache: str  # "bf16" or "fp8"
    kv_heads: int
    head_dim: int = 128

    @property
    def name(self) -> str:
        return f"{self.batch}x{self.keys}-group{self.group}-page{self.page_size}-{self.cache}"

    @property
    def kv_bytes(self) -> int:
        return self.batch * self.keys * self.kv_heads * 2 * self.head_dim * (1 if self.cache == "fp8" else 2)

    @property
    def row_bytes(self) -> int:
        """The size of the queries, which is also that of the output."""
        return self.batch * self.kv_heads * self.group * self.head_dim * 2


@dataclass(frozen=True)
class Job:
    """What to time, and how."""

    # A word is a name or prefix in the grid, a named case or a file. None: the grid.
    shapes: tuple[str | Decode, ...] = ()
    backends: tuple[str, ...] = ()  # none: those of `defaults` that are available
    device: str | None = None
    repeats: int = 30
    timeout: float = 600.0  # seconds for one backend on one shape, compiling aside
    defaults: tuple[str, ...] = ()  # none: ours and the peers
    layers: tuple["Layer", ...] = ()  # of a model, whose own shapes then replace the grid


@dataclass(frozen=True)
class Starting:
    """Announces a measurement, so that a crash or a hang can be put down to its backend."""

    shape: str
    backend: str


@dataclass(frozen=True)
class Work:
    """The FLOPs and the bytes of memory traffic that any kernel needs for a shape."""

    shape: str
    group: str
    flops: int
    bytes: int
    fp8: bool = False  # both operands of the products are fp8, which doubles the tensor cores' rate


@dataclass(frozen=True)
class Machine:
    """The device's limits, measured in the same run as the kernels."""

    device: str
    gb_per_s: float
    tflop_per_s: float
    launch_us: float

    def floor_us(self, work: Work) -> float:
        """Return the roofline time, plus the latency of one launch."""
        tflop_per_s = self.tflop_per_s * (2 if work.fp8 else 1)
        return max(work.bytes / self.gb_per_s / 1e3, work.flops / tflop_per_s / 1e6) + self.launch_us


@dataclass(frozen=True)
class Timing:
    """One backend on one shape. Only an output that passed its check is timed."""

    shape: str
    backend: str
    status: Status
    message: str = ""
    error_share: float | None = None  # of the error bound
    run_us: float | None = None
    plan_us: float | None = None
    graphed: bool = False
    host_us: float | None = None  # the host's time for one eager `run`, without the wait for the device


@dataclass(frozen=True)
class Summary:
    """A backend's speed-ups over the shapes of a group on which both it and a peer were timed."""

    group: str
    backend: str
    shapes: int
    of_shapes: int
    geometric_mean: float
    worst: float
    worst_shape: str


@dataclass
class Benchmark:
    machine: Machine
    versions: dict[str, str]
    works: list[Work] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    unavailable: dict[str, str] = field(default_factory=dict)  # backend: reason
    interrupted: bool = False

    @property
    def verdict(self) -> Literal["pass", "fail", "error"]:
        statuses = {timing.status for timing in self.timings}
        if "fail" in statuses:
            return "fail"
        complete = not self.interrupted and "unavailable" not in statuses
        return "pass" if "pass" in statuses and complete else "error"

    def on(self, work: Work) -> Sequence[Timing]:
        return [timing for timing in self.timings if timing.shape == work.shape]

    def fastest_peer(self, timing: Timing) -> Timing | None:
        """Return the fastest other backend on the shape. Our kernels' variants are not each other's peers."""
        peers = [
            other
            for other in self.timings
            if other.shape == timing.shape and other.run_us and _library(other) != _library(timing)
        ]
        return min(peers, key=lambda other: other.run_us or 0.0, default=None)

    def speedup(self, timing: Timing) -> float | None:
        peer = self.fastest_peer(timing)
        return peer.run_us / timing.run_us if peer and peer.run_us and timing.run_us else None

    def summaries(self) -> list[Summary]:
        summaries = []
        for group in dict.fromkeys(work.group for work in self.works):
            shapes = {work.shape for work in self.works if work.group == group}
            for backend in self.versions:
                own = [t for t in self.timings if t.backend == backend and t.shape in shapes]
                gains = {timing.shape: gain for timing in own if (gain := self.speedup(timing))}
                if gains:
                    mean, worst = geometric_mean(gains.values()), min(gains, key=gains.__getitem__)
                    summaries.append(
                        Summary(group, backend, len(gains), len(shapes), mean, gains[worst], worst)
                    )
        return summaries


# From the measuring process: first a Benchmark without timings, then a Starting and a Timing in turn.
Message = Benchmark | Starting | Timing


def _library(timing: Timing) -> str:
    return "checksame" if timing.backend.startswith("checksame-") else timing.backend
