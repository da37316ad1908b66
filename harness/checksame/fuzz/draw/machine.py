"""Draws a sequence of server steps as a case, all at once or through a Hypothesis state machine."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from checksame.backends import Contract
from checksame.basics.choices import Between, draw_length, pick, rarely
from checksame.fuzz.draw.choosing import drawing
from checksame.fuzz.draw.layout import draw_call
from checksame.fuzz.draw.space import Space
from checksame.fuzz.draw.specialisation import Specialisation, Wish, draw_specialisation
from checksame.fuzz.limits import Limits
from checksame.problem import Case, Request, Step

_MOST_STEPS = 8
_MOST_LIVE = 6
FOR_STEPS = Wish("some", largest_page=64)  # pages must fill up within a few steps


@dataclass
class _Live:
    id: int
    stored: int  # tokens in the cache
    prompt: int  # it decodes once so many are stored
    prefix: int = 0
    prefix_id: int = 0


class Scheduler:
    """Admits, forks and frees requests, and batches them into steps."""

    def __init__(self, between: Between, specialisation: Specialisation, graphs: bool) -> None:
        space, heads = specialisation.space, specialisation.keys
        self._contract, self._size = space.contract, heads["page_size"]
        room = space.limits.elements // 4 // (heads["kv_heads"] * heads["head_dim"])
        self._longest = max(1, min(space.limits.keys, room, pick(between, (20, 70, 70, 300, 1100, 4500))))
        rows = space.limits.flops / 16 / (4 * heads["q_heads"] * heads["head_dim"] * self._longest)
        self._chunk = max(2, min(space.limits.queries, int(rows), pick(between, (4, 20, 70))))
        longest = (Request(1, self._longest),)
        drawn = draw_call(between, replace(specialisation, keys={**heads, "pointers": False}), longest)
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

    def admit_many(self, between: Between) -> None:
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
        """Prefill a chunk of each prompt and decode the rest. Some requests may wait, or swap places."""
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


def draw_steps(between: Between, specialisation: Specialisation, graphs: bool = True) -> Case:
    scheduler = Scheduler(between, specialisation, graphs)
    for _ in range(between(2, _MOST_STEPS - 2)):
        for _ in range(between(0, 2) if scheduler.steps or rarely(between, 3) else 0):
            moves: list[Callable[[Between], None]] = [scheduler.free, scheduler.free] * bool(scheduler.live)
            if len(scheduler.live) < _MOST_LIVE:
                moves += [scheduler.admit, scheduler.admit, scheduler.admit, scheduler.fork, scheduler.fork]
                moves.append(scheduler.admit_many)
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
    between, space = drawing(draw), Space(contract or Contract(), limits or Limits())
    return draw_steps(between, draw_specialisation(between, space, FOR_STEPS), graphs)


def server_machine(
    check: Callable[[Case], object], space: Space | None = None, graphs: bool = True
) -> type[RuleBasedStateMachine]:
    """Build a state machine. After each run, `check` gets its steps as a case and raises if it fails."""

    class ServerMachine(RuleBasedStateMachine):
        scheduler: Scheduler

        @initialize(data=st.data())
        def start(self, data: st.DataObject) -> None:
            between = drawing(data.draw)
            self.scheduler = Scheduler(
                between, draw_specialisation(between, space or Space(), FOR_STEPS), graphs
            )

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
