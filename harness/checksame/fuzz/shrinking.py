"""Makes a failing case small, within a time budget.

Hypothesis shrinks its draws first. That can be slow where each try runs a kernel, so it gets a part of the
time; then direct edits of the case, which leave all other values as they were, finish the job.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from checksame.backends import Contract
from checksame.checks import Finding, Runner
from checksame.problem import Case, CaseError, Request

_HYPOTHESIS_TRIES = 150
_PLAIN = {item.name: item.default for item in fields(Case)} | {"unused": "zeros"}
# Fields that go back to their plain values together.
_RESETS = (
    *(
        "checks",
        "splits",
        "window_left",
        "logits_soft_cap",
        "sinks",
        "rope",
        "sm_scale",
        "k_scale",
        "v_scale",
    ),
    *("fp8_cache k_scale v_scale", "fp8_out out_scale", "pointers", "layers layer", "layout", "pools"),
    *("page_order", "page_gap", "first_page", "page_padding", "q_layout", "unused", "values focus", "focus"),
    *("page_size", "causal", "dtype", "seed"),
)


def _size(case: Case) -> tuple[int, ...]:
    unusual = sum(getattr(case, names.split()[0]) != _PLAIN[names.split()[0]] for names in _RESETS)
    return (len(case.requests), case.total_keys + case.total_queries, case.q_heads, unusual)


class Shrinker:
    def __init__(self, runner: Runner, finding: Finding, contract: Contract, seconds: float) -> None:
        self.best = finding
        self._runner, self._contract = runner, contract
        self._drawing_ends = time.monotonic() + seconds / 3
        self._deadline = time.monotonic() + seconds
        self._tried: dict[Case, Finding | None] = {finding.case: finding}

    def fails(self, case: Case) -> bool:
        """In the same check. Keeps the smallest such case."""
        finding = self._try(case)
        if finding and _size(finding.case) < _size(self.best.case):
            self.best = finding
        return finding is not None

    def drawn_enough(self) -> bool:
        return len(self._tried) > _HYPOTHESIS_TRIES or time.monotonic() > self._drawing_ends

    def _try(self, case: Case) -> Finding | None:
        if case not in self._tried:
            name, finding = self.best.backend, None
            if not self._contract.refusal(case):
                finding = self._runner.run(case, only=[name]).results[name].finding
            same = finding is not None and not finding.known and finding.check == self.best.check
            self._tried[case] = finding if same else None
        return self._tried[case]

    def reduce(self) -> None:
        """Goes round the kinds of edit, repeating each while it helps."""
        visited = {self.best.case}
        progress = True
        while progress:
            progress = False
            for edits in (_fewer_requests, _fewer_heads, _shorter_requests, _plainer, self._narrower):
                while finding := self._first_failure(edits(self.best.case), visited):
                    self.best, progress = finding, True
                    visited.add(finding.case)

    def _narrower(self, case: Case) -> Iterator[dict[str, Any]]:
        for qk_dim, v_dim in sorted(self._contract.dim_pairs):
            if (qk_dim, v_dim) < (case.qk_dim, case.v_dim):
                yield {"kind": "paged", "head_dim": qk_dim, "v_head_dim": v_dim}

    def _first_failure(self, edits: Iterator[dict[str, Any]], visited: set[Case]) -> Finding | None:
        for edit in edits:
            if time.monotonic() > self._deadline:
                break
            with suppress(CaseError):
                finding = self._try(replace(self.best.case, **edit))
                if finding and finding.case not in visited:
                    return finding
        return None


def _below(number: int, least: int) -> Iterator[int]:
    """The least first, then ever closer to the number."""
    step = number - least
    while step > 0:
        yield number - step
        step //= 2


def _fewer_requests(case: Case) -> Iterator[dict[str, Any]]:
    requests = case.requests
    run = len(requests) // 2
    while run:
        for start in range(0, len(requests), run):
            yield {"requests": requests[:start] + requests[start + run :]}
        run //= 2


def _fewer_heads(case: Case) -> Iterator[dict[str, Any]]:
    for kv_heads in _below(case.kv_heads, 1):
        yield {"kv_heads": kv_heads, "q_heads": kv_heads * case.group}
    for group in _below(case.group, 1):
        yield {"q_heads": case.kv_heads * group}


def _shorter_requests(case: Case) -> Iterator[dict[str, Any]]:
    for place, r in enumerate(case.requests):
        pages = range(min(r.keys // case.page_size, 3))
        lengths = [(m, r.keys) for m in _below(r.queries, 1)]
        lengths += [(min(r.queries, n), n) for n in _below(r.keys, 1)]
        lengths += [(r.queries, n) for n in _below(r.keys, 1)]
        lengths += [(r.queries, r.keys % case.page_size + whole * case.page_size) for whole in pages]
        variants = [Request(m, n, r.id, min(r.prefix, n), r.prefix_id) for m, n in lengths]
        for request in [Request(r.queries, r.keys, r.id), *variants]:
            yield {"requests": (*case.requests[:place], request, *case.requests[place + 1 :])}


def _plainer(case: Case) -> Iterator[dict[str, Any]]:
    for names in _RESETS:
        yield {name: _PLAIN[name] for name in names.split()}
    yield {"requests": tuple(replace(r, id=place) for place, r in enumerate(case.requests))}
    for window in _below(case.window_left, 0):
        yield {"window_left": window}
