"""Follows each request through the steps of a run, and matches the tokens of two runs request by request."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from checksame.dumps.pair.steps import Step

# In place of a token's counterpart, why it has none.
LACKING, FORKED, OTHER_REQUEST = -1, -2, -3
Prefixes = dict[tuple[int, int], int]  # numbers each prefix: (the prefix before it, a token id) to its number
_EMPTY = -1  # the prefix of no tokens


@dataclass
class Run:
    """One side's tokens, numbered in the order in which they ran. Padding has no number."""

    steps: dict[int | None, Step]
    grids: dict[int | None, np.ndarray] = field(default_factory=dict)  # each step's token numbers, or -1
    requests: list[list[int]] = field(default_factory=list)  # each one's tokens
    # For each token:
    request: list[int] = field(default_factory=list)
    step: list[int | None] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)  # its position, if no ids were dumped
    prefix: list[int] = field(default_factory=list)  # of its request, up to and including it
    position: list[int] = field(default_factory=list)

    def following(self, token: int) -> int | None:
        """Return the next token of the same request."""
        tokens = self.requests[self.request[token]]
        at = bisect_right(tokens, token)
        return tokens[at] if at < len(tokens) else None

    @cached_property
    def decoded(self) -> np.ndarray:
        """For each token, whether it continues a request and is that request's only token in its step."""
        result = np.zeros(len(self.step), bool)
        for tokens in self.requests:
            steps = [self.step[token] for token in tokens]
            for at in range(1, len(tokens)):
                result[tokens[at]] = steps[at] != steps[at - 1] and steps[at] not in steps[at + 1 : at + 2]
        return result


@dataclass
class Fork:
    """Two runs of one request that go on with different tokens."""

    tokens: tuple[int, int]  # the first that differ, in A and in B
    before: tuple[int, int] | None  # the last that they share


@dataclass
class Matching:
    a: Run
    b: Run
    of_a: np.ndarray  # for each token of A: its counterpart in B, or why it has none
    of_b: np.ndarray
    in_place: bool  # each token is in the same step and row on both sides
    forks: list[Fork] = field(default_factory=list)
    lone_requests: tuple[int, int] = (0, 0)  # how many ran only in A, and only in B


def match_tokens(a: dict[int | None, Step], b: dict[int | None, Step]) -> Matching | None:
    """Return None if the steps differ and nothing that was dumped says which token is which."""
    by_ids, by_positions = (
        all(getattr(step, name) is not None for step in (*a.values(), *b.values()))
        for name in ("ids", "positions")
    )
    shared = [(a[number], b[number]) for number in a if number in b]
    prefixes: Prefixes = {}
    if shared and all(_same_rows(*steps, by_ids) for steps in shared):
        for first, second in shared:
            first.live = first.live & second.live.reshape(first.live.shape)
            second.live = first.live.reshape(second.live.shape)
        return _in_place(_follow(a, prefixes, set(), by_ids), _follow(b, prefixes, set(), by_ids))
    if not (a and b and (by_ids or by_positions)):
        return None
    # Where positions leave open which request a token continues, the other side's requests decide.
    run_a = _follow(a, prefixes, set(), by_ids)
    run_b = _follow(b, prefixes, set(run_a.prefix), by_ids)
    run_a = _follow(a, prefixes, set(run_b.prefix), by_ids)
    return _by_request(run_a, run_b, by_ids)


def _same_rows(a: Step, b: Step, by_ids: bool) -> bool:
    if a.live.size != b.live.size or not by_ids or a.ids is None or b.ids is None:
        return a.live.size == b.live.size
    live_a, live_b = a.live.ravel(), b.live.ravel()
    same_padding = live_a.all() or live_b.all() or np.array_equal(live_a, live_b)
    return bool(same_padding and (a.ids.ravel() == b.ids.ravel())[live_a & live_b].all())


def _in_place(a: Run, b: Run) -> Matching:
    of_a, of_b = (np.full(len(run.step), LACKING) for run in (a, b))
    for number in a.grids.keys() & b.grids.keys():
        own, other = (run.grids[number][run.steps[number].live] for run in (a, b))
        of_a[own], of_b[other] = other, own
    return Matching(a, b, of_a, of_b, in_place=True)


def _follow(steps: dict[int | None, Step], prefixes: Prefixes, expected: set[int], by_ids: bool) -> Run:
    """Assign each token to a request. `expected` holds the prefixes that the other side has."""
    run = Run(steps)
    waiting: dict[int, list[int]] = defaultdict(list)  # requests, by the position that they take next
    last_rows: dict[int, int] = {}  # the request that each batch row last held
    cached: dict[int, dict[int, None]] = defaultdict(dict)  # prefixes, by the position that follows them

    def prefix_of(request: int) -> int:
        return run.prefix[run.requests[request][-1]]

    def leads_on(prefix: int, token_id: int) -> bool:
        return by_ids and prefixes.get((prefix, token_id)) in expected

    def continued(step: Step, row: int, column: int, position: int | None, token_id: int) -> int | None:
        left = int(grid[row, column - 1]) if column else -1
        beside = [run.request[left]] if left >= 0 else []
        above = [last_rows[row]] if row in last_rows and last_rows[row] not in moved else []
        if position is None:
            continues = step.live.shape[1] == 1 if step.has_past is None else step.has_past
            above = [r for r in above if continues or leads_on(prefix_of(r), token_id)]
            return next(iter(beside + above), None)
        if beside and run.position[left] != position - 1:
            beside = []
        queue = sorted(waiting[position], key=lambda request: len(step.live) == 1 or request not in above)
        # Positions 7, 8 are two requests' next tokens if one waits at 8 and the 7 stands alone.
        alone = beside and run.position[left] > 0 and (column < 2 or moved[beside[0]] == 1)
        choices = queue + beside if alone and len(step.live) == 1 else beside + queue
        if not choices and position > 0:  # the position itself may be what is wrong
            near = (*waiting[position - 1], *waiting[position + 1])
            return next((request for request in near if leads_on(prefix_of(request), token_id)), None)
        return next((r for r in choices if leads_on(prefix_of(r), token_id)), choices[0] if choices else None)

    for number, step in steps.items():
        grid = run.grids[number] = np.full(step.live.shape, -1)
        moved: dict[int, int] = {}  # each request's tokens in this step
        for row, column in np.argwhere(step.live).tolist():
            given = None if step.positions is None else int(step.positions[row, column])
            token_id = int(step.ids[row, column]) if by_ids and step.ids is not None else given or 0
            request = continued(step, row, column, given, token_id)
            if request is None:  # a new request, whose start may come from a prefix cache
                position = given or 0
                prefix = next((p for p in cached[position] if leads_on(p, token_id)), _EMPTY)
                request = len(run.requests)
                run.requests.append([])
            else:
                prefix, position = prefix_of(request), run.position[run.requests[request][-1]] + 1
                if request not in moved:
                    waiting[position].remove(request)
            grid[row, column], moved[request] = len(run.step), moved.get(request, 0) + 1
            last_rows[row] = request
            run.requests[request].append(len(run.step))
            run.request.append(request)
            run.step.append(number)
            run.ids.append(token_id)
            run.position.append(position if given is None else given)
            run.prefix.append(prefixes.setdefault((prefix, token_id), len(prefixes)))
            cached[run.position[-1] + 1][run.prefix[-1]] = None
        for request in reversed(moved):  # those of the latest step come first, in the order of its rows
            waiting[run.position[run.requests[request][-1]] + 1].insert(0, request)
    return run


def _by_request(a: Run, b: Run, by_ids: bool) -> Matching:
    result = Matching(a, b, np.full(len(a.step), LACKING), np.full(len(b.step), LACKING), in_place=False)
    if by_ids:
        pairs = _same_requests(a, b)
    else:  # warm-up comes first, so requests are counted from the last
        pairs = dict(zip(reversed(range(len(a.requests))), reversed(range(len(b.requests))), strict=False))
    lone_a, lone_b = (
        [request for request in range(len(run.requests)) if request not in paired]
        for run, paired in ((a, set(pairs)), (b, set(pairs.values())))
    )
    # Requests that stand in the same place are the same one with wrong ids, which must be reported.
    for own, other in zip(lone_a, lone_b, strict=False):
        if len(lone_a) == len(a.requests) or _start(a, own) == _start(b, other):
            pairs[own] = other
    for own, other in pairs.items():
        _match_request(result, a.requests[own], b.requests[other])
    result.lone_requests = len(a.requests) - len(pairs), len(b.requests) - len(pairs)
    if by_ids and not (lone_a and lone_b):  # if both sides have some, they are missing, and not set aside
        for run, lone, counterparts in ((a, lone_a, result.of_a), (b, lone_b, result.of_b)):
            counterparts[[token for request in lone for token in run.requests[request]]] = OTHER_REQUEST
    if by_ids:
        _match_cached_prefixes(a, b, result.of_a)
        _match_cached_prefixes(b, a, result.of_b)
    return result


def _match_cached_prefixes(run: Run, other: Run, counterparts: np.ndarray) -> None:
    """Match the tokens that the other side took from its prefix cache with those that filled the cache."""
    first = {prefix: token for token, prefix in reversed(list(enumerate(other.prefix)))}
    for token in np.flatnonzero(counterparts == LACKING).tolist():
        counterparts[token] = first.get(run.prefix[token], LACKING)


def _start(run: Run, request: int) -> tuple[int | None, int]:
    """Return the step in which a request begins, and how many tokens it has there."""
    steps = [run.step[token] for token in run.requests[request]]
    return steps[0], steps.count(steps[0])


def _same_requests(a: Run, b: Run) -> dict[int, int]:
    """Pair the requests that share their whole prompt, those with the longest shared prefix first."""
    ends: list[dict[int, list[int]]] = []  # the requests whose prompt may end with each prefix
    for run in (a, b):
        ends.append(defaultdict(list))
        for request, tokens in enumerate(run.requests):
            for token, following in zip(tokens, [*tokens[1:], None], strict=True):
                if following is None or run.decoded[following]:
                    ends[-1][run.prefix[token]].append(request)
    holders: list[dict[int, list[int]]] = [defaultdict(list), defaultdict(list)]
    for side, run in enumerate((a, b)):
        for prefix, request in zip(run.prefix, run.request, strict=True):
            holders[side][prefix].append(request)
    pairs: dict[int, int] = {}
    taken: set[int] = set()
    for prefix in sorted({*ends[0], *ends[1]}, reverse=True):  # a prefix is numbered after all shorter ones
        for own, other in ((ends[0], ends[1]), (ends[0], holders[1]), (holders[0], ends[1])):
            free_a = [request for request in reversed(own[prefix]) if request not in pairs]
            free_b = [request for request in reversed(other[prefix]) if request not in taken]
            pairs |= (new := dict(zip(free_a, free_b, strict=False)))
            taken |= set(new.values())
    return pairs


def _match_request(result: Matching, own: list[int], other: list[int]) -> None:
    a, b = result.a, result.b
    # One side may begin later, after a cached prefix.
    own = own[next((at for at, token in enumerate(own) if a.prefix[token] == b.prefix[other[0]]), 0) :]
    other = other[next((at for at, token in enumerate(other) if b.prefix[token] == a.prefix[own[0]]), 0) :]
    both = list(zip(own, other, strict=False))
    shared = next((at for at, (x, y) in enumerate(both) if a.ids[x] != b.ids[y]), len(both))
    result.of_a[own[:shared]], result.of_b[other[:shared]] = other[:shared], own[:shared]
    if shared < len(both):
        result.of_a[own[shared:]] = result.of_b[other[shared:]] = FORKED
        result.forks.append(Fork(both[shared], both[shared - 1] if shared else None))
