"""Records backends' outputs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from checksame.backends.kernel import Output
from checksame.checks import CaseResult
from checksame.checks.trial import Problem
from checksame.errors import ChecksameError
from checksame.goldens.inputs import input_digest, matching, require_same_inputs, sampled_rows
from checksame.goldens.store import Recording, locked, path_of, read_file, write_file
from checksame.problem import Case
from checksame.problem.case_file import to_table
from checksame.problem.named import Selected
from checksame.problem.size import reduced
from checksame.reference import Precision
from checksame.running.runner import Runner


@dataclass(frozen=True)
class _Sample:
    digest: str
    rows: np.ndarray
    outputs: dict[str, tuple[np.ndarray, torch.dtype, np.ndarray | None]]  # out as bytes, its dtype, LSE


def with_reduced_variants(chosen: Iterable[Selected]) -> list[Selected]:
    """Add the reduced variant of each large named case, since that is what a CPU runs."""
    variants = []
    for selected in chosen:
        variants.append(selected)
        if selected.source == selected.case.name and (small := reduced(selected.case)) != selected.case:
            variants.append(Selected(small, selected.source, reduced=True))
    return variants


def record(runner: Runner, selected: Selected) -> tuple[CaseResult, list[Recording]]:
    """Run a case, and return its result with a recording for each backend that passed."""
    ran = runner.run(replace(selected.case, checks=(), serving=None), witness=_sample)
    sample: _Sample | None = ran.witnessed
    if sample is None or not len(sample.rows):
        return ran, []
    shared = {
        "torch": str(torch.__version__),
        "cuda": str(torch.version.cuda),
        "checksame": version("checksame"),
    }
    recordings = []
    for backend in runner.backends:
        if backend.name in sample.outputs and ran.results[backend.name].outcome == "pass":
            out, dtype, lse = sample.outputs[backend.name]
            if selected.case.sinks and not backend.contract.lse_sinks:
                lse = None  # a recorded LSE always counts the sinks
            recordings.append(
                Recording(
                    backend=backend.name,
                    name=selected.case.name,
                    reduced=selected.reduced,
                    case=to_table(selected.case),
                    digest=sample.digest,
                    versions={"backend": backend.version, **shared},
                    device=runner.device_name,
                    precision="low"
                    if ran.results[backend.name].lower_precision
                    else runner.call(_declared_precision, backend.name, selected.case),
                    lse_base=backend.contract.lse_base,
                    rows=torch.from_numpy(sample.rows),
                    out=torch.from_numpy(out).view(dtype),
                    lse=None if lse is None else torch.from_numpy(lse),
                )
            )
    return ran, recordings


def _declared_precision(runner: Runner, name: str, case: Case) -> Precision:
    """Return a backend's precision class for a case. If a function chooses it, only the worker has that."""
    return runner.backend(name).contract.precision_for(case)


def _sample(problem: Problem, outputs: Mapping[str, Output]) -> _Sample:
    rows = sampled_rows(problem.case, problem.truth("fp32").empty_rows)
    kept = {}
    for name, output in outputs.items():
        out = output.out.contiguous().view(torch.uint8).flatten(0, 1).cpu().numpy()[rows]
        lse = None if output.lse is None else output.lse.float().flatten().cpu().numpy()[rows]
        kept[name] = (out, output.out.dtype, lse)
    return _Sample(input_digest(problem.case, problem.tokens), rows, kept)


def require_unique_names(chosen: Sequence[Selected]) -> None:
    """Raise if two different cases share a name, since a golden is found by that name."""
    first_of: dict[str, Selected] = {}
    for selected in chosen:
        first = first_of.setdefault(selected.key, selected)
        if first.case != selected.case:
            raise ChecksameError(
                f"{first.source} and {selected.source} both have a case named {selected.case.name}, "
                "and a golden is found by that name: give one another name"
            )


def read_backends(folder: Path, backends: Sequence[str]) -> list[Recording]:
    """Return the recordings that the folder already has of these backends."""
    return [each for name in backends if (path := path_of(folder, name)).exists() for each in read_file(path)]


def refuse_stale(folder: Path, backends: Sequence[str], chosen: Sequence[Selected]) -> None:
    """Raise if recording would replace a golden of other inputs."""
    held = read_backends(folder, backends)
    for selected in chosen:
        require_same_inputs(matching(held, selected), selected.case)


def store(folder: Path, recording: Recording) -> Path:
    """Add a recording to its backend's file, which keeps those of other cases. Return the file."""
    path = path_of(folder, recording.backend)
    with locked(folder):
        held = read_backends(folder, [recording.backend])
        write_file(path, [*(each for each in held if each.key != recording.key), recording])
    return path
