"""Edits that make a case smaller or plainer. Each leaves all other values as they were."""

from collections.abc import Iterator
from dataclasses import fields, replace
from itertools import chain
from typing import Any

from checksame.attention import OPTIONAL, REGISTERED
from checksame.basics.choices import below
from checksame.problem import Case, Request, Rope, Step

Edit = dict[str, Any]

_PLAIN = {item.name: item.default for item in fields(Case)} | {"unused": "zeros"}
# Fields that go back to their plain values together.
_RESETS = (
    "serving",
    *("checks", "first_page", "sm_scale", "splits layout page_size dtype", "splits", "pointers pools"),
    *("layers layer", "layout", "pools", "page_order", "page_gap", "page_padding", "q_layout", "unused"),
    *("q_padding", "unaligned"),
    *(
        "freed_pages",
        "values focus strength",
        "values strength",
        "focus",
        "page_size",
        "causal",
        "dtype",
        "seed",
    ),
)
_COMPILED = {
    *(
        "kind",
        "q_heads",
        "kv_heads",
        "head_dim",
        "v_head_dim",
        "dtype",
        "page_size",
        "layout",
        "pointers",
        "splits",
    ),
    *(key for kind in REGISTERED for key in kind.off() if key not in kind.data_keys),
}


def compiles(case: Case, edit: Edit, equal_queries: bool = False) -> bool:
    """Return whether an edit changes the case's specialisation, which may include its number of queries."""
    if equal_queries and any(r.queries != case.qo_lens[0] for r in edit.get("requests", ())):
        return True
    changed = {key for key, value in edit.items() if getattr(case, key) != value}
    features = (feature.off() for feature in case.attention.features)
    return bool(changed & _COMPILED) or any(edit == off for off in features)


def plainer(case: Case) -> Iterator[Edit]:
    yield from (dict(feature.off()) for feature in case.attention.features if isinstance(feature, OPTIONAL))
    for names in _RESETS:
        yield {name: _PLAIN[name] for name in names.split()}
    if serving := case.serving:
        simpler = (replace(serving, rope=None), replace(serving, rope=Rope() if serving.rope else None))
        fewer = (replace(serving, decode_steps=steps) for steps in below(serving.decode_steps, 0))
        yield from ({"serving": each} for each in (replace(serving, bias=False), *simpler, *fewer))
    if case.unused == "inf":
        yield {"unused": "nan"}
    if not case.steps and len({r.id for r in case.requests}) > 1:
        yield {"requests": tuple(replace(r, id=place) for place, r in enumerate(case.requests))}


def smaller_numbers(case: Case) -> Iterator[Edit]:
    settings = {key: x for feature in case.attention.features for key, x in feature.settings().items()}
    for feature in case.attention.features:
        yield feature.settings()  # generated values become listed ones, which can then be simplified
        for simpler in feature.simpler(case.shape):
            yield (edit := simpler.settings())
            for key, value in edit.items():  # a kernel may need two numbers to be equal
                if type(old := getattr(case, key)) is int:
                    yield {
                        name: value for name, other in settings.items() if type(other) is int and other == old
                    }
    for page in below(case.first_page, 0):
        yield {"first_page": page}


def fewer_heads(case: Case) -> Iterator[Edit]:
    for kv_heads in below(case.kv_heads, 1):
        yield {"kv_heads": kv_heads, "q_heads": kv_heads * case.group}
    for group in dict.fromkeys([*below(case.group, 1), *range(2, min(case.group, 8))]):
        yield {"q_heads": case.kv_heads * group}


def fewer_steps(case: Case) -> Iterator[Edit]:
    steps = case.steps
    if steps:
        yield {"steps": ()}
    for place, step in enumerate(steps):
        before, after = steps[:place], steps[place + 1 :]
        if before or after:
            yield {"steps": before + after}
        for simpler in (replace(step, graph=False), replace(step, free=())):
            yield {"steps": (*before, simpler, *after)}


def fewer_requests(case: Case) -> Iterator[Edit]:
    for place, requests in enumerate(_batches(case)):
        run = len(requests) // 2
        while run:
            for start in range(0, len(requests), run):
                yield from _with_batch(case, place, requests[:start] + requests[start + run :])
            run //= 2


def shorter_together(case: Case) -> Iterator[Edit]:
    """Shorten all requests at once, for faults that need several requests or equal ones."""
    for place, requests in enumerate(_batches(case)):
        if len(requests) > 1:
            yield from _with_batch(case, place, tuple(Request(1, 1, r.id) for r in requests))
            halved = (_resized(r, -(-r.queries // 2), -(-r.keys // 2)) for r in requests)
            yield from _with_batch(case, place, tuple(halved))


def shorter_requests(case: Case) -> Iterator[Edit]:
    size = case.page_size
    for place, requests in enumerate(_batches(case)):
        for at, r in enumerate(requests):
            keys = [r.keys % unit + whole * unit for unit in (size, 64, 256) for whole in range(3)]
            keys = [n for n in (*keys, *below(r.keys, 1), 2, r.keys - size) if 0 < n < r.keys]
            lengths = [(m, r.keys) for m in below(r.queries, 1)] + [(min(r.queries, n), n) for n in keys]
            lengths += [(r.queries, n) for n in keys if r.queries > r.keys]
            lengths += [(m, r.keys - r.queries + m) for m in below(r.queries, 1) if r.queries - m < r.keys]
            for request in [Request(r.queries, r.keys, r.id), *(_resized(r, m, n) for m, n in lengths)]:
                yield from _with_batch(case, place, (*requests[:at], request, *requests[at + 1 :]))


def other_seeds(case: Case) -> list[Edit]:
    """List edits to other seeds, if the case's scores are extreme by chance."""
    return [{"seed": seed} for seed in range(6) if case.values in ("shifted", "level", "sharp")]


def smaller_with_other_data(case: Case) -> Iterator[Edit]:
    """Yield the edits to fewer heads and shorter requests again, with the spans fixed or another seed.

    Those edits also change the data, which may hide the fault: spans move with the end of their request, and
    a shift of the scores goes up or down by chance.
    """
    others: list[Edit] = [{"spans": case.spans}] if isinstance(case.spans, tuple) else []
    others += other_seeds(case)
    for edit in chain(fewer_heads(case), shorter_requests(case)) if others else ():
        if any(getattr(case, key) != value for key, value in edit.items()):
            yield from (edit | other for other in others)


def _resized(request: Request, queries: int, keys: int) -> Request:
    return replace(request, queries=queries, keys=keys, prefix=min(request.prefix, keys))


def _batches(case: Case) -> list[tuple[Request, ...]]:
    return [step.requests for step in case.steps] or [case.requests]


def _with_batch(case: Case, place: int, requests: tuple[Request, ...]) -> Iterator[Edit]:
    if not case.steps:
        yield {"requests": requests}
    elif any(request.queries for request in requests):
        step = Step(requests, case.steps[place].graph, case.steps[place].free)
        yield {"steps": (*case.steps[:place], step, *case.steps[place + 1 :])}
