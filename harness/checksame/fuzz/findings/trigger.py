"""Shrinks the magnitudes of a failing case, and says how unusual its values must be."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from checksame.backends import Contract
from checksame.backends.kernel import Output
from checksame.checks import Finding
from checksame.checks.trial import Problem
from checksame.fuzz.findings.trials import Trials
from checksame.judge.explain import Evidence
from checksame.judge.explain.suspect import Suspect, output_shares, shares
from checksame.judge.lse_conventions import LSE_PER_NAT
from checksame.problem import Case
from checksame.problem.values import OFFSET, WITH_STRENGTH
from checksame.reference import Call, truth_of

_WEAKEST = 2.0**-14  # of the strengths tried; it brings the largest scores down to those of normal values
_HALVINGS = 7  # of its 14 octaves, to within 8%
_CLEAR_SHARE = 4.0  # of the bound: the saved case fails by so much, so that it can be explained
_NORMAL_SCORES = 5.0  # standard normal values give scores up to about this


def weakened(case: Case, share: Callable[[Case], float]) -> tuple[Case, Case]:
    """Bisect the case's `strength`. Return the weakest case that fails, and the weakest that fails clearly.

    `share` gives a case's error over its bound, or 0 if it does not fail in the same way.
    """
    if case.values not in WITH_STRENGTH or not (clear := min(_CLEAR_SHARE, share(case))):
        return case, case
    passing, weakest, saved = _WEAKEST, case, case
    for _ in range(_HALVINGS):
        middle = replace(case, strength=float(f"{math.sqrt(passing * weakest.strength):.3g}"))
        if found := share(middle):
            weakest, saved = middle, middle if found >= clear else saved
        else:
            passing = middle.strength
    return weakest, saved


def trigger_line(trials: Trials, finding: Finding, weakest: Case, contract: Contract) -> str:
    """Return the report's "trigger:" line: how extreme the values must be for the fault to show.

    `weakest` is the failing case with the smallest values. Return "" if the answer is not known.
    """
    if weakest.values == "normal":
        return "trigger: ordinary values; q, K and V are standard normal"
    if weakest.values == "offset":
        return f"trigger: V with a mean of {OFFSET * weakest.strength:.2g} or more, and a spread of 1"
    if weakest.values not in WITH_STRENGTH or weakest.steps or finding.check not in ("output", "lse"):
        return ""
    witness = partial(_scores_of_the_worst_row, finding.check, LSE_PER_NAT[contract.lse_base])
    scores = trials.run(weakest, finding.backend, witness=witness)[1]
    if not isinstance(scores, tuple):
        return ""
    least, most = scores
    if max(-least, most) <= _NORMAL_SCORES:
        return f"trigger: ordinary scores, from {least:.2g} to {most:.2g} in the wrong row"
    if weakest.values in ("shifted", "level"):
        extent = f"from scores of {_rounded(most)} {'down' if most < 0 else 'up'}"
    else:
        extent = f"a row whose scores run from {_rounded(least)} to {_rounded(most)}"
    return f"trigger: {extent}; right with smaller ones. Standard normal values give scores within about 5"


def _rounded(score: float) -> str:
    return f"{float(f'{score:.3g}' if abs(score) >= 100 else f'{score:.2g}'):,.10g}"


def _scores_of_the_worst_row(
    check: str, lse_per_nat: float, problem: Problem, outputs: dict[str, Output]
) -> tuple[float, float] | None:
    """Return the least and the largest scale * q . k among the keys that the worst row sees."""
    if not outputs:
        return None
    (output,) = outputs.values()
    call = Call.of(problem.case, problem.tokens, "fp32")
    evidence = Evidence(**vars(call), out=output.out)
    truth = truth_of(evidence)
    largest = output_shares(evidence, truth, output.out)
    if check == "lse" and output.lse is not None:
        lse = output.lse.double() / lse_per_nat
        largest = shares(lse, truth.lse, truth.lse_bound).masked_fill(truth.lse.isinf(), 0)
    suspect = Suspect(evidence, truth, largest)
    row, head = (torch.tensor([n], device=largest.device) for n in (suspect.row, suspect.head))
    excerpt = suspect.excerpt(row, head)
    scores = excerpt.products()[0, 0][~excerpt.hidden[0]]
    return (float(scores.min()), float(scores.max())) if suspect.share > 1 and len(scores) else None
