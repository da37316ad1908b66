"""Groups failures by fault, so that a common one is shrunk once and does not hide the next."""

from dataclasses import dataclass, field

from checksame.checks import Finding
from checksame.problem import Case

# Causes that one fault takes turns in, from case to case.
_FAMILIES = dict.fromkeys(("missing-keys", "extra-keys", "wrong-keys", "wrong-page", "lost-values"), "keys")


def kind_of(finding: Finding) -> str:
    """Return the finding's kind. A wrong LSE counts as a wrong output, since one fault often causes both."""
    return "output" if finding.kind in ("output", "lse") else finding.kind


def traits(case: Case) -> frozenset[str]:
    """Return the case's features and unusual settings, such as "scattered" pages or "long" requests.

    Those of the plainest case (paged, causal, NHD, fp16) are left out.
    """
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
        "extreme scores": case.values in ("shifted", "level", "sharp", "outliers", "needle"),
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
    needs: frozenset[str] | None = None  # the traits that the fault needs; by default, all of the case's

    def holds(self, other: Finding) -> bool:
        own = self.finding
        if other.backend != own.backend:
            return False
        if own.case.after or other.subject.after:  # stale state spoils later calls in any way
            return bool(own.case.after and other.subject.after)
        if kind_of(other) != kind_of(own):
            return False
        if other.case == own.case or own.cause == "intermittent":
            return True
        needs = traits(own.case) if self.needs is None else self.needs
        causes = {_family(own), *self.causes}
        if "extreme scores" in needs:  # another dtype or scale may reach those too, less well explained
            needs, causes = needs - {"bf16", "sm_scale"}, causes | {"extreme-values"}
        if not other.cause or _family(other) in causes:
            return needs <= traits(other.case) | traits(other.subject)
        return "unexplained" in (own.cause, other.cause) and traits(own.case) == traits(other.case)

    def absorb(self, other: Finding) -> None:
        self.causes.add(_family(other))
