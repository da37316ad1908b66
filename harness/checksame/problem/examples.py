"""The small example case of each feature. It is used in tests, and to name the feature's mutants."""

from typing import Any

from checksame.attention import Feature
from checksame.problem.case import Case, Request


def example_case(kind: type[Feature]) -> Case:
    """Return a small case with the feature's `example` settings.

    Its three requests are a prefill after some context, a whole prompt and a decode step.
    """
    requests = (Request(9, 40), Request(12, 12), Request(1, 23))
    heads: dict[str, Any] = {} if kind.example.get("kind") == "mla" else {"kv_heads": 2, "head_dim": 64}
    return Case(requests, q_heads=4, **heads, **kind.example)
