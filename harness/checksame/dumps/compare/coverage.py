"""Says what a pass does not cover, so that a comparison of next to nothing is never a plain PASS."""

import os
from collections.abc import Iterable

import numpy as np

from checksame.dumps import names
from checksame.dumps.compare.results import Comparison, DiffResult
from checksame.dumps.entries import Dump, Key
from checksame.dumps.pair.pairing import Pairing


def add_caveats(result: DiffResult, pairing: Pairing) -> None:
    """Set `result.caveats`, and `result.vacuous` where the comparison shows nothing at all."""
    compared = [item for item in result.comparisons if item.elements]
    if result.first_divergence or not compared:
        return
    floats = [item for item in compared if item.pair.a.is_float]
    layers = {item.key.layer for item in floats}
    if lost := {item.key.layer for item in result.missing} - layers - {None}:
        result.caveats.append(f"not compared: {_listed('layer', lost)}")
    if lost := _lost_steps(result, pairing, floats):
        result.caveats.append(f"not compared: {_listed('step', lost)}")
    if _has_attention(item.key for item in result.missing) and not _has_attention(
        item.key for item in floats
    ):
        result.caveats.append("attention's results were not compared")
    if layers <= {None} and all(_has_layers(dump, result) for dump in (result.a, result.b)):
        result.vacuous = "no layer was compared, though both sides have layers (see --mapping and --rename)"
    have_logits = any(_has_logits(dump, result) for dump in (result.a, result.b))
    if pairing.logits_aside or (have_logits and not _compared_logits(result, floats)):
        result.caveats.append("logits were not compared")
    lone = pairing.matching.lone_requests if pairing.matching else (0, 0)
    for side, count in zip("AB", lone, strict=True):
        if count:
            result.caveats.append(f"{count:,} {'request' if count == 1 else 'requests'} ran only in {side}")
    if forked := sum(fork.near_tie and result.options.has_step(fork.step) for fork in result.token_forks):
        which = "1 request was" if forked == 1 else f"{forked:,} requests were"
        result.caveats.append(f"{which} compared only up to a fork at a near tie")
    if blind := next((item for item in compared if item.blind), None):
        result.caveats.append(f"from {blind.key._replace(step=None)} on, {blind.blind}")
    if floats and all(min(item.nans) == item.elements for item in floats):
        result.vacuous = "every floating-point value is NaN, on both sides"
    elif floats and all(map(_is_blank, floats)):
        result.caveats.append("every floating-point value is zero, infinite or NaN")
    if all(_is_one_file(result, item) for item in compared):
        result.caveats.append("A and B are the same files")


def _lost_steps(result: DiffResult, pairing: Pairing, compared: list[Comparison]) -> set[int | None]:
    """Return the steps of which nothing was compared, because one side lacks them."""
    recut = pairing.matching and not pairing.matching.in_place  # then B's steps have other numbers
    lost = {item.key.step for item in result.missing if item.only_in == "a" or not recut}
    return lost - {item.key.step for item in compared} - {None}


def _has_attention(keys: Iterable[Key]) -> bool:
    return any(key.layer is not None and names.is_attention_result(key.name) for key in keys)


def _compared_logits(result: DiffResult, compared: list[Comparison]) -> bool:
    """Return whether logits were compared, under their own name or one that the mapping gave them."""
    renamed = {str(link.a) for link in result.mapping if link.same and names.is_logits(link.b.names[0])}
    return any(names.is_logits(item.key.name) or item.key.name in renamed for item in compared)


def _listed(kind: str, numbers: Iterable[int | None]) -> str:
    known = sorted(number for number in numbers if number is not None)
    return f"{kind} {known[0]}" if len(known) == 1 else f"{len(known)} {kind}s, from {kind} {known[0]} on"


def _has_layers(dump: Dump, result: DiffResult) -> bool:
    return any(
        e.key.layer is not None and e.is_float and result.options.selects(e.key, e.file) for e in dump.entries
    )


def _has_logits(dump: Dump, result: DiffResult) -> bool:
    logits = (e for e in dump.entries if e.key.layer is None and e.is_float and names.is_logits(e.key.name))
    return any(result.options.selects(entry.key, entry.file) for entry in logits)


def _is_blank(item: Comparison) -> bool:
    pieces = item.pair.a.load().pieces()
    return item.status == "identical" and not any(
        (np.isfinite(piece) & (piece != 0)).any() for piece in pieces
    )


def _is_one_file(result: DiffResult, item: Comparison) -> bool:
    a, b = (
        os.path.join(dump.root, entry.file) if os.path.isdir(dump.root) else dump.root
        for dump, entry in ((result.a, item.pair.a), (result.b, item.pair.b))
    )
    return os.path.exists(a) and os.path.exists(b) and os.path.samefile(a, b)
