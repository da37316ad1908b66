"""`checksame.explain` of release 0.1.0, whose Evidence held `Options`."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from checksame.compat.options import Options, call_of
from checksame.judge import explain as current
from checksame.judge.explain import Explanation, Paging, SeenKeys, explain
from checksame.problem import Tokens
from checksame.reference import Rounding

__all__ = ["Evidence", "Explanation", "Paging", "SeenKeys", "explain", "explain_tensors"]
__path__: list[str] = []  # it was a package, and its modules are in the table of moved ones


@dataclass(frozen=True)
class Evidence:
    tokens: Tokens
    qo_lens: Sequence[int]
    kv_lens: Sequence[int]
    options: Options
    rounding: Rounding | None
    out: Tensor
    lse: Tensor | None = None
    paging: Paging | None = None
    out_scale: float | None = None
    judge_empty_rows: bool = False


def explain_tensors(evidence: Evidence) -> Explanation | None:
    old = evidence
    call = call_of(old.tokens, old.qo_lens, old.kv_lens, old.options, old.rounding, old.out_scale)
    result = {name: getattr(old, name) for name in ("out", "lse", "paging", "judge_empty_rows")}
    return current.explain_tensors(current.Evidence(**vars(call), **result))
