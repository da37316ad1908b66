"""Sorts out a failed result: explains it, and decides whether a known fault accounts for it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from checksame.backends.kernel import Backend
from checksame.checks.flows import FLOW_CHECKS
from checksame.checks.results import Finding, Result
from checksame.checks.trial import Trial
from checksame.judge.explain import explain
from checksame.problem import Case
from checksame.running.known import KnownFault


def explained(finding: Finding, backend: Backend, trial: Trial | None) -> Finding:
    """Return the finding with its cause and explanation added.

    Only a wrong output or LSE of one plain call is explained. Otherwise the cause is the check's name.
    """
    explanation = None
    if finding.kind in ("output", "lse") and finding.check not in FLOW_CHECKS:
        first_run = trial and trial.problem.case == finding.case and not finding.symptom
        output = trial.output if trial and first_run else None
        explanation = explain(replace(finding.subject, checks=()), backend, output)
    if explanation is None:
        return replace(finding, cause=finding.check)
    message = "\n".join([finding.message, *explanation.lines])
    return replace(finding, message=message, cause=explanation.cause, seen=explanation.seen)


def match_known(
    first: Result, version: str, faults: Sequence[KnownFault], run: Callable[[Case], Result]
) -> Result:
    """Mark a failure as known if a listed fault matches it, and no other failure hides behind that fault.

    Where the fault has a cure, `run` tries the cured case. A failure there must match another listed fault;
    if it does not, it is returned in place of the first. An entry that has only a cure matches only if the
    cured case can be run.
    """
    known, result, unused = None, first, list(faults)
    while finding := result.finding:
        fault = next((fault for fault in unused if fault.matches(finding, version)), None)
        if fault is None:
            return result
        unused.remove(fault)
        after = _run_cured(fault, finding.subject, run)
        if after is None and fault.cured_by and not fault.narrows_findings:
            continue
        known = known or replace(result, outcome="known", finding=replace(finding, known=fault.title))
        if after is None:
            break
        result = after
    return known or first


def _run_cured(fault: KnownFault, case: Case, run: Callable[[Case], Result]) -> Result | None:
    """Run the case with the fault's cure applied. Return None if that compares nothing."""
    if (cured := fault.cure(case)) is None:
        return None
    if cured.unused != case.unused:  # the poison check would put the trigger back
        cured = replace(cured, checks=tuple(name for name in cured.checks if name != "poison"))
    result = run(cured)
    return result if result.outcome in ("pass", "fail") else None
