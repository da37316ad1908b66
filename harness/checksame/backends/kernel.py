"""A loaded backend: one way to call functions and classes alike."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from checksame.backends.loading import summarise
from checksame.backends.protocol import Contract, Unavailable, Unsupported
from checksame.errors import ChecksameError
from checksame.problem import Batch


class KernelError(Exception):
    """The kernel raised, or returned something that is no attention output."""


@dataclass(frozen=True)
class Output:
    out: Tensor
    lse: Tensor | None


def accepted_keywords(call: Callable[..., Any]) -> frozenset[str]:
    """Named parameters only: **kwargs does not promise to use a buffer."""
    try:
        return frozenset(inspect.signature(call).parameters)
    except (TypeError, ValueError):  # some extension functions have no signature
        return frozenset()


class Backend:
    def __init__(self, name: str, kernel: Any, device: torch.device) -> None:
        """`kernel` is a function, or an object with `run`."""
        self.name, self.device = name, device
        self.contract: Contract = getattr(kernel, "contract", None) or Contract()
        if not isinstance(self.contract, Contract):
            raise ChecksameError(f"the contract of {name} is no Contract; use @checksame.backend(...)")
        self.version = str(getattr(kernel, "version", ""))
        self._calls = {
            step: getattr(kernel, step) for step in ("plan", "run", "append") if hasattr(kernel, step)
        }
        self._calls.setdefault("run", kernel)
        if not callable(self._calls["run"]):
            raise ChecksameError(f"{name} is neither a function nor a class with a run method")
        self._keywords = {step: accepted_keywords(call) for step, call in self._calls.items()}

    def has(self, step: str) -> bool:
        return step in self._calls

    @cached_property
    def workspace(self) -> Tensor:
        return torch.zeros(self.contract.workspace_bytes, dtype=torch.uint8, device=self.device)

    def plan(self, batch: Batch) -> None:
        if self.has("plan"):
            self._call("plan", batch)

    def append(self, batch: Batch) -> None:
        if not self.has("append"):
            raise Unsupported("has no append")
        self._call("append", batch)

    def run(self, batch: Batch) -> Output:
        buffers = {}
        if "out" in self._keywords["run"]:  # NaN shows what the kernel leaves unwritten
            buffers["out"] = torch.full(batch.out_shape, math.nan, device=batch.device).to(batch.out_dtype)
        result = self._call("run", batch, **buffers)
        out, lse = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
        out = _tensor("output", buffers.get("out") if out is None else out, batch.out_shape, batch)
        return Output(out, None if lse is None else _tensor("LSE", lse, batch.out_shape[:2], batch))

    def launch(self, batch: Batch, out: Tensor) -> Any:
        """The bare run, for timing and graph capture: it fills nothing, checks nothing and does not wait."""
        return self._invoke("run", batch, **({"out": out} if "out" in self._keywords["run"] else {}))

    def _invoke(self, step: str, batch: Batch, **buffers: Tensor) -> Any:
        if "workspace" in self._keywords[step]:
            buffers["workspace"] = self.workspace
        return self._calls[step](batch, **buffers)

    def _call(self, step: str, batch: Batch, **buffers: Tensor) -> Any:
        try:
            with torch.no_grad():
                result = self._invoke(step, batch, **buffers)
            if step != "plan" and self.device.type == "cuda":  # so that a fault is laid at this kernel's door
                torch.cuda.synchronize(self.device)
        except (Unsupported, Unavailable):
            raise
        except (Exception, SystemExit) as error:
            raise KernelError(f"{step} raised {summarise(error)}") from error
        return result


def _tensor(what: str, value: Any, shape: tuple[int, ...], batch: Batch) -> Tensor:
    if not isinstance(value, Tensor):
        raise KernelError(f"the {what} is {type(value).__name__}, not a tensor")
    if value.shape != shape:
        axes = ", ".join(("queries", "q_heads", "v_dim")[: len(shape)])
        raise KernelError(f"the {what} has shape {list(value.shape)}, expected [{axes}] = {list(shape)}")
    if not value.is_floating_point():
        raise KernelError(f"the {what} has dtype {value.dtype}, not a floating-point one")
    return value.detach().to(batch.device)
