"""The records inside a case: its requests, its steps and its serving settings."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from checksame.attention.rotation import Rope
from checksame.basics.tensors import INT32_MAX
from checksame.errors import CaseError, require

_ROUTED = ("checksame", "triton", "flashinfer", "flashinfer-decode", "flashinfer-fa2", "flashmla")


@dataclass(frozen=True)
class Request:
    """One sequence: `queries` new tokens, aligned with the last of its `keys`."""

    queries: int
    keys: int
    id: int = -1  # Names its values; by default its place in the batch. Requests with one id are twins.
    prefix: int = 0  # So many first keys take the values of request `prefix_id`, and share its whole pages.
    prefix_id: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = -1 if name == "id" else 0
            if not least <= value <= INT32_MAX:
                raise CaseError(f"a request's {name} must be 0 to 2^31 - 1, not {value}")
        require(self.prefix <= self.keys, f"a prefix of {self.prefix} is longer than its {self.keys} keys")


def numbered(requests: Iterable[Request]) -> tuple[Request, ...]:
    return tuple(r if r.id >= 0 else replace(r, id=place) for place, r in enumerate(requests))


@dataclass(frozen=True)
class Step:
    """One call of a server. A request keeps its pages from step to step, by its id."""

    requests: tuple[Request, ...]
    graph: bool = False  # the first such step is captured; it and the others are replays
    free: tuple[int, ...] = ()  # ids of the requests whose pages go back to the pool before this step

    def __post_init__(self) -> None:
        object.__setattr__(self, "requests", numbered(self.requests))
        object.__setattr__(self, "free", tuple(self.free))
        require(any(r.queries for r in self.requests), "a step needs a request with a query")


@dataclass(frozen=True)
class Serving:
    """Settings for running a case as a server's first step, with decode steps after it. See docs/flows.md."""

    decode_steps: int = 3
    bias: bool = False  # of the QKV projection
    rope: Rope | None = None  # in place, before the append
    off: tuple[str, ...] = ()  # backends that `routed` must do without

    def __post_init__(self) -> None:
        object.__setattr__(self, "off", tuple(self.off))
        steps = self.decode_steps
        require(0 <= steps <= 4096, f"decode_steps must be 0 to 4096, not {steps}")
        for name in self.off:
            require(name in _ROUTED, f"off may name {', '.join(_ROUTED)}; not {name!r}")
