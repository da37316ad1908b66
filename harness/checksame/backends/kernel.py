"""A loaded backend: one way to call functions and classes alike."""

import inspect
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from checksame.backends.failures import CaseTooLarge, build_failure, is_too_large
from checksame.backends.loading import summarise
from checksame.backends.protocol import Capacity, Contract, Unavailable, Unsupported
from checksame.backends.triton_interpreter import correct_triton_interpreter
from checksame.errors import ChecksameError
from checksame.problem import Batch, Case
from checksame.problem.cache import allocate
from checksame.problem.memory import is_out_of_memory, no_copy_of_the_pool

_STEPS = ("plan", "run", "append", "capture", "step_metadata", "step_rope", "merge_parts")
_GUARD_ROWS = 4
_FLOATS = (
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
)


class KernelError(Exception):
    """The kernel raised, or returned something that is no attention output."""


@dataclass(frozen=True)
class Output:
    out: Tensor
    lse: Tensor | None
    guards: Tensor | None = None  # [2, elements]: before and after the buffer `out`; NaN unless written to
    buffer: Tensor | None = None  # what the kernel got as `out=`, if it returned another tensor


def accepted_keywords(call: Callable[..., Any]) -> frozenset[str]:
    """Return the names of a function's parameters. **kwargs does not promise to use a buffer."""
    try:
        return frozenset(inspect.signature(call).parameters)
    except (TypeError, ValueError):  # some extension functions have no signature
        return frozenset()


class Backend:
    def __init__(self, name: str, kernel: Any, device: torch.device) -> None:
        """Wrap `kernel`, which is a function or an object with `run`, and read its contract."""
        self.name, self.kernel, self.device = name, kernel, device
        self.contract: Contract = getattr(kernel, "contract", None) or Contract()
        if not isinstance(self.contract, Contract):
            raise ChecksameError(f"the contract of {name} is no Contract; use @checksame.backend(...)")
        if self.contract.declines:
            self.contract = replace(self.contract, declines=partial(_reason, name, self.contract.declines))
        self.version = str(getattr(kernel, "version", ""))
        self._calls = {step: getattr(kernel, step) for step in _STEPS if hasattr(kernel, step)}
        if "run" not in self._calls and callable(kernel):
            self._calls["run"] = kernel
        if not callable(self._calls.get("run", self._calls.get("append"))):
            raise ChecksameError(f"{name} is neither a function nor a class with a run method, or an append")
        if "run" not in self._calls and (others := sorted(self._calls.keys() & {"plan", "capture"})):
            raise ChecksameError(f"{name} has {others[0]} but no run method")
        self._keywords = {step: accepted_keywords(call) for step, call in self._calls.items()}
        # Told when a call into the kernel begins, and with None when it ends.
        self.on_call: Callable[[str | None], None] = lambda step: None
        self.call_seconds = 0.0  # spent in all such calls so far, without the waits for the GPU after them

    def has(self, step: str) -> bool:
        return step in self._calls

    def accepts(self, keyword: str) -> bool:
        return any(keyword in keywords for keywords in self._keywords.values())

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

    def call(self, step: str, batch: Batch) -> Any:
        """Call one of the backend's optional methods, such as `append`."""
        if not self.has(step):
            raise Unsupported(f"has no {step}")
        return self._call(step, batch)

    def merge_parts(self, batch: Batch, outs: Tensor, lses: Tensor) -> Output:
        form = _OutputForm(batch)
        return form.read(self._call("merge_parts", batch, outs, lses))

    def run(self, batch: Batch) -> Output:
        form = _OutputForm(batch)
        if "out" not in self._keywords["run"]:
            return form.read(self._call("run", batch))
        out, guards = _guarded_output(batch)
        return form.read(self._call("run", batch, out=out[:]), out, guards)

    def capture(self, batch: Batch, capacity: Capacity) -> Callable[[Batch], Output]:
        """Capture a graph, and return the function that replays it on a batch."""
        if not self.has("capture"):
            raise Unsupported("has no capture")
        replay = self._call("capture", batch, capacity)
        if not callable(replay):
            raise KernelError(f"capture returned {type(replay).__name__}, not a function that replays")
        return lambda later: _OutputForm(later).read(self._watched("replay", later, lambda: replay(later)))

    def launch(self, batch: Batch, out: Tensor) -> Any:
        """Run the kernel and nothing else, for timing and graph capture: no filling, checking or waiting."""
        return self._invoke("run", batch, **({"out": out} if "out" in self._keywords["run"] else {}))

    def _invoke(self, step: str, *arguments: Any, **buffers: Tensor) -> Any:
        if "workspace" in self._keywords[step]:
            buffers["workspace"] = self.workspace
        return self._calls[step](*arguments, **buffers)

    def _call(self, step: str, batch: Batch, *more: Any, **buffers: Tensor) -> Any:
        return self._watched(step, batch, lambda: self._invoke(step, batch, *more, **buffers))

    def _watched(self, step: str, batch: Batch, call: Callable[[], Any]) -> Any:
        case = batch.case
        self.on_call(step)
        correct_triton_interpreter()
        start, end = time.monotonic(), 0.0
        try:
            with torch.no_grad(), no_copy_of_the_pool(case, self.device):
                result = call()
            end = time.monotonic()
            if step != "plan" and self.device.type == "cuda":  # so that a fault is laid at this kernel's door
                torch.cuda.synchronize(self.device)
        except (Unsupported, Unavailable, KeyboardInterrupt):
            raise
        except BaseException as error:
            if type(error).__name__ == "Skipped":  # from pytest.skip or pytest.importorskip
                raise Unsupported(str(error)) from error
            if is_out_of_memory(error) and is_too_large(case, self.device, error):
                raise CaseTooLarge("ran out of memory") from None
            if reason := build_failure(error):
                raise Unavailable(reason) from error
            raise KernelError(f"{step} raised {summarise(error)}") from error
        finally:
            self.call_seconds += (end or time.monotonic()) - start
            self.on_call(None)
        return result


def _reason(name: str, declines: Callable[[Case], str | None], case: Case) -> str | None:
    """Call a contract's `declines`. It is the user's code, so an exception from it is no internal error."""
    try:
        reason = declines(case)
    except Unsupported as error:
        reason = str(error) or "declined"
    except Exception as error:
        raise ChecksameError(f"the `declines` of {name} raised {summarise(error)}") from error
    return reason if isinstance(reason, str) or not reason else "its `declines` returned true"


def _guarded_output(batch: Batch) -> tuple[Tensor, Tensor]:
    """Allocate `out=` between guard bands, all NaN, to show unwritten output and stray writes."""
    size = math.prod(batch.out_shape)
    guard = -(-_GUARD_ROWS * batch.q_heads * batch.v_dim // 256) * 256  # keeps an allocation's alignment
    whole = allocate(batch.case, (size + 2 * guard,), batch.out_dtype, batch.device).fill_(math.nan)
    return whole[guard:-guard].view(batch.out_shape), whole.as_strided((2, guard), (guard + size, 1))


class _OutputForm:
    """The shape and device that a result must have, noted before the kernel can change the batch."""

    def __init__(self, batch: Batch) -> None:
        self._shape, self._device = batch.out_shape, batch.device
        self._queries = batch.case.total_queries

    def read(self, result: Any, given: Tensor | None = None, guards: Tensor | None = None) -> Output:
        """Turn what a kernel returned into an Output. `given` is the buffer that it got as `out=`."""
        out, lse = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
        out = real_rows("output", given if out is None else out, self._shape, self._queries, self._device)
        lse = None if lse is None else real_rows("LSE", lse, self._shape[:2], self._queries, self._device)
        if given is not None and _memory_of(out) == _memory_of(given):
            given = None
        return Output(out, lse, guards, None if given is None else given[: self._queries])


def _memory_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.stride(), tensor.dtype


def real_rows(what: str, value: Any, shape: Sequence[int], queries: int, device: torch.device) -> Tensor:
    """Like `readable`, but drop the rows of a padded q. A kernel may leave those out of its result."""
    if isinstance(value, Tensor) and not value.is_nested and value.shape[:1] == (queries,):
        shape = (queries, *shape[1:])
    return readable(what, value, shape, device)[:queries]


def readable(what: str, value: Any, shape: Sequence[int], device: torch.device) -> Tensor:
    """Return a result as a plain tensor on `device`, or raise a KernelError that says what it is instead."""
    if not isinstance(value, Tensor):
        raise KernelError(f"the {what} is {type(value).__name__}, not a tensor")
    if value.is_nested or value.layout != torch.strided:
        raise KernelError(
            f"the {what} is a {'nested' if value.is_nested else value.layout} tensor, not a dense one"
        )
    if list(value.shape) != list(shape):
        axes = ", ".join(("queries", "q_heads", "v_dim")[: len(shape)])
        raise KernelError(f"the {what} has shape {list(value.shape)}, expected [{axes}] = {list(shape)}")
    if value.dtype not in _FLOATS:
        raise KernelError(f"the {what} has dtype {value.dtype}, not a floating-point one of 8 to 64 bits")
    try:
        if type(value) is not Tensor:  # a subclass may hold no data, or redefine the judge's arithmetic
            plain = torch.full(tuple(shape), math.nan, device=device).to(value.dtype)
            plain.copy_(value.detach())
            value = plain
        if value.is_meta or (value.numel() and not value.untyped_storage().nbytes()):
            raise KernelError(f"the {what} is a tensor without data, on the device {value.device}")
        # as_strided raises if the storage has been shrunk under the tensor.
        return value.detach().as_strided(value.shape, value.stride()).to(device)
    except Exception as error:
        if isinstance(error, KernelError) or is_out_of_memory(error):
            raise
        raise KernelError(f"the {what} cannot be read: {summarise(error)}") from error
