"""Loads kernels and prepares their launches, on a GPU or emulated.

A call is cheap because it is checked and prepared only once for each layout of its arguments. The launcher's
`describe` gives that layout as a key, a `PreparedCalls` keeps what `prepare` returned for it, and later calls
only pass their tensors' addresses. Where a call only launches, the launcher's `call` does all this.
"""

import ctypes
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from checksame_kernels.runtime import driver
from checksame_kernels.runtime.build import HOST, Build, Specialisation, sources_in_use
from checksame_kernels.runtime.chips import chip_of
from checksame_kernels.runtime.emulated_graph import recording
from checksame_kernels.runtime.launcher import launcher
from checksame_kernels.runtime.params import Binding, Recipe

_MAX_LAYOUTS = 1024  # of one PreparedCalls; a model has one, or with fp8 scales one for each layer

Prepared = TypeVar("Prepared")
Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]


class Kernel(NamedTuple):
    """A loaded kernel."""

    specialisation: Specialisation
    function: int  # a CUfunction, or the address of the emulator's entry point
    context: int  # a CUcontext; 0 for the emulator


class Launch(NamedTuple):
    """The parts of a kernel launch that stay the same from call to call.

    The values of `bindings`, and `blocks`, are names of the call's arguments, which supply the rest.
    """

    kernel: Kernel
    params: ctypes.Structure
    bindings: Mapping[str, str]  # a field of `params`, such as "q.data": the argument that is added to it
    blocks: str  # the size of the grid
    tensor_maps: Sequence[str] = ()  # the fields of `params` to encode for TMA
    overlapping: bool = False  # programmatic dependent launch


class PreparedCalls(dict[Hashable, Prepared]):
    """A cache of prepared launches, keyed by the argument layout that the launcher's `describe` returns."""

    def keep(self, key: Hashable | None, prepared: Prepared) -> Prepared:
        if len(self) >= _MAX_LAYOUTS:
            self.clear()
        if key is not None:
            self[key] = prepared
        return prepared


class PreparedRecipes(PreparedCalls[bytes]):
    """The cache for the launcher's `call`. `checked` takes a call's arguments and returns `recipes`."""

    def __init__(self, checked: Callable[..., bytes]) -> None:
        self._checked = checked

    def __call__(self, key: Hashable | None, arguments: tuple[object, ...]) -> bytes:
        return self.keep(key, self._checked(*arguments))


def load(kernel: Specialisation, device: torch.device) -> Kernel:
    """Returns the kernel, ready to launch. Its first use compiles it, unless it is in the cache."""
    return _load(kernel, device, sources_in_use.get())


def small_launch(
    kernel: Specialisation,
    device: torch.device,
    params: ctypes.Structure,
    bindings: Mapping[str, str],
    blocks: str,
) -> Launch:
    """Describes the launch of a kernel that begins with `await_previous_kernel`.

    From Hopper on that is a programmatic dependent launch, which takes the driver a sixth less time.
    """
    overlapping = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    return Launch(load(kernel, device), params, bindings, blocks, overlapping=overlapping)


def recipes(device: torch.device, arguments: Sequence[str], *launches: Launch) -> bytes:
    """Returns the launches as the launcher reads them. `arguments` names the values that it will be given."""
    return b"".join(bytes(_recipe(launch, arguments, device)) for launch in launches)


def prepare(device: torch.device, arguments: Sequence[str], *launches: Launch) -> Callable[..., None]:
    """Returns a function that launches the kernels in order, on the current stream.

    It takes the named `arguments` by position. Each is a tensor (its address is used), an integer or None.
    """
    return partial(launcher().launch, recipes(device, arguments, *launches))


@cache
def capture_test(device: torch.device) -> Callable[[], bool]:
    """Returns a function that says whether a graph is capturing the device's current stream."""
    if device.type == "cpu":
        return lambda: recording.get() is not None
    torch.cuda.init()
    return partial(launcher().is_capturing, device.index)


def allocator(device: torch.device) -> Allocator:
    """Returns a function of (sizes, strides, dtype) that allocates a tensor, faster than torch.empty."""

    def plain(sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(sizes, strides, dtype=dtype, device=device)

    # What Inductor's code calls.
    direct: Allocator | None = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    if device.type == "cpu" or direct is None:
        return plain
    if torch.cuda.device_count() == 1:  # `direct` allocates on the current device
        return direct
    current, index = torch._C._cuda_getDevice, device.index
    return lambda *form: (direct if current() == index else plain)(*form)


@cache
def _load(kernel: Specialisation, device: torch.device, _sources: str) -> Kernel:
    arch = chip_of(device).arch
    if arch == HOST:
        return Kernel(kernel, Build.of_kernel(kernel, arch).load(_emulator_entry), 0)
    context, build = (
        driver.primary_context(device.index),
        Build.of_kernel(kernel, arch, driver.cuda_version()),
    )
    return Kernel(kernel, build.load(partial(driver.load_function, context, kernel)), context)


def _emulator_entry(library: Path) -> int:
    return ctypes.cast(ctypes.CDLL(str(library)).launch, ctypes.c_void_p).value or 0


def _recipe(launch: Launch, arguments: Sequence[str], device: torch.device) -> Recipe:
    kernel, params, struct = launch.kernel.specialisation, bytes(launch.params), type(launch.params)
    bindings = [
        Binding(*_field(struct, path), arguments.index(name)) for path, name in launch.bindings.items()
    ]
    maps = [_field(struct, path)[0] for path in launch.tensor_maps]
    return Recipe(
        *(
            launch.kernel.function,
            launch.kernel.context,
            device.index or 0,
            kernel.threads,
            kernel.shared_bytes,
        ),
        *(launch.overlapping, arguments.index(launch.blocks), len(bindings), len(maps), len(params)),
        *(tuple(bindings), tuple(maps), kernel.name.encode()),
        (ctypes.c_uint8 * Recipe.params.size).from_buffer_copy(params.ljust(Recipe.params.size, b"\0")),
    )


@cache
def _field(kind: Any, path: str) -> tuple[int, int]:
    """Returns the offset and the size of a nested field, such as "q.axes.1.size"."""
    offset = 0
    for part in path.split("."):
        if part.isdigit():
            kind = kind._type_
            offset += int(part) * ctypes.sizeof(kind)
        else:
            offset, kind = offset + getattr(kind, part).offset, dict(kind._fields_)[part]
    return offset, ctypes.sizeof(kind)
