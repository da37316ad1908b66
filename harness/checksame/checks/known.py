"""Listed faults: a finding that matches one has the outcome "known", not "fail"."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from checksame.checks.results import Finding
from checksame.errors import ChecksameError
from checksame.problem.case import FEATURES
from checksame.problem.case_file import read_toml
from checksame.problem.named import CASES
from checksame.problem.spelling import suggestion

BUILT_IN_FAULTS = CASES / "known" / "faults.toml"


@dataclass(frozen=True)
class KnownFault:
    title: str
    backends: tuple[str, ...]  # shell patterns
    version: str = "*"  # a pattern for the backend's version
    features: tuple[str, ...] = ()  # the case has all of these
    checks: tuple[str, ...] = ()  # one of these failed; any, if empty
    message: str = ""  # a part of the finding's message

    def matches(self, finding: Finding, version: str) -> bool:
        return (
            any(fnmatchcase(finding.backend, pattern) for pattern in self.backends)
            and fnmatchcase(version, self.version)
            and finding.case.features.issuperset(self.features)
            and (not self.checks or finding.check in self.checks)
            and self.message in finding.message
        )


def load_faults(paths: Sequence[Path] = (BUILT_IN_FAULTS,)) -> list[KnownFault]:
    faults = []
    for path in paths:
        document = read_toml(path)
        entries = document.pop("fault", [])
        if document or not isinstance(entries, list) or not all(isinstance(e, dict) for e in entries):
            raise ChecksameError(f"{path} must hold only [[fault]] tables")
        faults += [_fault(path, entry) for entry in entries]
    return faults


def _fault(path: Path, entry: dict[str, Any]) -> KnownFault:
    keys = [item.name for item in fields(KnownFault)]
    values: dict[str, Any] = {}
    for key, value in entry.items():
        if key not in keys:
            raise ChecksameError(f"{path}: a fault has no key {key!r}{suggestion(key, keys)}")
        several = key in ("backends", "features", "checks")
        words = value if several and isinstance(value, list) else [value]
        if not all(isinstance(word, str) for word in words):
            raise ChecksameError(f"{path}: a fault's {key} must be text, not {value!r}")
        values[key] = tuple(words) if several else value
    if not (values.get("title") and values.get("backends")):
        raise ChecksameError(f"{path}: a fault needs a title and backends")
    for name in values.get("features", ()):
        if name not in FEATURES:
            raise ChecksameError(f"{path}: there is no feature {name!r}{suggestion(name, FEATURES)}")
    return KnownFault(**values)
