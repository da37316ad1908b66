"""Listed faults: a finding that matches one has the outcome "known", not "fail"."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from checksame.checks.results import Finding
from checksame.errors import ChecksameError
from checksame.problem.case import FEATURE_NAMES, Case, CaseError
from checksame.problem.case_file import settings_from_table
from checksame.problem.named import CASES
from checksame.running.signatures import SIGNATURES
from checksame.schema import Schema, read_toml
from checksame.spelling import suggestion

BUILT_IN_FAULTS = CASES / "known" / "faults.toml"


@dataclass(frozen=True)
class KnownFault:
    title: str
    backends: tuple[str, ...]  # shell patterns
    version: str = "*"  # a pattern for the backend's version
    features: tuple[str, ...] = ()  # the case has all of these
    checks: tuple[str, ...] = ()  # one of these failed; any, if empty
    message: str = ""  # a part of the finding's message
    causes: tuple[str, ...] = ()  # the explanation has one of these keys; any, if empty
    cured_by: tuple[tuple[str, Any], ...] = ()  # with these fields changed, the case must pass
    built_in: bool = field(default=False, compare=False)  # not the user's to prune, so never called stale
    releases: str = ""  # a range for the first number in the backend's version, such as ">=0.5, <0.7"
    signature: str = ""  # the result is wrong in this way; see signatures.py

    def concerns(self, backend: str, version: str) -> bool:
        named = any(fnmatchcase(backend, pattern) for pattern in self.backends)
        number = re.search(r"\d+(\.\d+)*", version)
        in_range = not self.releases or (number is not None and number[0] in SpecifierSet(self.releases))
        return named and in_range and fnmatchcase(version, self.version)

    def covers(self, finding: Finding, version: str) -> bool:
        """Return whether the finding matches, as far as can be told without its cause and its signatures."""
        return (
            self.concerns(finding.backend, version)
            and finding.subject.features.issuperset(self.features)
            and (not self.checks or finding.check in self.checks or finding.kind in self.checks)
            and self.message in finding.message
        )

    def matches(self, finding: Finding, version: str) -> bool:
        return (
            self.covers(finding, version)
            and (not self.causes or finding.cause in self.causes)
            and (not self.signature or self.signature in finding.signatures)
        )

    def cure(self, case: Case) -> Case | None:
        """None if no cure is listed, or it makes no sense for this case."""
        try:
            return replace(case, **dict(self.cured_by)) if self.cured_by else None
        except CaseError:
            return None


def load_faults(paths: Sequence[Path] = (BUILT_IN_FAULTS,)) -> list[KnownFault]:
    faults = []
    for path in paths:
        document = read_toml(path)
        entries = document.pop("fault", [])
        if document or not isinstance(entries, list) or not all(isinstance(e, dict) for e in entries):
            raise ChecksameError(f"{path} must hold only [[fault]] tables")
        for number, entry in enumerate(entries, start=1):
            try:
                faults.append(_fault(entry, built_in=path == BUILT_IN_FAULTS))
            except ChecksameError as error:
                raise ChecksameError(f"{path}, fault {number}: {error}") from error
    return faults


def _fault(entry: dict[str, Any], built_in: bool) -> KnownFault:
    fault = KnownFault(**Schema(readers={"cured_by": _cure}).fields(KnownFault, entry), built_in=built_in)
    if not (fault.title and fault.backends):
        raise ChecksameError("a fault needs a title and backends")
    for name in fault.features:
        if name not in FEATURE_NAMES:
            raise ChecksameError(f"there is no feature {name!r}{suggestion(name, FEATURE_NAMES)}")
    if fault.signature and fault.signature not in SIGNATURES:
        raise ChecksameError(
            f"there is no signature {fault.signature!r}{suggestion(fault.signature, SIGNATURES)}"
        )
    try:
        SpecifierSet(fault.releases)
    except InvalidSpecifier:
        raise ChecksameError(
            f'releases must be a range such as ">=0.5, <0.7", not {fault.releases!r}'
        ) from None
    return fault


def _cure(table: Any, path: str) -> tuple[tuple[str, Any], ...]:
    if not isinstance(table, dict):
        raise ChecksameError(f"{path} must be a table, such as {{ causal = true }}, not {table!r}")
    try:
        return tuple(settings_from_table(table).items())
    except CaseError as error:
        raise ChecksameError(f"{path}: {error}") from error
