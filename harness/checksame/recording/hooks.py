"""Hooks on a module and its submodules. They turn each input and output into named tensors."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from checksame.dumps import names

# Takes a name, a tensor, its layer and whether it is the whole model's. Returns the tensor to go on with.
Keep = Callable[[str, Tensor, int | None, bool], Tensor]
_MOST_NESTING = 4


def layer_of(path: str) -> int | None:
    """Read the layer from a module's path: the number after "layers" or the like, or the first number."""
    number = next((int(part) for part in path.split(".") if part.isdecimal()), None)
    layer = names.key_of(path).layer
    return number if layer is None else layer


def attach(
    model: nn.Module, keep: Keep, begin_step: Callable[[], None], inputs: bool, stack: ExitStack
) -> None:
    """Hook the model and its submodules until `stack` closes. The model's own inputs are always kept."""
    places: dict[nn.Module, dict[int | None, str]] = defaultdict(dict)  # each module's path in each layer
    for path, module in model.named_modules(remove_duplicate=False):
        places[module].setdefault(layer_of(path), path)
    running: int | None = None  # the layer whose module finished last

    def place(own: dict[int | None, str]) -> tuple[int | None, str]:
        """Return the layer and the path under which to record a module.

        A module that layers share, such as vLLM's rotary embedding, is assigned to the running layer.
        """
        return (running, own[running]) if running in own else next(iter(own.items()))

    def before(paths: dict, _module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        layer, path = place(paths)
        for name, tensor in (*_tensors("input", args), *_tensors("", kwargs)):
            keep(f"{path}.{name}" if path else name, tensor, layer, not path)

    def after(paths: dict, _module: nn.Module, _args: tuple, output: Any) -> Any:
        nonlocal running
        (running, path), replaced = place(paths), {}
        for name, tensor in _tensors(path or ("" if isinstance(output, Mapping) else "output"), output):
            if (new := keep(name, tensor, running, not path)) is not tensor:
                replaced[id(tensor)] = new
        return tree_map_only(Tensor, lambda old: replaced.get(id(old), old), output) if replaced else None

    stack.enter_context(model.register_forward_pre_hook(lambda *_: begin_step()))
    for module, paths in places.items():
        if inputs or module is model:
            stack.enter_context(module.register_forward_pre_hook(partial(before, paths), with_kwargs=True))
        stack.enter_context(module.register_forward_hook(partial(after, paths)))


def _tensors(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Name the tensors in a value.

    A tuple's first item takes the bare name, so that `(out, None)` pairs with `out`.
    """
    if isinstance(value, Tensor):
        yield name, value
    if depth == _MOST_NESTING:
        return
    children: list[tuple[Any, Any]] = []
    if isinstance(value, Mapping):
        children = list(value.items())
    elif isinstance(value, tuple | list):
        children = [(at or "", item) for at, item in enumerate(value)]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        children = [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    for part, child in children:
        yield from _tensors(".".join(filter(None, (name, str(part)))), child, depth + 1)
