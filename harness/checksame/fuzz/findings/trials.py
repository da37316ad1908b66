"""Runs a failure's variants: in the worker that showed it, or in a process that has run nothing else."""

from collections import deque
from dataclasses import dataclass, field

from checksame.checks import Result
from checksame.errors import ChecksameError
from checksame.problem import Case
from checksame.running.isolation import IsolatedRunner
from checksame.running.runner import Runner, Witness

_REMEMBERED = 5000  # cases of each worker


@dataclass
class Trials:
    """Runs cases on one worker's runner, and remembers them in order."""

    runner: Runner
    history: deque[Case] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))
    _standby: IsolatedRunner | None = None

    def prepare(self) -> None:
        """Start loading a fresh worker. A runner without a worker process has none."""
        if self._standby is None and isinstance(self.runner, IsolatedRunner):
            self._standby = self.runner.standby()

    def run(
        self,
        case: Case,
        backend: str,
        explain: bool = False,
        afresh: bool = False,
        witness: Witness | None = None,
    ) -> tuple[Result, object]:
        """Run a case on one backend. Return its result, and the value that the `witness` callback returned.

        A case with earlier calls always runs in a fresh worker, as with `afresh`.
        """
        if self._standby and (afresh or case.after):
            self._standby.timeout = self.runner.timeout
            try:
                ran = self._standby.run(case, [backend], explain=explain, witness=witness)
            except ChecksameError:  # the backend holds something of which there is only one
                self.close()
            else:
                self._standby.restart()
                return ran.results[backend], ran.witnessed
        self.history.append(case)
        ran = self.runner.run(case, [backend], explain=explain, witness=witness)
        return ran.results[backend], ran.witnessed

    def close(self) -> None:
        if self._standby:
            self._standby.close()
        self._standby = None
