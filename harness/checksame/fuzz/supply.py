"""Hands each worker of a campaign its next case: of a new specialisation, or of one that it has compiled."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

from checksame.checks import CaseResult
from checksame.fuzz.drawers import Drawers
from checksame.fuzz.pacing import Pace, Visited
from checksame.fuzz.stream import Round, Rounds, Source
from checksame.problem import Case
from checksame.running.runner import Runner

_MOST_REPEATS = 300  # in a row, before the cases count as used up
_MOST_REVISITED = 200  # of the latest specialisations of a worker
_DRAWN_HERE = 8  # cases, while the helper processes load
_Drawn = tuple[Case, Visited | None]  # a failure of an earlier campaign has no specialisation


@dataclass
class _Worker:
    pace: Pace = field(default_factory=Pace)
    waiting: deque[_Drawn] = field(default_factory=deque)  # cases that only this worker may take
    running: Visited | None = None


class CaseSupply:
    """Supplies distinct cases while `goes_on()`, starting with `first`.

    `sources` are by backend, and may lose members on the way.
    """

    def __init__(
        self,
        sources: dict[str, Source],
        seed: int,
        first: Iterable[Case],
        goes_on: Callable[[], bool],
        avoid_declined: bool,
    ) -> None:
        self._avoid_declined = avoid_declined
        self._by_name, self._sources, self._goes_on = sources, list(sources.values()), goes_on
        self._rounds = Rounds(self._sources, seed)
        self._workers: dict[Runner, _Worker] = defaultdict(_Worker)
        self._new: deque[_Drawn] = deque((case, None) for case in first)  # for any worker
        self._seen: set[int] = set()
        self._repeats = 0
        self._drawers = Drawers(0)
        self._being_drawn: deque[tuple[Source, Round, bool]] = deque()
        self.specialisations = 0

    @contextmanager
    def drawing_in(self, helpers: int) -> Iterator[None]:
        """Keep so many helper processes drawing."""
        self._drawers = Drawers(helpers)
        with closing(self._drawers):
            yield

    @property
    def used_up(self) -> bool:
        return self._repeats > _MOST_REPEATS

    @property
    def paces(self) -> Sequence[Pace]:
        return [worker.pace for worker in self._workers.values()]

    def take(self, runner: Runner) -> Case | None:
        worker = self._workers[runner]
        self._sources[:] = self._by_name.values()
        while self._sources and not self.used_up and self._goes_on():
            if again := worker.pace.to_run_again:
                return again
            if drawn := self._next(worker):
                case, worker.running = drawn
                self._repeats = self._repeats + 1 if hash(case) in self._seen else 0
                if not self._repeats:
                    self._seen.add(hash(case))
                    return case
        return None

    def prepare(self) -> None:
        """Draw ahead while the workers are busy."""
        if not self._new and self._sources:
            self._draw_new()
        for worker in self._workers.values():
            if not worker.waiting and (visited := self._to_revisit(worker)):
                self._draw_further(worker, visited)

    def note(self, runner: Runner, ran: CaseResult) -> bool:
        """Update the worker's compile time and the backends' counts from a result.

        Return False if the result is only a rerun for timing, and shows no new failure.
        """
        worker = self._workers[runner]
        if worker.pace.to_run_again:
            first = worker.pace.note_second_run(ran)
            return bool(ran.with_outcome("fail")) and not first.with_outcome("fail")
        worker.pace.note(ran, worker.running)
        for name, result in ran.results.items():
            if source := self._by_name.get(name):
                telling = result.outcome != "unavailable" and result.why != "too_large"
                # A case that was drawn for another backend may need what this one never declared.
                if self._avoid_declined and telling and not source.declared.refusal(ran.case):
                    source.declines.note(ran.case, declined=result.outcome == "unsupported")
                if worker.running and worker.running.source is source:
                    if result.outcome == "unsupported" and not worker.running.declined:
                        self._rounds.note_declined(source, worker.running.specialisation)
                    worker.running.passed += result.outcome == "pass"
                    worker.running.failed += result.outcome in ("fail", "known")
                    worker.running.declined += result.outcome in ("unsupported", "unavailable")
        return True

    def _next(self, worker: _Worker) -> _Drawn | None:
        """Return the worker's next case, or None after drawing some more."""
        if worker.waiting:
            return worker.waiting.popleft()
        if (not self._new or self._new[0][1]) and (visited := self._to_revisit(worker)):
            self._draw_further(worker, visited)
            return None
        if not self._new:
            self._draw_new()
            return None
        _, visited = drawn = self._new.popleft()
        if visited and visited not in worker.pace.visited[-1:]:
            self.specialisations += not visited.taken
            visited.taken = True
            worker.pace.visited.append(visited)
            del worker.pace.visited[:-_MOST_REVISITED]
        while worker.pace.compiles and visited and self._new and self._new[0][1] is visited:
            worker.waiting.append(self._new.popleft())  # or other workers would compile it too
        return drawn

    def _to_revisit(self, worker: _Worker) -> Visited | None:
        """Pick the specialisation whose turn it is, among those that the worker has already run.

        Return None if the worker can afford to compile a new one.
        """
        if worker.pace.affords_another() or self._repeats > _MOST_REPEATS // 2:
            return None
        fruitful = (
            visited
            for visited in worker.pace.visited
            if visited.is_worth_more and any(visited.source is s for s in self._sources)
        )
        return min(fruitful, key=lambda visited: visited.turn, default=None)

    def _draw_new(self) -> None:
        costly = any(pace.compiles for pace in self.paces)
        if self._being_drawn:
            (source, planned, retry), cases = self._being_drawn.popleft(), self._drawers.collect()
        else:
            source, planned, retry = self._rounds.new(costly)
            cases = planned.draw()
        self._new += self._wanted(Visited(source, planned.specialisation), planned, cases, retry)
        while self._drawers.idle and len(self._seen) >= _DRAWN_HERE and not costly:
            self._being_drawn.append(plan := self._rounds.new())
            self._drawers.start(plan[1])

    def _draw_further(self, worker: _Worker, visited: Visited) -> None:
        planned = self._rounds.further(visited.source, visited.specialisation)
        worker.waiting += self._wanted(visited, planned, planned.draw())

    def _wanted(
        self, visited: Visited, planned: Round, cases: list[Case], retry: bool = False
    ) -> list[_Drawn]:
        """Add a round's count to `visited`, and drop the cases that the backend would likely decline."""
        cases = [case for case in cases if retry or not visited.source.declines.avoids(case)]
        if 4 * visited.failed > visited.passed:  # one fault must not use up a specialisation
            cases = visited.source.least_known(cases)
        visited.drawn += planned.count
        visited.declined += not cases
        return [(case, visited) for case in self._rounds.chosen(visited.source, planned, cases)]
