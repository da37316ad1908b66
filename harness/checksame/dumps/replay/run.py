"""A whole replay: every call of one dump, and other backends on the same inputs."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from checksame.backends import Unavailable, Unsupported
from checksame.backends.kernel import Backend, KernelError
from checksame.backends.registry import choose_device, resolve
from checksame.dumps.attention import InvalidCall, Lacking, NotReplayable
from checksame.dumps.call_verdict import CallVerdict
from checksame.dumps.entries import Dump, DumpProblem, Site
from checksame.dumps.options import Options, PathLike
from checksame.dumps.read.calls import find_sites, read_call
from checksame.dumps.read.formats import Unreadable
from checksame.dumps.read.producers import Progress, read_dump
from checksame.dumps.replay.call_reference import Reference
from checksame.dumps.replay.cases import as_case, save
from checksame.dumps.replay.loading import Loaded, load
from checksame.dumps.replay.results import DUMPED, Replayed, ReplayReport
from checksame.dumps.replay.unknown_options import candidates
from checksame.errors import ChecksameError
from checksame.judge.lse_conventions import natural_lse
from checksame.problem import Batch


def replay(
    dump: PathLike,
    *,
    backends: Any = (),
    device: str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> ReplayReport:
    """Recomputes the dump's attention calls. The options are the flags of `checksame replay`.

    Raises ChecksameError for a bad option or path, and for something that the dump lacks.
    """
    chosen, where = Options(**options), choose_device(device)
    read = read_dump(os.fspath(dump), progress=progress)
    find_sites(read, chosen)
    sites = _selected(read, chosen)
    specs = list(backends) if isinstance(backends, list | tuple) else [backends]
    others = resolve(specs, where).backends if specs else []
    problems = [p for p in read.problems if not (p.key and chosen.rules_out(p.key, p.file))]
    report = ReplayReport(read, [], problems, [other.name for other in others], chosen.details)
    wanted = max(chosen.details, 1)  # causes
    for done, site in enumerate(sites):
        if progress:
            progress("replaying", done, len(sites))
        try:
            report.calls.append(_replay(site, chosen, where, others, explain=wanted > 0))
            wanted -= bool(report.calls[-1].faults)
        except Unreadable as error:
            report.problems.append(DumpProblem(None, site.file, str(error), site.key))
    return report


def _selected(dump: Dump, options: Options) -> list[Site]:
    if not dump.sites and not dump.problems:
        raise ChecksameError(
            f"{dump.root} holds no attention call with its inputs: replay reads ktransformers' q_nope, q_pe "
            "and attn_output, flashinfer's log (FLASHINFER_LOGLEVEL=10), and a recorder's attention calls"
        )
    sites = [site for site in dump.sites if options.selects(site.key, site.file)]
    if dump.sites and not sites:
        raise ChecksameError(f"the options leave none of the {len(dump.sites):,} attention calls")
    return sorted(sites, key=lambda site: (site.key.step or 0, site.key.layer or 0))


def _replay(
    site: Site, options: Options, device: torch.device, others: Sequence[Backend], explain: bool
) -> Replayed:
    try:
        call = load(read_call(site), device, options.precision)
    except Lacking as error:
        raise ChecksameError(str(error)) from error
    except (NotReplayable, InvalidCall) as error:
        return Replayed(site, {DUMPED: refusal(error)})
    reference, found = judge_dumped(call, options, explain)
    result = Replayed(site, {DUMPED: found})
    for backend in others:
        result.judgements[backend.name] = _judge_backend(reference, backend, explain)
    if options.save is not None and result.faults and explain:
        result.saved = saved(reference.call, site, options.save)
    return result


def refusal(error: NotReplayable | InvalidCall) -> CallVerdict:
    return CallVerdict("invalid" if isinstance(error, InvalidCall) else "not replayed", str(error))


def judge_dumped(call: Loaded, options: Options, explain: bool) -> tuple[Reference, CallVerdict]:
    """Judge the dumped result. Options that the dump cannot show get the values that fit it best."""

    def judged(inferred: dict[str, Any], explain: bool) -> tuple[Reference, CallVerdict]:
        changed = replace(dumped, settings={**dumped.settings, **inferred})
        own = load(changed, call.evidence.out.device, options.precision) if inferred else call
        reference = Reference(own, options.strict)
        found = reference.judge(own.evidence.out, own.evidence.lse, explain)
        words = (f"{name}={x:.4g}" if type(x) is float else f"{name}={x}" for name, x in inferred.items())
        return reference, replace(found, inferred=", ".join(words))

    dumped = call.dumped
    if dumped.out is None:
        cause = "it has no result: the run may have died in it"
        return Reference(call, options.strict), CallVerdict("not replayed", cause)
    if not dumped.unknown:
        return judged({}, explain)
    if (by_default := judged({}, False))[1].standing == "right":
        return by_default
    tried = candidates(call) or [{}]
    for inferred in tried:
        if (fitted := judged(inferred, False))[1].standing == "right":
            return fitted
    reference, found = judged(tried[0], explain)
    if found.faulty:
        line = f"the log does not show {', '.join(dumped.unknown)}; no values of them make the result right"
        found = replace(found, lines=(*found.lines, line))
    return reference, found


def saved(call: Loaded, site: Site, folder: PathLike, side: str = "") -> Path | str:
    try:
        return save(call, site.key, Path(folder), side)
    except (NotReplayable, ChecksameError) as error:
        return str(error)


def _judge_backend(reference: Reference, backend: Backend, explain: bool) -> CallVerdict:
    contract = backend.contract
    try:
        case, tokens = as_case(reference.call)
        if reason := contract.refusal(case):
            raise Unsupported(reason)
        if own := list(contract.own_features):
            raise Unsupported(f"applies its own {own[0]}, which the dumped call did not")
        batch = Batch(case, tokens=tokens)
        backend.plan(batch)
        result = backend.run(batch)
    except (NotReplayable, Unsupported, Unavailable) as error:
        return CallVerdict("not replayed", str(error) or "declined")
    except KernelError as error:
        return CallVerdict("wrong", str(error))
    lse = None if result.lse is None else natural_lse(result.lse, contract, tokens.sinks)
    return reference.for_batch(batch, tokens).judge(
        result.out, lse, explain, contract.precision_for(batch.case)
    )
