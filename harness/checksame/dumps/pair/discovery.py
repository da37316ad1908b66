"""Finds the mapping between two runs that name or cut their tensors differently.

A few tokens' rows are read from the first layers of both runs, and tensors whose values agree are linked.
A link holds for every layer, so a broken layer is still paired. What no layer can teach, because the runs
have already parted, is left to `guessing`.
"""

import math
from collections import defaultdict
from itertools import product

import numpy as np

from checksame.dumps import names
from checksame.dumps.dtypes import FLOATS, coarser
from checksame.dumps.entries import Dump
from checksame.dumps.pair import channels
from checksame.dumps.pair.guessing import guessed_links
from checksame.dumps.pair.mapping import Link, Term, template
from checksame.dumps.pair.requests import Matching
from checksame.dumps.pair.samples import Layer, combined, sampled_layers
from checksame.dumps.pair.token_rows import TokenIndex

_OVER_USUAL = 4  # tensors agree if their error is within this multiple of what is usual in their layer
_MOST_NOISE = 0.2
_AS_GOOD = 1.1  # times the error of the best link


def names_differ(a: Dump, b: Dump) -> bool:
    """Return whether a side has a floating-point tensor whose name the other lacks in all layers."""
    held = []
    for dump in (a, b):
        tensors = {e.key[1:3]: e for e in dump.entries if e.is_float and not e.call and len(e.shape) > 1}
        held.append(
            {template(e) for e in tensors.values() if not names.is_attention_weights(e.key.name, e.shape)}
        )
    return held[0] != held[1]


def find_mapping(a: Dump, b: Dump, matching: Matching) -> list[Link]:
    """Return the links that pairing by name would miss or get wrong."""
    layers = sampled_layers(TokenIndex(a, matching.a), TokenIndex(b, matching.b), matching)
    for layer in layers:
        _measure(layer)
    candidates, links = _unrivalled_links(layers, not b.followed, not a.followed), list[Link]()
    _choose(candidates, "a", links)
    _choose([link for link in candidates if not link.a.plain], "b", links)
    # Whether the sides are different code. If nothing agrees, that is taken for two runs of the same tokens.
    has_ids = all(step.ids is not None for run in (matching.a, matching.b) for step in run.steps.values())
    differ = any(link.a != link.b for link in links) if links else has_ids
    links += guessed_links(layers, links, candidates, differ)
    _choose(candidates, "b", links)  # what is left of B are copies
    linked = [name for link in links for name in {*link.a.names, *link.b.names}]
    return [link for link in links if link.a != link.b or not link.same or linked.count(link.a.names[0]) > 1]


def _measure(layer: Layer) -> None:
    """Measure every link that could hold in this layer, and from those that do, the layer's noise."""
    whole_a, whole_b = ([Term((name,)) for name in side] for side in (layer.a, layer.b))
    for terms in (*product(whole_a, [*whole_b, *combined(layer.b)]), *product(combined(layer.a), whole_b)):
        layer.error(Link(*terms))
    close = [link for link, error in layer.errors.items() if error <= _MOST_NOISE]
    open_a = [name for name in layer.a if all(link.a.names != (name,) for link in close)]
    open_b = [name for name in layer.b if all(link.b.names != (name,) for link in close)]
    for name_a, name_b in product(open_a, open_b):
        x, y = layer.a[name_a], layer.b[name_b]
        if x.entry.key.layer is None and x.rows.shape == y.rows.shape:
            continue  # the channels of embeddings and logits have one right order
        if x.rows.shape[1] <= y.rows.shape[1] and y.is_flat:
            if spans := channels.find(x.rows, y.rows, _MOST_NOISE):
                layer.error(Link(Term((name_a,)), Term((name_b,), channels=spans)))
        elif (
            x.rows.shape[1] > y.rows.shape[1]
            and x.is_flat
            and (spans := channels.find(y.rows, x.rows, _MOST_NOISE))
        ):
            layer.error(Link(Term((name_a,), channels=spans), Term((name_b,))))
    best: dict[Term, float] = {}
    for link, error in layer.errors.items():
        best[link.a] = min(error, best.get(link.a, math.inf))
    errors = sorted(error for term, error in best.items() if error <= _MOST_NOISE and not term.operator)
    types = {sample.entry.dtype for sample in (*layer.a.values(), *layer.b.values())}
    roundoff = max((FLOATS[coarser(dtype, "float32") or "float32"].roundoff for dtype in types), default=0.0)
    usual = errors[len(errors) * 3 // 4] if errors else 0.0
    layer.noise = min(_OVER_USUAL * max(usual, roundoff), _MOST_NOISE)


def _unrivalled_links(layers: list[Layer], for_a: bool, for_b: bool) -> list[Link]:
    """Return the links that hold in some layer, less those with a term that fits something else better.

    Tensors can be alike by chance, as a norm's result and its input are. Copies of a tensor fit equally well.
    `for_a` and `for_b` say whether links compete for A's terms and for B's. They do not if the other run was
    fed that side's values, since it then holds copies of them.
    """
    sound = [layer for layer in layers if layer.agreeing()]
    candidates = list(dict.fromkeys(link for layer in sound for link in layer.agreeing()))
    errors = {link: np.log([layer.error(link) + 1e-12 for layer in sound]) for link in candidates}

    def loses(link: Link, rival: Link) -> bool:
        shared = np.isfinite(gaps := errors[link] - errors[rival])
        return bool(shared.any() and gaps[shared].mean() > math.log(_AS_GOOD))

    kept = [
        link
        for link in candidates
        if not any(
            loses(link, rival)
            for rival in candidates
            if (for_a and rival.a == link.a) or (for_b and rival.b == link.b)
        )
    ]
    return sorted(kept, key=lambda link: -np.isfinite(errors[link]).sum())  # those of most layers first


def _choose(candidates: list[Link], side: str, links: list[Link]) -> None:
    """Add a link for each of one side's unlinked tensors, preferring the same name, then unused terms."""
    covered = {name for link in links for name in getattr(link, side).names}
    choices: dict[Term, list[Link]] = defaultdict(list)
    for link in candidates:
        if (term := getattr(link, side)).plain and term.names[0] not in covered:
            choices[term].append(link)
    for own in choices.values():
        used_a, used_b = {link.a for link in links}, {link.b for link in links}
        links.append(min(own, key=lambda link: (link.a != link.b, link.a in used_a or link.b in used_b)))
