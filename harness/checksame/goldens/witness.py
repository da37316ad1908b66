"""Compares a case's recordings with the reference, and with the backends that ran."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor

from checksame.backends.kernel import Output
from checksame.checks import Finding, Measure, Result
from checksame.checks.trial import Problem
from checksame.errors import ChecksameError
from checksame.goldens.inputs import matching, require_same_inputs
from checksame.goldens.store import Recording, read_file, read_folder
from checksame.judge.compare import Comparison
from checksame.problem.describe import briefly
from checksame.problem.named import Selected

RECORDED = " (recorded)"


@dataclass(frozen=True)
class Difference:
    """How far a live backend and a recording are from each other and the reference, on the recorded rows."""

    largest: float
    live_error: float
    recorded_error: float
    share: float  # of twice the bound, since each side has its own rounding


@dataclass(frozen=True)
class RecordedResults:
    """The outcome of one case for each of its recordings."""

    results: dict[str, Result]  # by the recording's label
    differences: dict[tuple[str, str], Difference]  # by live backend and label


def label(recording: Recording) -> str:
    return recording.backend + RECORDED


class Goldens:
    """The recordings of one folder."""

    def __init__(self, folder: Path, named_only: bool = False) -> None:
        """Read the folder. With `named_only`, a user's edited copy of a named case matches no recording."""
        self._folder, self._named_only = folder, named_only
        self._recordings = read_folder(folder)

    def of(self, selected: Selected) -> list[Recording]:
        """Return the recordings of a case."""
        foreign = self._named_only and selected.source != selected.case.name
        return [] if foreign else matching(self._recordings, selected)

    def admit(self, selected: Selected) -> None:
        """Raise ChecksameError if a recording of the case has other inputs."""
        require_same_inputs(self.of(selected), selected.case)

    def require_any(self, chosen: Sequence[Selected]) -> None:
        """Raise ChecksameError if none of the cases has a recording."""
        if not any(map(self.of, chosen)):
            held = list(dict.fromkeys(each.key for each in self._recordings))
            raise ChecksameError(
                f"{self._folder} has no golden of {briefly([each.key for each in chosen])}; "
                f"it holds {briefly(held) or 'none'}"
            )

    def witness(self, selected: Selected) -> "partial[RecordedResults] | None":
        """Return the callback with which `Runner.run` compares the recordings, or None if there are none.

        It holds only file names, since tensors are not sent to a worker process.
        """
        paths = list(dict.fromkeys(each.file.resolve() for each in self.of(selected) if each.file))
        return partial(_compare_files, paths, selected) if paths else None


def _compare_files(
    paths: Sequence[Path], selected: Selected, problem: Problem, outputs: Mapping[str, Output]
) -> RecordedResults:
    held = (recording for path in paths for recording in _read_once(path, _stamp(path)))
    return compare_recordings(matching(held, selected), problem, outputs)


def _stamp(path: Path) -> tuple[int, int]:
    """Return a value that changes whenever the file is rewritten."""
    status = path.stat()
    return status.st_ino, status.st_ctime_ns


@lru_cache(maxsize=32)
def _read_once(path: Path, _stamp: tuple[int, int]) -> list[Recording]:
    return read_file(path)


def compare_recordings(
    recordings: Sequence[Recording], problem: Problem, outputs: Mapping[str, Output]
) -> RecordedResults:
    found = RecordedResults({}, {})
    for recording in recordings:
        name = label(recording)
        comparisons = _comparisons(recording, problem)
        measures = {check: _measure(recording, problem, each) for check, each in comparisons.items()}
        faults = [Finding(name, check, m.fault, problem.case) for check, m in measures.items() if m.fault]
        outcome = Result(name, "fail", finding=faults[0]) if faults else Result(name, "pass")
        outcome.measures = measures
        found.results[name] = outcome
        recorded = comparisons["output"]
        for backend, output in outputs.items():
            live = _rows(output.out.double(), recording)
            pairs = ((live, recorded.got), (live, recorded.want), (recorded.got, recorded.want))
            apart, live_off, recorded_off = (Comparison(a, b, 2 * recorded.bound).largest() for a, b in pairs)
            found.differences[backend, name] = Difference(apart[1], live_off[1], recorded_off[1], apart[0])
    return found


def _rows(tensor: Tensor, recording: Recording) -> Tensor:
    return tensor.flatten(0, 1)[recording.rows.to(tensor.device)]


def _comparisons(recording: Recording, problem: Problem) -> dict[str, Comparison]:
    truth = problem.truth(recording.precision)
    parts = {"output": (recording.out.double(), truth.out, truth.out_bound)}
    if recording.lse is not None:
        in_nats = recording.lse.double() * (math.log(2) if recording.lse_base == "2" else 1)
        parts["lse"] = (in_nats, truth.lse, truth.lse_bound)
    return {
        check: Comparison(got.to(problem.device), _rows(want, recording), _rows(bound, recording))
        for check, (got, want, bound) in parts.items()
    }


def _measure(recording: Recording, problem: Problem, comparison: Comparison) -> Measure:
    share, error = comparison.largest()
    if share <= 1:
        return Measure(share=share, error=error)
    shares = comparison.errors() / comparison.bound
    place = tuple(int(i) for i in torch.unravel_index(shares.argmax().cpu(), shares.shape))
    query, head = divmod(int(recording.rows[place[0]]), problem.case.q_heads)
    return Measure(
        f"the reference departs from what {recording.device} gave, by {share:.3g} times the bound\n"
        f"worst at query {query}, head {head}: recorded {float(comparison.got[place]):.6g}, "
        f"reference {float(comparison.want[place]):.6g}",
        share,
        error,
    )
