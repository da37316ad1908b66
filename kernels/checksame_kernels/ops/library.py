"""Registers the calls as operators in `torch.ops.checksame`, which is what torch.compile sees of them.

An eager call does not go through its operator, since the dispatcher would double its time on the host.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch.compiler import is_compiling

_LIBRARY = torch.library.Library("checksame", "DEF")

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any] = lambda *_: None) -> Any:
    """Defines an operator and returns it. The default `fake` suits one that only mutates its arguments."""
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"checksame::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.checksame, name).default


def outside_graphs(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Like `torch.compiler.disable`, but imports the compiler (a second or more) only if it is in use."""

    @wraps(function)
    def call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        return (torch.compiler.disable(function) if is_compiling() else function)(*arguments, **keywords)

    return call
