"""Makes Triton's interpreter compute as the compiled kernel would, so that it cannot fail a right kernel.

The interpreter holds bf16 and fp8 as unsigned integers. Left alone, it multiplies and sums those raw bits,
and misrounds when it converts to them. It also ignores the annotation `stride: tl.int64`, so that a high page
id overflows 32 bits. It leaves a float argument a Python number, so that a 16-bit tensor times it stays in 16
bits. And it takes `a and b` of two tensors as Python does, which is `b`.
"""

import ast
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_INTERPRETER = "triton.runtime.interpreter"
_LOGICAL = "_checksame_logical"
# By Triton's name for a type that numpy lacks: torch's dtype, and the integer that holds its bits.
_NARROW = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
    "fp8e5": (torch.float8_e5m2, torch.uint8),
}


def correct_triton_interpreter() -> None:
    """Patch the interpreter, once, if this process has loaded it."""
    if _INTERPRETER in sys.modules:
        _patch(sys.modules[_INTERPRETER])


@functools.cache
def _patch(interpreter: Any) -> None:
    tl, Handle, Builder = interpreter.tl, interpreter.TensorHandle, interpreter.InterpreterBuilder

    def is_narrow(value: Any) -> bool:
        return isinstance(value, Handle) and value.dtype.scalar.name in _NARROW

    def decode(value: Any) -> Any:
        if not is_narrow(value):
            return value
        real = torch.tensor(value.data).view(_NARROW[value.dtype.scalar.name][0])
        return Handle(real.float().numpy(), tl.float32)

    def encode(value: Any, dtype: Any) -> Any:
        real, stored = _NARROW[dtype.name]
        wide = torch.tensor(value.data.astype(np.float32))
        if real.itemsize == 1:  # the GPU's conversion to fp8 saturates
            wide = wide.clamp(torch.finfo(real).min, torch.finfo(real).max)
        return Handle(wide.to(real).view(stored).numpy(), dtype)

    def elementwise(original: Callable[..., Any], builder: Any, *operands: Any) -> Any:
        result = original(builder, *map(decode, operands))
        narrow = next(filter(is_narrow, operands), None)
        return result if narrow is None or result.data.dtype == bool else encode(result, narrow.dtype.scalar)

    def dot(original: Callable[..., Any], builder: Any, *operands: Any) -> Any:
        return original(builder, *map(decode, operands))

    def convert(original: Callable[..., Any], builder: Any, source: Any, dtype: Any, *rounding: Any) -> Any:
        if rounding and getattr(rounding[0], "name", "") == "RTZ":
            return original(builder, source, dtype, *rounding)
        if dtype.scalar.name in _NARROW:
            return encode(decode(source), dtype.scalar)
        if is_narrow(source):
            return builder.cast_impl(decode(source), dtype)
        return original(builder, source, dtype, *rounding)

    def total(original: Callable[..., Any], reduction: Any, tensor: Any) -> Any:
        if not is_narrow(tensor.handle):
            return original(reduction, tensor)
        wide = original(reduction, tl.tensor(decode(tensor.handle), tensor.type.with_element_ty(tl.float32)))
        shape = list(wide.type.shape) if wide.type.is_block() else None
        dtype = tl.block_type(tensor.dtype, shape) if shape else tensor.dtype
        return tl.tensor(encode(wide.handle, tensor.dtype), dtype)

    def launch(original: Callable[..., Any], executor: Any, *values: Any, **named: Any) -> Any:
        annotations = inspect.get_annotations(executor.fn)

        def widened(name: str, value: Any) -> Any:
            if type(value) is int and str(annotations.get(name)).rpartition(".")[2] == "int64":
                return tl.tensor(Handle(np.array([value], np.int64), tl.int64), tl.int64)
            return value

        values = (*map(widened, executor.arg_names, values), *values[len(executor.arg_names) :])
        return original(executor, *values, **{name: widened(name, value) for name, value in named.items()})

    def argument(original: Callable[..., Any], value: Any) -> Any:
        if type(value) is float:
            return tl.tensor(Handle(np.array([value], np.float32), tl.float32), tl.float32)
        return original(value)

    def logical(is_and: bool, *operands: Callable[[], Any]) -> Any:
        """Evaluate `and` or `or` as compiled: constants short-circuit, and tensors combine elementwise."""
        tensors = []
        for operand in operands:
            if isinstance(value := operand(), tl.tensor):
                tensors.append(value)
            elif bool(value) != is_and:
                return value
        combine = tl.tensor.logical_and if is_and else tl.tensor.logical_or
        return functools.reduce(combine, tensors) if tensors else value

    def assignment(original: Callable[..., Any], transformer: Any, node: ast.Assign) -> Any:
        return original(transformer, transformer.generic_visit(node))  # Triton 3.6 skips the right side

    setattr(interpreter, _LOGICAL, logical)  # a rewritten kernel sees the interpreter's globals
    interpreter.ASTTransformer.visit_BoolOp = _call_logical
    _wrap(interpreter.ASTTransformer, "visit_Assign", assignment)
    for name in ("unary_op", "binary_op", "ternary_op", "create_fma"):
        _wrap(Builder, name, elementwise)
    _wrap(Builder, "create_dot", dot)
    _wrap(Builder, "cast_impl", convert)
    _wrap(Builder, "create_fp_to_fp", convert)
    _wrap(interpreter.ReduceOps, "sum", total)
    _wrap(interpreter, "_implicit_cvt", argument)
    _wrap(interpreter.GridExecutor, "__call__", launch)


def _call_logical(transformer: ast.NodeTransformer, node: ast.BoolOp) -> ast.expr:
    """Rewrite `a and b` as `logical(True, lambda: a, lambda: b)`."""
    no_arguments = ast.arguments([], [], None, [], [], None, [])
    operands = [ast.Lambda(no_arguments, transformer.visit(value)) for value in node.values]
    is_and = ast.Constant(isinstance(node.op, ast.And))
    return ast.copy_location(ast.Call(ast.Name(_LOGICAL, ast.Load()), [is_and, *operands], []), node)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, lambda *values, **named: wrapper(original, *values, **named))
