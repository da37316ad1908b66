"""Describes a case in one line."""

import json
from collections.abc import Sequence
from dataclasses import fields, is_dataclass

from checksame.problem.case import Case

_IN_THE_HEAD = {
    "requests",
    "name",
    "kind",
    "q_heads",
    "kv_heads",
    "head_dim",
    "v_head_dim",
    "dtype",
    "causal",
}
_LEFT_OUT = {*_IN_THE_HEAD, "page_size", "pools", "seed", "checks", "steps", "also_on", "tensors", "after"}
_LISTED_REQUESTS = 4
_LISTED_CHARACTERS = 48


def count(number: int, one: str, many: str = "") -> str:
    return f"{number} {one if number == 1 else many or one + 's'}"


def describe(case: Case) -> str:
    parts = ["causal" if case.causal else "non-causal", describe_lengths(case.qo_lens, case.kv_lens)]
    if case.steps:
        replays = sum(step.graph for step in case.steps)
        graphs = f" ({replays} by graph)" if replays else ""
        parts[1] = f"{count(len(case.steps), 'step')}{graphs}, the last of {parts[1]}"
    if case.kind == "mla":
        parts = ["MLA", *parts, count(case.q_heads, "head")]
    else:
        dim = f"{case.qk_dim}/{case.v_dim}" if case.v_head_dim else case.qk_dim
        parts += [f"{case.q_heads}/{case.kv_heads} heads", f"dim {dim}"]
    parts += [f"page {case.page_size}", case.dtype]
    if case.pools != (1 if case.kind == "mla" or case.pointers else 2):
        parts.append(count(case.pools, "pool"))
    if any(request.prefix for request in case.requests):
        parts.append("shared prefix")
    for item in fields(case):
        value = getattr(case, item.name)
        if item.name not in _LEFT_OUT and value != item.default:
            parts.append(describe_setting(item.name, value))
    if case.after:
        parts.append(f"after {count(len(case.after), 'earlier case')}")
    return ", ".join(parts)


def describe_setting(key: str, value: object) -> str:
    if value is True or is_dataclass(value):
        return key
    if isinstance(value, tuple):
        listed = json.dumps(value)
        return f"{key} {listed}" if len(listed) <= _LISTED_CHARACTERS else key
    return f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}"


def describe_lengths(qo_lens: Sequence[int], kv_lens: Sequence[int]) -> str:
    if len(qo_lens) == 1:
        return f"{count(qo_lens[0], 'query', 'queries')}, {count(kv_lens[0], 'key')}"
    if len(qo_lens) <= _LISTED_REQUESTS:
        return f"{'+'.join(map(str, qo_lens))} queries, {'+'.join(map(str, kv_lens))} keys"
    spans = [f"{min(n)}-{max(n)}" if min(n) < max(n) else str(n[0]) for n in (qo_lens, kv_lens)]
    return f"{len(qo_lens)} requests of {spans[0]} queries and {spans[1]} keys"


def briefly(names: list[str]) -> str:
    return ", ".join(names[:2]) + (f" and {len(names) - 2} more" if len(names) > 2 else "")
