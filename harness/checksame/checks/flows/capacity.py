"""Check a CUDA graph's replay on a batch with more pages than the capacity that it was captured with.

The replay must be right or be refused. Either way, a later replay within the capacity must be right.
"""

from dataclasses import replace

import torch

from checksame.backends import Capacity, Unsupported
from checksame.basics.tensors import bits
from checksame.checks.flows.earlier import keys_within, placed_within
from checksame.checks.trial import NotApplicable, Problem, Trial
from checksame.judge.verdict import Measure
from checksame.problem import Batch


def check(trial: Trial) -> Measure:
    problem = trial.problem.rearranged(
        freed_pages=False, keep_unlisted=True
    )  # the shorter requests read those pages
    contract, grown = trial.contract, problem.batch()
    early_problem, early = _early(problem, grown)
    pages, more = len(early.kv_indices), len(grown.kv_indices)
    if pages == more:
        raise NotApplicable("no request has a page to spare")
    replay = trial.backend.capture(early, Capacity(len(early.kv_lens), len(early.q), pages))
    growth = f"from {pages} to {more} pages"
    try:
        measure = problem.judge(contract).output(replay(grown).out)
    except Unsupported as refusal:
        note = f"refuses to grow {growth}: {refusal}"
    else:
        note = f"the graph survives growing {growth}"
        if measure.wrong:
            return replace(
                measure.prefixed(f"the graph did not refuse to grow {growth}, and "), symptom="output"
            )
    measure = early_problem.judge(contract).output(replay(early).out).prefixed("back within its capacity, ")
    return replace(measure, symptom="output" if measure.wrong else "", notes=(note,))


def _early(problem: Problem, grown: Batch) -> tuple[Problem, Batch]:
    """Return the case with each request cut to as few pages as its queries need."""
    case, tokens = problem.case, problem.tokens
    lengths = [min(r.keys, max(r.queries, case.page_size)) for r in case.requests]
    requests = (
        replace(r, keys=n, prefix=min(r.prefix, n)) for r, n in zip(case.requests, lengths, strict=True)
    )
    short = case.edit(requests=tuple(requests))
    index = torch.from_numpy(keys_within(case, short)).to(problem.device)
    k, v = (bits(x)[index].view(x.dtype) for x in (tokens.k, tokens.v))
    tokens = replace(tokens, k=k, v=v)
    batch = Batch(short, tokens=tokens, host=placed_within(grown.host, short), cache=grown.cache)
    batch.pages, batch.sinks = grown.pages, grown.sinks
    return Problem(short, problem.device, tokens), batch
