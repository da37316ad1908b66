"""The cases that come with checksame, and cases picked by name or file."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import torch

from checksame.errors import ChecksameError
from checksame.problem.case import Case
from checksame.problem.case_file import read_cases
from checksame.problem.size import reduced
from checksame.spelling import suggestion

CASES = Path(str(files("checksame.cases")))


@dataclass(frozen=True)
class Selected:
    case: Case
    source: str  # the argument of `checksame check` that runs it again
    reduced: bool = False
    flags: tuple[str, ...] = ()  # that `source` needs beside it

    @property
    def key(self) -> str:
        return self.case.name + " (reduced)" * self.reduced


def named_cases() -> list[Case]:
    return [case for path in sorted(CASES.glob("*.toml")) for case in read_cases(path)]


def select(words: Sequence[str], device: torch.device, full: bool = False) -> list[Selected]:
    """Find the cases that some words name: cases, groups, files or folders. No word means all named cases.

    On a CPU, named cases are reduced unless `full`. Cases from files never are.
    """
    named = named_cases()

    def fit(case: Case) -> Selected:
        small = case if full or device.type != "cpu" else reduced(case)
        return Selected(small, case.name, small != case)

    chosen = [] if words else [fit(case) for case in named]
    for word in words:
        wanted = word.lower().replace("_", "-")
        if matches := [case for case in named if wanted in (case.name, case.name.split("/")[0])]:
            chosen += map(fit, matches)
        else:
            chosen += [Selected(case, str(path)) for path in _files(word, named) for case in read_cases(path)]
    return list(dict.fromkeys(chosen))


def _files(word: str, named: list[Case]) -> list[Path]:
    path = Path(word).expanduser()
    if path.is_dir():
        found = sorted(file for file in path.iterdir() if file.suffix.lower() == ".toml")
        if not found:
            raise ChecksameError(f"{path} holds no .toml file")
        return found
    if path.exists() or path.suffix.lower() == ".toml":
        return [path]
    groups = dict.fromkeys(case.name.split("/")[0] for case in named)
    known = [case.name for case in named] if "/" in word else groups
    raise ChecksameError(f"no case or file is named {word!r}{suggestion(word, known)}")
