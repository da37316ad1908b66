"""Finds the mapping between two runs that name or cut their tensors differently.

A few tokens' rows are read from the first layers of both runs, and tensors whose values agree are linked.
A link holds for every layer, so a broken layer is still paired. What no layer can teach, because the runs
have already parted, is paired by name or by its role in the layer.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise, product

import numpy as np

from checksame.dumps import names
from checksame.dumps.dtypes import FLOATS, coarser, decode
from checksame.dumps.entries import Dump, Entry
from checksame.dumps.pair import channels
from checksame.dumps.pair.mapping import Link, Term, template
from checksame.dumps.pair.requests import Matching
from checksame.dumps.pair.token_rows import TokenIndex

_TOKENS, _LAYERS = 16, 3  # that are read; a name is looked for in its first few layers
_RELATED = 0.5  # a larger error leaves no sign that two tensors are the same thing
_OVER_USUAL = 4  # tensors agree if their error is within this multiple of what is usual in their layer
_MOST_NOISE = 0.2
_AS_GOOD = 1.1  # times the error of the best link


@dataclass
class _Sample:
    """Some tokens' rows of one tensor in one layer."""

    entry: Entry
    rows: np.ndarray  # [tokens, channels]; NaN for tokens that the tensor has no row for
    is_flat: bool  # a row is the tensor's last axis, so that some of its channels can be taken


@dataclass
class _Layer:
    a: dict[str, _Sample]  # by template, in execution order
    b: dict[str, _Sample]
    errors: dict[Link, float] = field(default_factory=dict)
    noise: float = 0.0  # the largest error that counts as agreement

    def error(self, link: Link) -> float:
        """Return the relative error between the link's two terms in this layer.

        It is infinity if this layer lacks one of the tensors, or their widths differ.
        """
        if link not in self.errors:
            x, y = _values(link.a, self.a), _values(link.b, self.b)
            fits = x is not None and y is not None and x.shape == y.shape
            self.errors[link] = channels.error(x, y) if x is not None and y is not None and fits else math.inf
        return self.errors[link]

    def agreeing(self) -> list[Link]:
        return [link for link, error in self.errors.items() if error <= self.noise]

    def agrees_in(self, names_a: list[str]) -> bool:
        return any(name in names_a for link in self.agreeing() for name in link.a.names)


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
    layers = _sampled_layers(TokenIndex(a, matching.a), TokenIndex(b, matching.b), matching)
    for layer in layers:
        _measure(layer)
    candidates, links = _unrivalled_links(layers, not b.followed, not a.followed), list[Link]()
    _choose(candidates, "a", links)
    _choose([link for link in candidates if not link.a.plain], "b", links)
    differ = any(link.a != link.b for link in links)  # if not, both sides are the same code
    links += _guessed_links(layers, links, differ)
    _choose(candidates, "b", links)  # what is left of B are copies
    linked = [name for link in links for name in {*link.a.names, *link.b.names}]
    return [link for link in links if link.a != link.b or not link.same or linked.count(link.a.names[0]) > 1]


def _sampled_layers(a: TokenIndex, b: TokenIndex, matching: Matching) -> list[_Layer]:
    """Return the layers that are worth reading, in order, and then the tensors outside all layers."""
    matched = np.flatnonzero(matching.of_a >= 0)
    steps = [matching.a.step[token] for token in matched.tolist()]
    # Each step's last token is among those read, since it has logits.
    last = matched[[at for at, step in enumerate(steps) if steps[at + 1 : at + 2] != [step]]]
    tokens = np.union1d(last[: _TOKENS // 2], matched[:: len(matched) // _TOKENS + 1])
    seen: dict[str, set[int | None]] = defaultdict(set)
    for key, series in sorted([*a.series.items(), *b.series.items()], key=lambda item: item[0].layer or 0):
        layers = seen[template(next(iter(series.values())))]
        layers |= {key.layer} if len(layers) < _LAYERS else set()
    wanted = sorted(set().union(*seen.values()), key=lambda layer: math.inf if layer is None else layer)
    return [_Layer(_samples(a, layer, tokens), _samples(b, layer, matching.of_a[tokens])) for layer in wanted]


def _samples(index: TokenIndex, layer: int | None, tokens: np.ndarray) -> dict[str, _Sample]:
    found: dict[str, _Sample] = {}
    for key, series in index.series.items():
        first = next(iter(series.values()))
        if key.layer != layer or key.occurrence or not first.is_float or not (rows := index.rows(series)):
            continue
        row_shapes = {rows[step].row_shape(entry.shape) for step, entry in series.items()}
        width = math.prod(row_shape := row_shapes.pop())
        if row_shapes or width < 2 or names.is_attention_weights(key.name, first.shape):
            continue
        values = np.full((len(tokens), width), np.nan, np.float32)
        for step in {index.run.step[token] for token in tokens.tolist()} & series.keys():
            targets, places = np.nonzero(tokens[:, None] == rows[step].tokens)
            taken = decode(rows[step].take(series[step].raw(), places), first.dtype).reshape(-1, width)
            values[targets] = np.where(np.isfinite(taken), taken, 0)  # garbage is unrelated, and not absent
        found.setdefault(template(first), _Sample(first, values, width == row_shape[-1]))
    return dict(
        sorted(found.items(), key=lambda item: (item[1].entry.sequence or 0, names.role(item[0]), item[0]))
    )


def _values(term: Term, samples: dict[str, _Sample]) -> np.ndarray | None:
    parts = [samples[name].rows for name in term.names if name in samples]
    if len(parts) < len(term.names) or len({part.shape for part in parts}) > 1:
        return None
    return term.of(parts) if all(span[-1] < parts[0].shape[1] for span in term.channels) else None


def _measure(layer: _Layer) -> None:
    """Measure every link that could hold in this layer, and from those that do, the layer's noise."""
    whole_a, whole_b = ([Term((name,)) for name in side] for side in (layer.a, layer.b))
    for terms in (*product(whole_a, [*whole_b, *_combined(layer.b)]), *product(_combined(layer.a), whole_b)):
        layer.error(Link(*terms))
    close = [link for link, error in layer.errors.items() if error <= _MOST_NOISE]
    open_a = [name for name in layer.a if all(link.a.names != (name,) for link in close)]
    open_b = [name for name in layer.b if all(link.b.names != (name,) for link in close)]
    for name_a, name_b in product(open_a, open_b):
        x, y = layer.a[name_a], layer.b[name_b]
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


def _combined(samples: dict[str, _Sample]) -> Iterator[Term]:
    """Yield the sum of a module's two results, as in `(hidden, residual)`, and products of neighbours."""
    for first, second in pairwise(samples):
        if samples[first].entry.shape == samples[second].entry.shape:
            yield Term((first, second), "*")
    for first, second in product(samples, samples):
        one_module = second == f"{first.removesuffix('.0')}.1" or (
            names.last_word(second) == "residual" and first != second and names.role(first)[0] > names.MLP
        )
        if one_module and samples[first].entry.shape == samples[second].entry.shape:
            yield Term((first, second), "+")


def _unrivalled_links(layers: list[_Layer], for_a: bool, for_b: bool) -> list[Link]:
    """Return the links that match in some layer, except those whose term has a better match in another link.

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


def _guessed_links(layers: list[_Layer], found: list[Link], differ: bool) -> list[Link]:
    """Link tensors whose values agree in no layer, so that a fault in every layer is still compared.

    If two tensors' values are unrelated and later tensors agree again, the two are not counterparts.
    """
    links: list[Link] = []
    for at, layer in enumerate(layers):
        for name in (name for name in layer.a if all(name not in earlier.a for earlier in layers[:at])):
            taken_a, taken_b = (
                {own for link in (*found, *links) for own in getattr(link, side).names} for side in "ab"
            )
            if name in taken_a:
                continue
            free = [Term((other,)) for other in layer.b if other not in taken_b]
            sums = [t for t in _combined(layer.b) if t.operator == "+" and t.names[1] not in taken_b]
            parts = _free_channels(
                [link.b for link in (*found, *links)], layer.a[name].rows.shape[1], layer.b
            )
            options = [Link(Term((name,)), term) for term in (*sums, *free, *parts)]
            options = [link for link in options if _alike(link, layer) and (differ or link.a == link.b)]
            if not options:
                continue
            link = min(options, key=lambda link: (min(layer.error(link), _RELATED), link.a != link.b))
            related_namesakes = link.a == link.b and layer.error(link) < _RELATED
            if not differ or related_namesakes or not _agrees_after(name, layer, layers[at + 1 :]):
                links.append(link)
            elif link.a == link.b:
                links.append(Link(link.a, link.b, same=False))
    return links


def _free_channels(linked: list[Term], width: int, samples: dict[str, _Sample]) -> Iterator[Term]:
    """Yield candidate slices of fused tensors, such as QKV, that are only partly matched to the other dump.

    Each is the tensor's first `width` unmatched channels, if those are contiguous.
    """
    for name in dict.fromkeys(term.names[0] for term in linked if term.channels and term.names[0] in samples):
        used = [span for term in linked if term.names == (name,) for span in term.channels]
        left = np.setdiff1d(np.arange(samples[name].rows.shape[1]), np.concatenate(used))[:width]
        if len(left) == width == left[-1] - left[0] + 1:
            yield Term((name,), channels=(range(left[0], left[-1] + 1),))


def _alike(link: Link, layer: _Layer) -> bool:
    """Return whether a link's terms share a name, or share a width and have related values or one role."""
    error, name, other = layer.error(link), link.a.names[0], link.b.names[0]
    both_logits = _may_be_logits(name, layer.a) and _may_be_logits(other, layer.b)
    same_role = both_logits or names.role(name) == names.role(other)
    return link.a == link.b or error < _RELATED or (error < math.inf and same_role)


def _may_be_logits(name: str, samples: dict[str, _Sample]) -> bool:
    """Return whether the name says so, or outside the layers the tensor is wider than the hidden state."""
    own, hidden = samples[name], next(iter(samples.values()))
    widest = own.rows.shape[1] == max(sample.rows.shape[1] for sample in samples.values())
    is_wide = widest and own.rows.shape[1] > hidden.rows.shape[1]
    return names.is_logits(name) or (own.entry.key.layer is None and is_wide)


def _agrees_after(name: str, layer: _Layer, later: list[_Layer]) -> bool:
    """Return whether the end of this layer agrees, or the next layer, or after the last the model's end."""
    order = list(layer.a)
    after = order[order.index(name) + 1 :]
    if layer.a[name].entry.key.layer is None:
        return layer.agrees_in(after)
    following = [*later[0].a] if later else []
    if following and later[0].a[following[0]].entry.key.layer is None:
        following = following[-1:]
    return layer.agrees_in(after[-1:]) or bool(following and later[0].agrees_in(following))
