"""Assertions on the harness's own cases."""

from typing import Any

import torch
from torch import Tensor

from checksame.assertions.verdict import WrongAttention, require_right, results
from checksame.backends import Contract, Unsupported
from checksame.basics.tensors import bits
from checksame.checks import Result
from checksame.errors import ChecksameError
from checksame.judge.explain import Evidence
from checksame.judge.explain.finding import paging_of
from checksame.problem import Batch, Case, Tokens
from checksame.problem.describe import describe
from checksame.reference import Call, Precision
from checksame.report.findings import finding_lines
from checksame.running.runner import Runner

__tracebackhide__ = True
_CHANGED = (
    "the batch's {} changed after it was built, and the reference took the first values: either the kernel "
    "writes to its inputs, or the test does and needs assert_paged_attention"
)


def assert_attention(
    out: Tensor | tuple[Tensor, Tensor],
    batch: Batch,
    *,
    lse: Tensor | None = None,
    lse_base: str | int = "e",
    lse_sinks: bool = True,
    precision: Precision = "fp32",
    strict: bool = False,
) -> float:
    """Raises WrongAttention unless `out`, or `(out, lse)`, is the attention of the batch within its bounds.

    Gives the output's largest error as a share of its bound.
    """
    if not isinstance(batch, Batch):
        raise TypeError(f"batch is a {type(batch).__name__}; for bare tensors use assert_paged_attention")
    contract = Contract(precision=precision, lse_base=lse_base, lse_sinks=lse_sinks)
    case, tokens = batch.case, Tokens.generate(batch.case, batch.device)
    out, lse = results(out, lse, batch.out_shape, batch.device, contract, tokens.sinks, case.q_padding)
    evidence = Evidence(
        **vars(Call.of(case, tokens, contract.precision_for(case))), out=out, lse=lse, paging=paging_of(batch)
    )
    hints = [_CHANGED.format(name) for name in _changed(batch, tokens)]
    return require_right(evidence, strict, describe(case), hints)


def _changed(batch: Batch, tokens: Tokens) -> list[str]:
    fresh = Batch(batch.case, tokens=tokens)
    pairs = zip("qKV", (batch.q, *batch.unpaged()), (fresh.q, *fresh.unpaged()), strict=True)
    return [name for name, now, first in pairs if not torch.equal(bits(now), bits(first))]


def assert_backend(
    kernel: Any, case: Case, *, device: torch.device | str | None = None, strict: bool = False
) -> Result:
    """Takes a function, class, object or backend name through all checks of the case, in this process.

    Raises WrongAttention for a finding, and Unsupported if nothing was compared.
    """
    with Runner([kernel], None if device is None else str(device), strict=strict, known=[]) as runner:
        runner.admit(case)
        ran = runner.run(case)
    if findings := [result.finding for result in ran.results.values() if result.finding]:
        raise WrongAttention("\n".join(line for finding in findings for line in finding_lines(finding)))
    for result in ran.with_outcome("unavailable"):
        raise ChecksameError(f"{result.backend} could not run: {result.reason}")
    if passes := ran.with_outcome("pass"):
        return passes[0]
    raise Unsupported("; ".join(f"{result.backend}: {result.reason}" for result in ran.results.values()))
