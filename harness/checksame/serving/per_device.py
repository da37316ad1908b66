"""One wrapper for each device of a model whose layers are spread over several."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Generic, TypeVar

import torch

_Wrapper = TypeVar("_Wrapper")


class PerDevice(Generic[_Wrapper]):
    """Holds one attention wrapper for each device. `make(device)` builds it at first use."""

    def __init__(self, make: Callable[[torch.device], _Wrapper]) -> None:
        self._make = make
        self._wrappers: dict[torch.device, Any] = {}
        self._pages = 0

    def __getitem__(self, device: torch.device | str) -> _Wrapper:
        device = torch.empty(0, device=device).device  # "cuda" and "cuda:0" may be one device
        if device not in self._wrappers:
            self._wrappers[device] = self._make(device)
            self._widen(self._wrappers[device])
        return self._wrappers[device]

    def __iter__(self) -> Iterator[_Wrapper]:
        return iter(self._wrappers.values())

    def plan_all(self, *args: Any, **settings: Any) -> None:
        """Plan every wrapper. An error is raised only after all were tried, so none keeps a stale plan."""
        errors = []
        for wrapper in self._wrappers.values():
            try:
                wrapper.plan(*args, **settings)
            except ValueError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def grow(self, pages: int) -> None:
        """Raises the page capacity of our wrappers to at least `pages`, and keeps their buffers.

        So a captured graph stays valid. A later plan that its buffers cannot hold raises CapacityError.
        """
        self._pages = max(self._pages, pages)
        for wrapper in self._wrappers.values():
            self._widen(wrapper)

    def _widen(self, wrapper: Any) -> None:
        if (capacity := getattr(wrapper, "capacity", None)) and capacity.pages < self._pages:
            wrapper.capacity = replace(capacity, pages=self._pages)
