"""Groups failures by cause, so that a common fault is shrunk once and does not hide the next."""

from dataclasses import dataclass, field

from checksame.checks import Finding
from checksame.fuzz.findings.shrinking import kind_of
from checksame.problem import Case

# Causes that one fault takes turns in, from case to case.
_FAMILIES = {"missing-keys": "keys", "extra-keys": "keys", "wrong-keys": "keys", "wrong-page": "keys"}


def traits(case: Case) -> frozenset[str]:
    """What sets a case apart from the plainest. Those that survive shrinking are what the fault needs."""
    present = {
        case.dtype: case.dtype != "fp16",
        "sm_scale": case.sm_scale is not None,
        "scattered": case.page_order != "consecutive" or case.page_gap > 0,
        "batch": len(case.requests) > 1,
        "group": case.group > 1,
        "page size 1": case.page_size == 1,
        "other page size": case.page_size not in (1, 16),
        "long": max(case.kv_lens) > 64,
        "steps": bool(case.steps),
        "serving": bool(case.serving),
        "high pages": case.first_page > 8,
        "extreme scores": case.values in ("shifted", "level"),
    }
    return case.features - {"paged", "causal", "nhd"} | {name for name, there in present.items() if there}


def _family(finding: Finding) -> str:
    return _FAMILIES.get(finding.cause, finding.cause)


@dataclass
class Group:
    finding: Finding  # shrunk
    example: int  # the first that showed it
    seconds: float
    count: int = 1
    witnesses: list[str] = field(default_factory=list)  # the backends that pass its case
    causes: set[str] = field(default_factory=set)  # of larger cases that shrank to this one

    def holds(self, other: Finding) -> bool:
        own = self.finding
        if (other.backend, kind_of(other)) != (own.backend, kind_of(own)):
            return False
        if other.case == own.case or own.cause == "intermittent":
            return True
        if not other.cause or _family(other) in {_family(own), *self.causes}:
            return traits(own.case) <= traits(other.case) | traits(other.subject)
        return "unexplained" in (own.cause, other.cause) and traits(own.case) == traits(other.case)

    def absorb(self, other: Finding) -> None:
        self.causes.add(_family(other))
