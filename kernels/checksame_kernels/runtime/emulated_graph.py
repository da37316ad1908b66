"""A CPU's stand-in for a CUDA graph."""

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Step = Callable[[], object]

# The steps of the graph that is being captured, if there is one.
recording: ContextVar[list[Step] | None] = ContextVar("recording", default=None)


class EmulatedGraph:
    """Records the kernel launches inside `with` instead of running them; `replay` then runs them.

    Like a real graph it keeps only addresses, so the caller keeps the wrapper and all tensors alive.
    With `torch_ops` it records torch's operators too, so that it can hold a model's whole step.
    """

    def __init__(self, *, torch_ops: bool = False) -> None:
        self._steps: list[Step] = []
        self._torch_ops = torch_ops

    def __enter__(self) -> "EmulatedGraph":
        self._capture = ExitStack()
        self._capture.callback(recording.reset, recording.set(self._steps))
        if self._torch_ops:
            self._capture.enter_context(_OperatorRecorder(self._steps))
        return self

    def __exit__(self, *_: object) -> None:
        self._capture.close()

    @torch.no_grad()
    def replay(self) -> None:
        for step in self._steps:
            step()


class _OperatorRecorder(TorchDispatchMode):
    """Records each operator so that a replay writes its results to the tensors that the capture returned."""

    def __init__(self, steps: list[Step]) -> None:
        super().__init__()
        self._steps = steps

    def __torch_dispatch__(self, operator: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        call = partial(operator, *arguments, **(keywords or {}))
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return call()
        if operator._schema.is_mutable:  # a capture must leave existing tensors as they are
            self._steps.append(call)
            return _written_arguments(operator, arguments, keywords or {})
        results = call()
        self._steps.append(partial(_repeat_into, results, call))
        return results


def _written_arguments(operator: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Returns the tensors that an in-place or `out=` operator writes to, as its result would hold them."""
    formal = operator._schema.arguments
    given = dict(zip((each.name for each in formal), arguments, strict=False)) | keywords
    written = [given.get(each.name) for each in formal if each.alias_info and each.alias_info.is_write]
    returned = tuple(written[: len(operator._schema.returns)])
    return returned[0] if len(returned) == 1 else returned or None


def _repeat_into(results: Any, call: Step) -> None:
    for kept, fresh in zip(tree_leaves(results), tree_leaves(call()), strict=True):
        if isinstance(kept, torch.Tensor):
            kept.copy_(fresh)
