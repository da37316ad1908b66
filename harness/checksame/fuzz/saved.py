"""Names the files of a campaign's findings, and reads those of earlier campaigns."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from checksame.checks import Finding
from checksame.problem import Case
from checksame.problem.case_file import digest, read_cases


def case_path(folder: Path, finding: Finding) -> Path:
    return folder / f"{digest(finding.case)}-{_short(finding.backend)}.toml"


def earlier_failures(folder: Path, backends: Iterable[str]) -> list[Case]:
    """Read the cases that were saved in `folder` for these backends, the newest first."""
    paths = {path for name in backends for path in folder.glob(f"{'[0-9a-f]' * 8}-{_short(name)}.toml")}
    newest_first = sorted(paths, key=lambda path: (-path.stat().st_mtime, path))
    return [replace(case, name="") for path in newest_first for case in read_cases(path)]


def _short(backend: str) -> str:
    return re.sub(r"[^\w-]+", "-", re.split("[/:]", backend)[-1], flags=re.ASCII)[:40]
