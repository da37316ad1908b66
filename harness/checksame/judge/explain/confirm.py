"""Tries the hypotheses that fit one wrong output on other inputs, before any is named as its cause.

Many fit by chance: pages of twins hold equal values, two masks agree on a tiny request, and a drifting sum
looks like a constant factor while all of V has one mean.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice

import torch

from checksame.attention import OPTIONAL
from checksame.backends import Contract
from checksame.basics.tensors import ragged
from checksame.errors import CaseError
from checksame.judge.explain.evidence import Evidence, Explanation
from checksame.judge.explain.excerpt import Guess
from checksame.judge.explain.masks import KEY_CAUSES
from checksame.judge.explain.search import all_guesses, fitting_guesses
from checksame.judge.explain.suspect import Suspect, output_shares
from checksame.problem import Case, Tokens
from checksame.problem.describe import describe_lengths
from checksame.problem.examples import example_case
from checksame.problem.values import WITH_STRENGTH
from checksame.reference import rounding_of, truth_of

Run = Callable[[Case, Tokens], Evidence]  # runs the kernel on a case with these values
_LARGER = ((3, 7), (9, 40), (0, 5))  # queries and keys to add to a request
_MOST_SIMPLER = 4
_CLEAR_SHARE = 2.0  # of the bound; a smaller error refutes no hypothesis
_GEOMETRY = ("kind", "q_heads", "kv_heads", "head_dim", "v_head_dim", "dtype", "page_size", "layout")


def confirmed(
    guesses: list[Guess], case: Case, contract: Contract, suspect: Suspect, run: Run
) -> list[Guess]:
    """Return the hypotheses that hold on other inputs too, starting from `guesses`, which fit this one.

    The list is empty if none holds, or if they have different causes.
    """
    if any(guess.cause not in KEY_CAUSES for guess in guesses):  # the key census is the test of those
        others = [_rerun(case, values, suspect, run) for values in _other_values(case)]
        held = [guess for guess in guesses if _holds(guess, suspect, others)]
        held = held or [guess for guess in guesses if guess.cause in KEY_CAUSES]
        if not held:  # another input may show what this one hid
            found = (guess for other in others if other.share > 1 for guess in fitting_guesses(other))
            held = [guess for guess in found if _holds(guess, suspect, others)][:1]
        guesses = [_own(guess, suspect) or guess for guess in held]
    similar = [other for _, other in _on_similar_inputs(case, contract, suspect, run)] if guesses else []
    wrong = [other for other in similar if other.share > _CLEAR_SHARE]
    if wrong and all(_is_contradicted(guess, other) for guess in guesses for other in wrong):
        own = (_own(guess, suspect) for other in wrong for guess in fitting_guesses(other))
        better = [guess for guess in own if guess and suspect.reproduced_by(guess)][:1]
        guesses = better or [
            guess for guess in guesses if guess.cause not in KEY_CAUSES
        ]  # held on other values
    for other in chain(similar, _on_examples(case, contract, suspect.got.device, run)) if guesses[1:] else ():
        if other.share > 1:
            guesses = [guess for guess in guesses if _reproduces(guess, other)] or guesses
        else:
            guesses = [guess for guess in guesses if not _is_refuted(guess, other)] or guesses
        if len(guesses) == 1:
            break
    # Masks that no input tells apart describe the same lost keys. Other rivals leave the cause open.
    causes = {"keys" if guess.cause in KEY_CAUSES else guess.cause for guess in guesses}
    return guesses if len(causes) == 1 else []


def qualified(found: Explanation, case: Case, contract: Contract, suspect: Suspect, run: Run) -> Explanation:
    """Add a line to the explanation if the named mistake needs a further condition to show.

    That is so if the kernel is right on a similar input, where the mistake alone would make it wrong.
    """
    if not suspect.keys or (guess := _named(found.summary, suspect)) is None:
        return found
    for how, other in _on_similar_inputs(case, contract, suspect, run):
        if other.share <= 1 and _is_refuted(guess, other):
            line = f"the fault needs a further condition: it is right with {how}, where that kernel is not"
            return replace(found, lines=(*found.lines, line))
    return found


def _on_similar_inputs(
    case: Case, contract: Contract, suspect: Suspect, run: Run
) -> Iterator[tuple[str, Suspect]]:
    """Run the kernel on longer requests and simpler masks. Yield what was changed, and the result."""
    longer = ((describe_lengths(c.qo_lens, c.kv_lens), c) for c in _larger_requests(case, contract, suspect))
    for how, near in chain(longer, islice(_with_simpler_lists(case), _MOST_SIMPLER)):
        if not contract.refusal(near):
            yield how, _rerun(near, near, suspect, run)


def _on_examples(case: Case, contract: Contract, device: torch.device, run: Run) -> Iterator[Suspect]:
    """Run the kernel on each feature's example, in which its mistakes differ. Yield each wrong request."""
    for kind in (type(feature) for feature in case.attention.features if isinstance(feature, OPTIONAL)):
        try:
            near = replace(example_case(kind), **{key: getattr(case, key) for key in _GEOMETRY})
        except CaseError:
            continue
        if not contract.refusal(near):
            truth = truth_of(evidence := run(near, Tokens.generate(near, device)))
            shares = output_shares(evidence, truth, evidence.out)
            request = torch.from_numpy(ragged(near.qo_lens)[0]).to(device)[:, None]
            each = (
                Suspect(evidence, truth, shares.where(request == n, 0)) for n in range(len(near.requests))
            )
            yield from (other for other in each if other.share > 1)


def _is_contradicted(guess: Guess, wrong: Suspect) -> bool:
    """Return whether the hypothesis fails on another wrong output.

    One with numbers that were fitted to the first output, such as a key's, says nothing of another.
    """
    return (own := _own(guess, wrong)) is not None and not wrong.agrees_with(own)


def _is_refuted(guess: Guess, right: Suspect) -> bool:
    """Return whether the hypothesis would spoil some row of a request that the kernel got right."""
    right.wrong = torch.ones_like(right.wrong)  # a hypothesis is tested on the rows that are marked wrong
    return bool(right.keys) and (own := _own(guess, right)) is not None and not right.agrees_with(own)


def _with_simpler_lists(case: Case) -> Iterator[tuple[str, Case]]:
    """Yield variants of the case in which a feature's list is simpler, such as with one span fewer.

    Only lists change, since other changes could make the kernel recompile.
    """
    for feature in case.attention.features:
        for simpler in feature.simpler(case.shape):
            changed = {key: x for key, x in simpler.settings().items() if feature.settings()[key] != x}
            if changed and all(isinstance(x, tuple) for x in changed.values()):
                with suppress(CaseError):
                    yield f"simpler {' and '.join(changed)}", case.edit(**changed)


def _other_values(case: Case) -> Iterator[Case]:
    """Yield the same layout with other values: its own pattern, a shifted V, and standard normals.

    Twin requests get different values. A fault of large scores may not show under a new seed, so the first
    case keeps the seed and changes only the magnitude.
    """
    first_free = max(request.id for request in case.requests) + 1
    ids = [request.id for request in case.requests]
    requests = (
        r if ids.index(r.id) == n else replace(r, id=first_free + n) for n, r in enumerate(case.requests)
    )
    fresh = case.edit(requests=tuple(requests), tensors="", seed=(case.seed + 1) % 2**63)
    other_mean = replace(
        fresh, values="offset", strength=0.7 * case.strength if case.values == "offset" else 0.7
    )
    if case.values in WITH_STRENGTH:
        yield replace(fresh, seed=case.seed, strength=case.strength * (1.25 if case.strength < 0.8 else 0.95))
    yield from dict.fromkeys([fresh, other_mean, replace(fresh, values="normal", strength=1.0)])


def _larger_requests(case: Case, contract: Contract, suspect: Suspect) -> Iterator[Case]:
    for queries, keys in _LARGER:
        requests, more = list(case.requests), 0 if contract.equal_queries else queries
        old = requests[suspect.request]
        requests[suspect.request] = replace(old, queries=old.queries + more, keys=old.keys + keys)
        with suppress(CaseError):
            yield case.edit(requests=tuple(requests), tensors="")


def _rerun(case: Case, values: Case, suspect: Suspect, run: Run) -> Suspect:
    """Run the case with the tensors of `values`, and pick out the suspect's request.

    If the shapes are the same, the rows that were wrong before are judged too, even where they are right now.
    """
    tokens = Tokens.generate(values, suspect.got.device)
    rounding = rounding_of(values, tokens, suspect.evidence.rounding.precision)
    evidence = replace(run(case, tokens), rounding=rounding)
    truth, start = truth_of(evidence), suspect.query_span.start
    span = slice(start, start + case.qo_lens[suspect.request])
    shares = output_shares(evidence, truth, evidence.out)
    largest = torch.full_like(shares, -1)
    largest[span] = shares[span]
    if same_shapes := case.qo_lens == tuple(suspect.evidence.qo_lens):
        largest[span] = largest[span].masked_fill(~suspect.wrong & (shares[span] <= 1), -1)
    other = Suspect(evidence, truth, largest)
    if same_shapes and other.share <= 1:
        other.wrong = suspect.wrong
    return other


def _own(guess: Guess, suspect: Suspect) -> Guess | None:
    """Rebuild a hypothesis for another suspect, since some hypotheses hold their own suspect's tensors."""
    return _named(guess.summary, suspect)


def _named(summary: str, suspect: Suspect) -> Guess | None:
    return next((guess for guess in all_guesses(suspect) if guess.summary == summary), None)


def _reproduces(guess: Guess, suspect: Suspect) -> bool:
    return (own := _own(guess, suspect)) is not None and suspect.reproduced_by(own)


def _holds(guess: Guess, first: Suspect, others: list[Suspect]) -> bool:
    """Return whether a hypothesis agrees with the kernel on all inputs, and explains two wrong outputs."""
    telling = 0
    for suspect in (first, *others):
        own = guess if suspect.agrees_with(guess) else _own(guess, suspect)
        if own is None or not suspect.agrees_with(own):
            return False
        telling += suspect.share > 1 and suspect.reproduced_by(own)
    return telling > 1
