"""A server's life as a Hypothesis state machine. Its rules write the steps of a case."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from checksame.backends import Contract
from checksame.basics.choices import Between, draw_length, pick, rarely
from checksame.fuzz import settings
from checksame.fuzz.cases import Space, draw_settings
from checksame.fuzz.choosing import drawing
from checksame.fuzz.limits import Limits
from checksame.problem import Case, Request, Step

_MOST_STEPS = 8
_MOST_LIVE = 6


@dataclass
class _Live:
    id: int
    stored: int  # tokens in the cache
    prompt: int  # it decodes once so many are stored
    prefix: int = 0
    prefix_id: int = 0


class Scheduler:
    """Admits, forks and frees requests, and batches them into steps."""

    def __init__(self, between: Between, space: Space, graphs: bool) -> None:
        self._contract = contract = replace(space.contract, pointers=False)
        self._size = settings.draw_page_size(between, contract, replace(space.limits, page_size=64))
        kind = pick(between, settings.kinds(contract))
        heads = settings.draw_heads(between, contract, kind, 64 if kind == "mla" else 8)
        room = space.limits.elements // 4 // (heads["kv_heads"] * heads["head_dim"])
        self._longest = max(1, min(space.limits.keys, room, pick(between, (20, 70, 70, 300, 1100, 4500))))
        rows = space.limits.flops / 16 / (4 * heads["q_heads"] * heads["head_dim"] * self._longest)
        self._chunk = max(2, min(space.limits.queries, int(rows), pick(between, (4, 20, 70))))
        longest = (Request(1, self._longest),)
        drawn = draw_settings(between, replace(space, contract=contract), heads, self._size, longest)
        self._settings = replace(drawn, focus=max(0, drawn.focus))
        self._graphs = graphs and not rarely(between, 6)
        self.live: list[_Live] = []
        self.steps: list[Step] = []
        self._freed: list[int] = []
        self._admitted, self._most_requests = 0, space.limits.requests
        self.admit(between, pick(between, (self._longest, 4)))  # a graph is often captured on next to nothing

    def admit(self, between: Between, most: int = 0) -> None:
        """Admit a request. Of a prompt longer than two chunks, the beginning is already in the cache."""
        prompt = draw_length(between, min(most or self._longest, self._longest), self._size)
        self._add(max(0, prompt - (2 * self._chunk if self._contract.prefill else 1)), prompt)

    def admit_a_crowd(self, between: Between) -> None:
        for _ in range(min(between(4, 36), self._most_requests - len(self.live))):
            self.admit(between, 4)

    def fork(self, between: Between) -> None:
        owners = [live for live in self.live if live.stored and not live.prefix]
        if not owners:
            return self.admit(between)
        owner = pick(between, owners)
        shared = owner.stored if rarely(between, 2) else draw_length(between, owner.stored, self._size)
        self._add(shared, shared + between(1, self._chunk if self._contract.prefill else 1), shared, owner.id)

    def _add(self, stored: int, prompt: int, prefix: int = 0, prefix_id: int = 0) -> None:
        self.live.append(_Live(self._admitted, stored, prompt, prefix, prefix_id))
        self._admitted += 1

    def free(self, between: Between) -> None:
        """Finish one request, or all but a few if there are many."""
        for _ in range(max(1, len(self.live) - _MOST_LIVE + 3)):
            self._freed.append(self.live.pop(between(0, len(self.live) - 1)).id)

    def step(self, between: Between) -> None:
        """Prefills a chunk of each prompt and decodes the rest. Some requests may wait, or swap places."""
        first = between(0, len(self.live) - 1)
        batch = [
            self.live[first],
            *(s for s in self.live if s is not self.live[first] and not rarely(between, 5)),
        ]
        requests = []
        for live in batch:
            left = live.prompt - live.stored
            queries = min(left, draw_length(between, self._chunk, self._size)) if left > 0 else 1
            live.stored += queries
            requests.append(Request(queries, live.stored, live.id, live.prefix, live.prefix_id))
        self.steps.append(Step(tuple(requests), self._graphs and not rarely(between, 6), tuple(self._freed)))
        self._freed = []

    def case(self) -> Case:
        return self._settings.edit(steps=tuple(self.steps))


def draw_serving(between: Between, space: Space, graphs: bool = True) -> Case:
    scheduler = Scheduler(between, space, graphs)
    for _ in range(between(2, _MOST_STEPS - 2)):
        for _ in range(between(0, 2) if scheduler.steps or rarely(between, 3) else 0):
            moves: list[Callable[[Between], None]] = [scheduler.free, scheduler.free] * bool(scheduler.live)
            if len(scheduler.live) < _MOST_LIVE:
                moves += [scheduler.admit, scheduler.admit, scheduler.admit, scheduler.fork, scheduler.fork]
                moves.append(scheduler.admit_a_crowd)
            pick(between, moves)(between)
        if not scheduler.live:
            scheduler.admit(between)
        scheduler.step(between)
    return scheduler.case()


@st.composite
def serving_cases(
    draw: st.DrawFn, *, contract: Contract | None = None, limits: Limits | None = None, graphs: bool = True
) -> Case:
    """Cases with steps: prefill in chunks, decode, shared prefixes, pages used again, and graph replays."""
    return draw_serving(drawing(draw), Space(contract or Contract(), limits or Limits()), graphs)


def server_machine(
    check: Callable[[Case], object], space: Space | None = None, graphs: bool = True
) -> type[RuleBasedStateMachine]:
    """Build a state machine. After each run, `check` gets its steps as a case and raises if it fails."""

    class ServerMachine(RuleBasedStateMachine):
        scheduler: Scheduler

        @initialize(data=st.data())
        def start(self, data: st.DataObject) -> None:
            self.scheduler = Scheduler(drawing(data.draw), space or Space(), graphs)

        @precondition(lambda self: len(self.scheduler.live) < _MOST_LIVE)
        @rule(data=st.data(), forked=st.booleans())
        def admit(self, data: st.DataObject, forked: bool) -> None:
            (self.scheduler.fork if forked else self.scheduler.admit)(drawing(data.draw))

        @precondition(lambda self: self.scheduler.live)
        @rule(data=st.data())
        def free(self, data: st.DataObject) -> None:
            self.scheduler.free(drawing(data.draw))

        @precondition(lambda self: self.scheduler.live and len(self.scheduler.steps) < _MOST_STEPS)
        @rule(data=st.data())
        def step(self, data: st.DataObject) -> None:
            self.scheduler.step(drawing(data.draw))

        def teardown(self) -> None:
            if hasattr(self, "scheduler") and self.scheduler.steps:
                check(self.scheduler.case())

    return ServerMachine
