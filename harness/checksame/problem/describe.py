"""A case in one line."""

from dataclasses import fields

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
_LEFT_OUT = {*_IN_THE_HEAD, "page_size", "pools", "seed", "checks", "steps", "also_on", "tensors"}
_LISTED_REQUESTS = 4


def count(number: int, one: str, many: str = "") -> str:
    return f"{number} {one if number == 1 else many or one + 's'}"


def describe(case: Case) -> str:
    parts = ["causal" if case.causal else "non-causal", _lengths(case)]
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
            shown = f"{value:.4g}" if isinstance(value, float) else value
            parts.append(
                item.name if value is True or item.name in ("rope", "serving") else f"{item.name} {shown}"
            )
    return ", ".join(parts)


def _lengths(case: Case) -> str:
    if len(case.requests) <= _LISTED_REQUESTS:
        if len(case.requests) == 1:
            return f"{count(case.total_queries, 'query', 'queries')}, {count(case.total_keys, 'key')}"
        return f"{'+'.join(map(str, case.qo_lens))} queries, {'+'.join(map(str, case.kv_lens))} keys"
    spans = [f"{min(n)}-{max(n)}" if min(n) < max(n) else str(n[0]) for n in (case.qo_lens, case.kv_lens)]
    return f"{len(case.requests)} requests of {spans[0]} queries and {spans[1]} keys"


def briefly(names: list[str]) -> str:
    return ", ".join(names[:2]) + (f" and {len(names) - 2} more" if len(names) > 2 else "")
