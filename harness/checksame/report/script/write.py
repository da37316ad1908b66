"""Writes a finding as a script, and a data file to go beside it.

The script is the kernel's caller (a peer's `call.py`, or `own_kernel.py`) followed by `runtime.py`.
The data file holds the batch, the expected values and their bounds.
"""

import inspect
import math
import re
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from checksame.backends import Contract
from checksame.backends.adapters import BUILT_IN
from checksame.backends.loading import load_target
from checksame.checks.trial import Problem
from checksame.judge.compare import Comparison
from checksame.problem import Case
from checksame.problem.describe import describe
from checksame.problem.memory import is_out_of_memory
from checksame.problem.size import flops
from checksame.report.script import own_kernel, runtime
from checksame.report.script.pack import MAX_BYTES, pack
from checksame.report.text import printable

DATA_SUFFIX = ".pt.xz"
LOAD_DATA = f'Path(__file__).with_suffix("{DATA_SUFFIX}").read_bytes()'
_MAX_FLOPS = 2e10  # the expected values are computed on the CPU
_HEADER = f"""#!/usr/bin/env python3
# Written by checksame. Exits with status 1 if the result differs from float64 attention beyond rounding.
# The inputs, the expected values and their bounds are in the {DATA_SUFFIX} file of the same name.
#
"""


@dataclass(frozen=True)
class Script:
    text: str
    data: bytes


def write_script(
    case: Case, backend: str, message: str = "", contract: Contract | None = None, version: str = ""
) -> Script | None:
    """Build a stand-alone script, with its data, that reproduces a case on a backend.

    Return None for a sequence of calls, a very large case, or a backend that needs checksame.
    """
    if case.steps or case.serving or flops(case) > _MAX_FLOPS:
        return None
    if contract and contract.own_features:
        case = contract.applied_to(case)
    if case.attention.lacks_functions:
        return None
    if ":" in backend:
        where, _, name = backend.rpartition(":")
        file = Path(where).expanduser().resolve()
        folder, module = (file.parent, file.name) if where.lower().endswith(".py") else (Path.cwd(), where)
        maker: Any = own_kernel.import_kernel
        options = {"folder": str(folder), "module": module, "name": name}
    elif (entry := BUILT_IN.get(backend)) and hasattr(adapter := load_target(entry.target), "standalone"):
        maker, options = adapter.standalone(version, **entry.options)
        contract = contract or adapter.declare(**entry.options)
    else:
        return None
    if (data := _data(case, contract or Contract(empty_lse=None))) is None:
        return None
    header = [f"{f'{backend} ({version})' if version else backend}: {describe(case)}", *message.splitlines()]
    arguments = ", ".join(f"{key}={value!r}" for key, value in options.items())
    ending = f"""if __name__ == "__main__":
    from pathlib import Path

    data = {LOAD_DATA}
    sys.exit(main(data, lambda device: call({maker.__name__}, device=device, {arguments})))
"""
    comments = _HEADER + "".join(f"# {printable(line)}\n" for line in header)
    return Script(comments + "\n\n".join([_source(inspect.getmodule(maker)), _source(runtime), ending]), data)


def _source(module: Any) -> str:
    """Return a module's source without its docstring and the imports that only a type checker reads."""
    text = inspect.getsource(module).partition("\n")[2]
    return re.sub(r"\nif TYPE_CHECKING:\n(    .*\n)+|TYPE_CHECKING, |.* import TYPE_CHECKING\n", "", text)


def _data(case: Case, contract: Contract) -> bytes | None:
    try:
        problem = Problem(case, torch.device("cpu"))
        batch = problem.batch()
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            return None
        raise
    if sum(tensor.nbytes for tensor in batch.inputs().values()) > MAX_BYTES:
        return None
    judge, shape = problem.judge(contract), (case.total_queries, case.q_heads, case.v_dim)
    return pack(
        batch,
        out=_expected(judge.compare_output(torch.full(shape, math.nan), judge.declared.precision)),
        lse=_expected(judge.compare_lse(torch.full(shape[:2], math.nan), judge.declared.precision)),
        workspace_bytes=contract.workspace_bytes,
        same_bits="rerun" in contract.same_bits,
    )


def _expected(comparison: Comparison) -> SimpleNamespace:
    """Return the expected values and their bounds, by having the judge compare an all-NaN result.

    Where NaN passes, any value does.
    """
    value = comparison.want.float()
    bound = comparison.bound + (value - comparison.want).abs().nan_to_num(0)  # for storing `value` in fp32
    return SimpleNamespace(value=value, bound=bound.float().masked_fill(~comparison.got.isnan(), math.nan))
