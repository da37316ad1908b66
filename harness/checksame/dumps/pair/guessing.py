"""Links tensors whose values agree in no layer, since a fault in the first layer or in all must be compared.

The evidence is their names, related values, their roles, and their places among the tensors that are linked.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from checksame.dumps import names
from checksame.dumps.pair.mapping import Link, Term
from checksame.dumps.pair.samples import Layer, Sample, combined

_RELATED = 0.5  # a larger error leaves no sign that two tensors are the same thing
_SAME_SIZE = 1.25  # the ratio of two norms that count as alike


def guessed_links(layers: list[Layer], found: list[Link], agreeing: list[Link], differ: bool) -> list[Link]:
    """Return links for the tensors of A that `found` leaves out.

    `agreeing` are all links that hold by value. Unless the sides' code is known to `differ`, only namesakes
    are linked. Otherwise two tensors are different things if what follows them agrees again, unless their
    values are related and nothing else explains B's.
    """
    links = list(found)
    explained = {link.b for link in agreeing}
    parted = False  # whether a guess stands for the place where the runs part
    for at, layer in enumerate(layers):
        for name in layer.a:
            if any(name in earlier.a for earlier in layers[:at]) or any(name in own.a.names for own in links):
                continue
            options = _options(name, layer, links)
            recovers = _agrees_after(name, at, layers)
            alike = [link for link in options if link.a == link.b or (differ and _alike(link, layer, links))]
            if not alike and differ and not (parted or recovers):
                alike = _next_in_line(name, layer, options, links)
            if not alike:
                continue
            link = min(alike, key=lambda link: (min(layer.error(link), _RELATED), link.a != link.b))
            related = layer.error(link) < _RELATED and link.b not in explained
            in_place = link.a == link.b or _in_order(link, layer, links)
            if not differ or not recovers or (related and in_place):
                links.append(replace(link, guessed=True))
                parted = parted or not recovers
            elif link.a == link.b:
                links.append(Link(link.a, link.b, same=False))
    return links[len(found) :]


def _options(name: str, layer: Layer, links: list[Link]) -> list[Link]:
    """Return a link from this tensor to each sum, tensor and part of a tensor that is still free in B."""
    own, taken = layer.a[name], {other for link in links for other in link.b.names}
    terms = []
    if own.entry.key.layer is not None and not names.is_norm(name):
        terms += [term for term in combined(layer.b) if term.operator == "+" and term.names[1] not in taken]
    terms += [Term((other,)) for other in layer.b if other not in taken]
    terms += _free_channels([link.b for link in links], own.rows.shape[1], layer.b)
    return [
        Link(Term((name,)), term)
        for term in terms
        if term.names == (name,) or {own.before_layers, layer.b[term.names[0]].before_layers} != {True, False}
    ]


def _free_channels(linked: list[Term], width: int, samples: dict[str, Sample]) -> Iterator[Term]:
    """Yield candidate slices of fused tensors, such as QKV, that are only partly matched to the other dump.

    Each is the tensor's first `width` unmatched channels, if those are contiguous.
    """
    for name in dict.fromkeys(term.names[0] for term in linked if term.channels and term.names[0] in samples):
        used = [span for term in linked if term.names == (name,) for span in term.channels]
        left = np.setdiff1d(np.arange(samples[name].rows.shape[1]), np.concatenate(used))[:width]
        if len(left) == width == left[-1] - left[0] + 1:
            yield Term((name,), channels=(range(left[0], left[-1] + 1),))


def _alike(link: Link, layer: Layer, links: list[Link]) -> bool:
    """Return whether the two have one width, and related values or the same role."""
    error, name, other = layer.error(link), link.a.names[0], link.b.names[0]
    if error == math.inf:
        return False
    if error < _RELATED or (_may_be_logits(name, layer.a) and _may_be_logits(other, layer.b)):
        return True
    return names.role(name) == names.role(other) and (names.has_role(name) or _in_order(link, layer, links))


def _may_be_logits(name: str, samples: dict[str, Sample]) -> bool:
    """Return whether the name says so, or outside the layers the tensor is wider than the hidden state."""
    own, hidden = samples[name], next(iter(samples.values()))
    widest = own.rows.shape[1] == max(sample.rows.shape[1] for sample in samples.values())
    is_wide = widest and own.rows.shape[1] > hidden.rows.shape[1]
    return names.is_logits(name) or (own.entry.key.layer is None and is_wide)


def _in_order(link: Link, layer: Layer, links: list[Link]) -> bool:
    """Return whether B's tensor ran between the counterparts of the linked tensors around A's."""
    order_a, order_b = ({name: at for at, name in enumerate(side)} for side in (layer.a, layer.b))
    own, *others = (
        (order_a[each.a.names[-1]], order_b[each.b.names[-1]])
        for each in (link, *links)
        if each.same and each.a.names[-1] in order_a and each.b.names[-1] in order_b
    )
    before = max((place for place in others if place[0] < own[0]), default=(0, -1))
    after = min((place for place in others if place[0] > own[0]), default=(0, len(order_b)))
    return before[1] <= own[1] <= after[1]


def _next_in_line(name: str, layer: Layer, options: list[Link], links: list[Link]) -> list[Link]:
    """Link the first tensor that no longer agrees to B's next of that width, if possible of its size too."""
    order = list(layer.a)
    if layer.a[name].entry.key.layer is None or layer.agrees_in(order[order.index(name) :]):
        return []

    def differs_in_size(link: Link) -> bool:
        rows = layer.a[name].rows, layer.b[link.b.names[0]].rows
        small, large = sorted(float(np.nansum(np.square(side))) ** 0.5 for side in rows)
        return large > _SAME_SIZE * small

    fitting = [
        link
        for link in options
        if link.b.plain
        and layer.error(link) < math.inf
        and not (names.has_role(name) and names.has_role(link.b.names[0]))
        and _in_order(link, layer, links)
    ]
    return sorted(fitting, key=differs_in_size)[:1]


def _agrees_after(name: str, at: int, layers: list[Layer]) -> bool:
    """Return whether the end of this layer agrees, or the next layer, or after the last the model's end."""
    layer, later = layers[at], layers[at + 1 :]
    order = list(layer.a)
    after = order[order.index(name) + 1 :]
    if layer.a[name].entry.key.layer is None:
        return layer.agrees_in(after) or bool(at and layer.a[name].before_layers and layers[0].agreeing())
    following = [*later[0].a] if later else []
    if following and later[0].a[following[0]].entry.key.layer is None:
        following = following[-1:]
    return layer.agrees_in(after[-1:]) or bool(following and later[0].agrees_in(following))
