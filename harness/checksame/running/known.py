"""Listed faults: a finding that matches one has the outcome "known", not "fail"."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from checksame.checks.results import Finding
from checksame.checks.table import CHECKS
from checksame.errors import ChecksameError
from checksame.judge.explain.evidence import CAUSES
from checksame.problem.case import FEATURE_NAMES, Case, CaseError
from checksame.problem.case_file import settings_from_table
from checksame.problem.named import CASES
from checksame.running.signatures import SIGNATURES
from checksame.schema import Schema, read_toml
from checksame.spelling import suggestion

BUILT_IN_FAULTS = CASES / "known" / "faults.toml"
_FINDING_CHECKS = (*CHECKS, "run", "crash", "hang")  # a finding without an explanation has one as its cause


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

    @property
    def narrows_findings(self) -> bool:
        """Whether the entry has a condition on the finding or its case, other than `cured_by`."""
        return bool(self.features or self.checks or self.message or self.causes or self.signature)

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
        """Return the case with `cured_by` applied. None if there is no cure, or it gives no valid case."""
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


def warnings_about(faults: Sequence[KnownFault]) -> list[str]:
    """Return a warning for each entry that has no condition at all."""
    return [
        f"the known fault {fault.title!r} has no condition, so it hides every failure of "
        f"{', '.join(fault.backends)}; give it features, checks, a message or cured_by"
        for fault in faults
        if not (fault.narrows_findings or fault.cured_by)
    ]


def _fault(entry: dict[str, Any], built_in: bool) -> KnownFault:
    fault = KnownFault(**Schema(readers={"cured_by": _cure}).fields(KnownFault, entry), built_in=built_in)
    if not (fault.title and fault.backends):
        raise ChecksameError("a fault needs a title and backends")
    for what, names, allowed in (
        ("feature", fault.features, FEATURE_NAMES),
        ("check", fault.checks, _FINDING_CHECKS),
        ("cause", fault.causes, (*CAUSES, *_FINDING_CHECKS)),
        ("signature", [fault.signature] if fault.signature else [], tuple(SIGNATURES)),
    ):
        for name in names:
            if name not in allowed:
                raise ChecksameError(f"there is no {what} {name!r}{suggestion(name, allowed)}")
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
