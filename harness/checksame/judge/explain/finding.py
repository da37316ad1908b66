"""Explains a backend's wrong result on a case, running it again where that tells more."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TypeVar

import torch

from checksame.attention import Keeps
from checksame.backends import Unavailable, Unsupported
from checksame.backends.kernel import Backend, KernelError, Output
from checksame.judge.explain.census import (
    Census,
    accounts_for_output,
    confirms,
    lost_values,
    read_census,
    take_census,
)
from checksame.judge.explain.confirm import confirmed, qualified
from checksame.judge.explain.controls import Controls
from checksame.judge.explain.evidence import UNEXPLAINED, Evidence, Explanation, Paging
from checksame.judge.explain.excerpt import Guess
from checksame.judge.explain.lse import explain_lse
from checksame.judge.explain.masks import KEY_CAUSES
from checksame.judge.explain.score_sums import explain_score_sums
from checksame.judge.explain.search import all_guesses, explanation_of, fitting_guesses, search, unexplained
from checksame.judge.explain.suspect import Suspect, output_shares
from checksame.judge.lse_conventions import natural_lse
from checksame.problem import Batch, Case, Tokens
from checksame.reference import Call, truth_of

_Found = TypeVar("_Found")
_SYMPTOMS = (UNEXPLAINED, "nan", "zeros", "empty-rows", "misplaced-output")
_EVEN_WEIGHTS = ("normal", "flat", "offset", "census", "tally")


@torch.no_grad()
def explain(
    case: Case,
    backend: Backend,
    output: Output | None = None,
    tokens: Tokens | None = None,
    seconds: float = 5.0,
) -> Explanation | None:
    """Explain the backend's result, or return None if it is within its bounds. This replaces its plan.

    `seconds` limits the key census, whose cost grows with the square of the length.
    """
    tokens = tokens or Tokens.generate(case, backend.device)
    output = output or _tried(lambda: _run(backend, Batch(case, tokens=tokens)))
    if output is None:
        return None
    evidence = _evidence(case, backend, output, tokens)
    truth = truth_of(evidence)
    largest = output_shares(evidence, truth, evidence.out)

    def rerun(other: Case, values: Tokens) -> Evidence:
        return _evidence(other, backend, _run(backend, Batch(other, tokens=values)), values)

    by_score_sums = partial(explain_score_sums, evidence, partial(rerun, case))
    if not (largest > 1).any():
        of_lse = explain_lse(evidence, truth)
        return (_tried(by_score_sums) if of_lse and of_lse.cause == UNEXPLAINED else None) or of_lse
    suspect = Suspect(evidence, truth, largest)
    if case.attention.gathers and not case.keep_unlisted and _tried(Controls(case, backend, suspect).recurs):
        # Hypotheses take every key to be in its slot.
        return explain(replace(case, keep_unlisted=True), backend, None, tokens, seconds) or _unlisted(
            suspect
        )
    found = search(suspect)
    if found.cause == UNEXPLAINED:
        if shown := _tried(by_score_sums):
            return shown
        suspect, found = _with_16_bit_scores(evidence) or (suspect, found)
    controls = Controls(case, backend, suspect)
    if shown := _tried(controls.high_pages):  # a wrapped address can look like any other fault
        return shown
    standing = [] if found.cause in _SYMPTOMS else fitting_guesses(suspect)
    if (
        standing
        and (held := _tried(partial(confirmed, standing, case, backend.contract, suspect, rerun))) is not None
    ):
        standing, found = held, explanation_of(suspect, held) if held else unexplained(suspect, tested=True)
    if found.cause not in (*_SYMPTOMS, *KEY_CAUSES):
        saturated = found.cause == "scale" and case.values == "shifted"  # equal weights fit a scale near 0
        by_values = _tried(controls.ordinary_values) if saturated else None
        found = by_values or found
    else:
        found = _by_experiment(controls, found, standing, time.monotonic() + seconds)
    if suspect.evidence is not evidence and found.cause != UNEXPLAINED:
        found = _with_line(found, "the bound is here the one for 16-bit scores")
    if found.cause in _SYMPTOMS:
        return found
    return _tried(partial(qualified, found, case, backend.contract, suspect, rerun)) or found


def _unlisted(suspect: Suspect) -> Explanation:
    line = f"{suspect.where}: right only if the slots that no list names hold their keys too"
    return Explanation("unused-slots", "lets slots that no list names reach the output", (line,))


def _by_experiment(
    controls: Controls, found: Explanation, standing: list[Guess], deadline: float
) -> Explanation:
    """Refine an explanation by rerunning the kernel, in control experiments and a key census.

    They look for the cause if `found` is only a symptom, and for the exact keys if it names the
    hypotheses in `standing`.
    """
    suspect, symptom = controls.suspect, found.cause in _SYMPTOMS
    if symptom and (shown := _tried(controls.unwritten) or _tried(controls.unused_slots)):
        return shown
    census = _tried(lambda: take_census(controls.case, controls.backend, suspect, deadline))
    counted = read_census(census, suspect) if census else None
    if census and counted:
        if not symptom and (held := _held_to_census(standing, census, suspect)):
            return replace(counted, summary=held.summary, lines=(*counted.lines, *held.lines))
        if accounts_for_output(census, suspect):
            return _with_line(counted, "a key census shows this, and those keys reproduce the wrong output")
        if shown := lost_values(census, suspect):
            return shown
        found = _with_line(
            counted, "a key census shows this, but those keys alone do not give the wrong output"
        )
    elif census:
        biased = bool(controls.case.attention.lacking(Keeps.ZERO_SCORES))
        even = controls.case.values in _EVEN_WEIGHTS
        if even and biased and found.cause == "extra-keys":  # a census has no bias, so may run another kernel
            return _with_line(found, "with q = 0 and plain scores, every row saw the right keys")
        if not symptom and (biased or not even):
            # Where a few keys hold all the weight, the loss of many others fits almost any small error.
            found, symptom = unexplained(suspect), True
        found = _with_line(found, "in a key census, with q = 0, every row saw the right keys")
    if symptom and (shown := _tried(controls.equal_scales) or _tried(controls.plain_cache)):
        return shown
    if symptom and (shown := _tried(controls.circumstances) or _tried(controls.ordinary_values)):
        if found.cause == UNEXPLAINED:
            found = replace(found, lines=found.lines[1:])
        return replace(shown, lines=(*shown.lines, *found.lines))
    return found


def _held_to_census(standing: list[Guess], census: Census, suspect: Suspect) -> Explanation | None:
    """Explain by the wrong masks that match the key census. Those `standing` so far come first.

    Masks that match in all rows are preferred to those that match only in the wrong rows.
    """
    masks = (guess for guess in chain(standing[:1], all_guesses(suspect)) if guess.cause in KEY_CAUSES)
    fitting = {g.summary: g for g in masks if confirms(census, suspect, g) and suspect.reproduced_by(g)}
    everywhere = [g for g in fitting.values() if confirms(census, suspect, g, right_rows_too=True)]
    if not (held := everywhere or list(fitting.values())):
        return None
    if held[0].summary == standing[0].summary:  # rivals that other inputs have ruled out stay out
        held = [guess for guess in standing if any(guess.summary == other.summary for other in held)]
    explained = explanation_of(suspect, held)
    return explained if everywhere else _with_line(explained, "only these rows: the others do not fit that")


def _with_line(explanation: Explanation, line: str) -> Explanation:
    return replace(explanation, lines=(*explanation.lines, line))


def _with_16_bit_scores(evidence: Evidence) -> tuple[Suspect, Explanation] | None:
    """Search again with the bound for 16-bit scores: a faulty kernel may also be imprecise."""
    evidence = evidence.at_precision("low")
    truth = truth_of(evidence)
    largest = output_shares(evidence, truth, evidence.out)
    if not (largest > 1).any():
        return None
    suspect = Suspect(evidence, truth, largest)
    found = search(suspect)
    return None if found.cause == UNEXPLAINED else (suspect, found)


def _tried(experiment: Callable[[], _Found]) -> _Found | None:
    """Run an experiment. Return None if the kernel declines it or raises, since that shows nothing."""
    try:
        return experiment()
    except (KernelError, Unsupported, Unavailable):
        return None


def _run(backend: Backend, batch: Batch) -> Output:
    backend.plan(batch)
    return backend.run(batch)


def _evidence(case: Case, backend: Backend, output: Output, tokens: Tokens) -> Evidence:
    contract = backend.contract.for_case(case)
    lse = None if output.lse is None else natural_lse(output.lse, contract, tokens.sinks)
    return Evidence(
        **vars(Call.of(case, tokens, contract.precision)),
        out=output.out.clone(),  # a kernel may give the same buffer again
        lse=lse,
        paging=paging_of(Batch(case, tokens=tokens)),
        judge_empty_rows=contract.empty_out == 0,
    )


def paging_of(batch: Batch) -> Paging:
    host, first = batch.host, batch.case.first_page
    pages = [host.kv_indices[a:b].tolist() for a, b in zip(host.kv_indptr, host.kv_indptr[1:], strict=False)]
    k, v = batch.cache.read(slice(first, None))
    return Paging(batch.page_size, pages, k, v, first)
