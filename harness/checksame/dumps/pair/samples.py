"""Reads a few tokens' rows from the first layers of two runs, to see which tensors hold the same values."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise, product

import numpy as np

from checksame.dumps import names
from checksame.dumps.dtypes import decode
from checksame.dumps.entries import Entry
from checksame.dumps.pair import channels
from checksame.dumps.pair.mapping import Link, Term, template
from checksame.dumps.pair.requests import Matching
from checksame.dumps.pair.token_rows import Series, TokenIndex

_TOKENS, _LAYERS = 16, 3  # that are read; a name is looked for in its first few layers


@dataclass
class Sample:
    """Some tokens' rows of one tensor in one layer."""

    entry: Entry
    rows: np.ndarray  # [tokens, channels]; NaN for tokens that the tensor has no row for
    is_flat: bool  # a row is the tensor's last axis, so that some of its channels can be taken
    before_layers: bool | None  # whether it ran before all layers; None if that is unknown


@dataclass
class Layer:
    a: dict[str, Sample]  # by template, in execution order
    b: dict[str, Sample]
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


def sampled_layers(a: TokenIndex, b: TokenIndex, matching: Matching) -> list[Layer]:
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
    return [Layer(_samples(a, layer, tokens), _samples(b, layer, matching.of_a[tokens])) for layer in wanted]


def _samples(index: TokenIndex, layer: int | None, tokens: np.ndarray) -> dict[str, Sample]:
    found: dict[str, Sample] = {}
    in_layers = [series for key, series in index.series.items() if key.layer is not None]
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
        before = False if layer is not None else _runs_before(first, in_layers)
        found.setdefault(template(first), Sample(first, values, width == row_shape[-1], before))
    return dict(
        sorted(found.items(), key=lambda item: (item[1].entry.sequence or 0, names.role(item[0]), item[0]))
    )


def _runs_before(entry: Entry, others: list[Series]) -> bool | None:
    """Return whether the entry ran before all these tensors in its step, or None if that is unknown."""
    step = entry.key.step
    places = [place for series in others if step in series and (place := series[step].sequence) is not None]
    if entry.sequence is None or not places:
        return names.opens_step(entry.key.name) or None
    return entry.sequence < min(places)


def _values(term: Term, samples: dict[str, Sample]) -> np.ndarray | None:
    parts = [samples[name].rows for name in term.names if name in samples]
    if len(parts) < len(term.names) or len({part.shape for part in parts}) > 1:
        return None
    return term.of(parts) if all(span[-1] < parts[0].shape[1] for span in term.channels) else None


def combined(samples: dict[str, Sample]) -> Iterator[Term]:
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
