"""Follows the routers of mixture-of-experts layers, and tells flips at near ties from wrong choices.

Where two experts nearly tie, rounding decides between them, and two right runs give that token different
outputs. A tie is near if the two sides' own logits, which have passed the rule, rank the experts differently.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from checksame.dumps import names
from checksame.dumps.compare.reach import Reach
from checksame.dumps.compare.results import ExpertFlip
from checksame.dumps.dtypes import decode
from checksame.dumps.entries import Entry, Key
from checksame.dumps.pair import experts
from checksame.dumps.pair.pairing import Pair, Pairing
from checksame.dumps.pair.requests import Run
from checksame.dumps.read.formats import DAMAGE

_MOST_CHOSEN, _MOST_EXPERTS = 16, 1024
_GROUP_COUNTS = (2, 4, 8, 16)  # DeepSeek's routers first choose among groups of experts
_JUMP = 2  # times the drift: a row with a near tie that is off by more has flipped
_USUAL_SHARE, _FEW = 1 / 3, 3  # flips that no margin explains may touch this share of tokens, or so many
_EVIDENCE = 8  # tokens that show a router to be a plain top-k


@dataclass
class _Router:
    logits: Pair | None = None
    choice: Pair | None = None
    scores: Pair | None = None  # weights that are 0 for all but the chosen experts, as Llama 4's

    def take(self, pair: Pair) -> None:
        """Keep the layer's next floating-point tensor if it holds the router's logits or scores."""
        if self.scores and not self.logits and pair.key.name == f"{self.scores.key.name}.1":
            self.logits = pair if pair.a.shape == self.scores.a.shape else None
        elif not (self.logits or self.scores) and _holds_logits(pair.a):
            with suppress(*DAMAGE):
                if (pair.a.numbers() == 0).mean() >= 0.5:
                    self.scores = pair
                else:
                    self.logits = pair


class Routing:
    def __init__(self, routers: dict[tuple, _Router], run: Run, chosen_count: int | None) -> None:
        self._routers, self._run, self._chosen_count = routers, run, chosen_count
        self.flips: list[ExpertFlip] = []  # those that are no fault
        self.reach = Reach(run)
        self._first_layer = math.inf  # with a flip
        self._place: tuple = ()  # the current step and layer, once its router has run
        self._near_ties: dict[int, ExpertFlip] = {}  # by token, where the router's choices were not dumped
        self._wide: str | None = None
        self._latest: Pair | None = None
        self._seen, self._unexplained = Counter[int](), Counter[int]()  # tokens, by layer
        self._not_top_k: set[tuple] = set()  # (layer, side) whose choices are not just its largest logits

    @classmethod
    def of(cls, pairing: Pairing) -> "Routing | None":
        """Find the routers among the pairs. Return None if none was dumped."""
        routers: dict[tuple, _Router] = defaultdict(_Router)  # by step and layer
        for pair in pairing.pairs:
            if experts.is_choice(pair.a) and _fits(pair):
                routers[pair.key[:2]].choice = pair
            elif pair.a.is_float and (pair.key[:2] in routers or _holds_logits(pair.a)) and _fits(pair):
                routers[pair.key[:2]].take(pair)
        return (
            cls(routers, pairing.matching.a, pairing.chosen_count) if routers and pairing.matching else None
        )

    @property
    def watching(self) -> bool:
        """Whether some token has flipped or may have, so that rows must be judged one by one."""
        return bool(self.flips or self._near_ties or self.reach.flipped)

    def reaches(self, key: Key) -> bool:
        return bool(self.flips) and (key.layer is None or key.layer >= self._first_layer)

    def visit(self, pair: Pair) -> str | None:
        """Take the next pair in execution order. Return a message if it holds a flip that is a fault."""
        self.reach.enter(pair.key)
        router = self._routers.get(pair.key[:2])
        if pair.key[:2] != self._place:
            self._place, self._near_ties, self._wide = (), {}, None
        if not router:
            return None
        # The logits must pass the rule in every row, so flips count from the tensor after them.
        follows = self._latest is router.logits is not None and not router.choice
        is_choice = router.choice and pair.a.shape == router.choice.a.shape and pair is not router.logits
        if not self._place and (follows or is_choice or pair is router.scores):
            self._place = pair.key[:2]
            self._read(router)
        self._latest = pair
        return self._wide if pair is router.choice else None

    def _read(self, router: _Router) -> None:
        logits = _rows(router.logits) if router.logits else None
        if router.choice:
            tokens, *chosen = _rows(router.choice)
            self._read_choices(
                tokens, chosen, list(logits[1:]) if logits and len(logits[0]) == len(tokens) else []
            )
        elif logits:
            tokens, a, b = logits
            self._seen[self._place[1]] += len(tokens)
            counts = [self._chosen_count] if self._chosen_count else range(1, _MOST_CHOSEN + 1)
            margins = _tie_margins(a, b, counts, groups=True)
            self._near_ties = {
                token: self._flip(token, margin=margin)
                for token, margin in zip(tokens.tolist(), margins.tolist(), strict=True)
                if margin < math.inf
            }

    def _read_choices(self, tokens: np.ndarray, chosen: list[np.ndarray], logits: list[np.ndarray]) -> None:
        layer, rows = self._place[1], np.flatnonzero((chosen[0] != chosen[1]).any(axis=1))
        self._seen[layer] += len(tokens)
        if logits and not all(((own >= 0) & (own < logits[0].shape[1])).all() for own in chosen):
            logits = []
        for side, (own, scores) in enumerate(zip(chosen, logits, strict=False)):
            kth = np.sort(scores, axis=1)[:, -min(own.shape[1], scores.shape[1])]
            if (np.take_along_axis(scores, own, axis=1).min(axis=1) < kth).any():
                self._not_top_k.add((layer, side))
        # A router with groups or a bias has ties that its logits do not show.
        is_top_k = self._seen[layer] >= _EVIDENCE and not {(layer, 0), (layer, 1)} <= self._not_top_k
        margins, may_hide_ties = np.full(len(rows), math.inf), np.ones(len(rows), bool)
        if logits and len(rows):
            a, b = (side[rows] for side in logits)
            margins = _tie_margins(a, b, [chosen[0].shape[1]], groups=not is_top_k)
            may_hide_ties = (a != b).any(axis=1) & (not is_top_k)
        may_hide_ties &= self._usual(tokens[rows[margins == math.inf]].tolist())
        for row, margin, hidden in zip(rows.tolist(), margins.tolist(), may_hide_ties, strict=True):
            sets = [tuple(side[row].tolist()) for side in chosen]
            flip = self._flip(int(tokens[row]), tuple(sets), margin if margin < math.inf else None)
            if flip.margin is not None or hidden:
                self._accept(int(tokens[row]), flip)
                continue
            self.reach.flipped.add(int(tokens[row]))  # so that its weights do not take the headline
            gap = f"; in A's logits they are {_gap(logits[0][row], *sets):.3g} apart" if logits else ""
            self._wide = self._wide or f"other experts are chosen, and not at a near tie: {flip}{gap}"

    def confirm(self, tokens: np.ndarray, errors: np.ndarray, drift: float) -> None:
        """Accept as expert flips the near-tie tokens whose row errors have jumped, unless too many have."""
        if self._near_ties:
            expected = np.maximum(drift, self.reach.carried(tokens).typical)
            jumped = sorted(self._near_ties.keys() & set(tokens[errors > _JUMP * expected].tolist()))
            if self._usual(jumped):
                for token in jumped:
                    self._accept(token, self._near_ties.pop(token))

    def _usual(self, tokens: list[int]) -> bool:
        """Count these flips, and return whether the layer has had few enough for chance to explain them."""
        layer = self._place[1]
        if tokens:
            self._unexplained[layer] += int((self.reach.carried(np.array(tokens)).worst == 0).sum())
        return self._unexplained[layer] <= max(_FEW, _USUAL_SHARE * self._seen[layer])

    def _flip(self, token: int, chosen: tuple | None = None, margin: float | None = None) -> ExpertFlip:
        step, layer = self._place
        return ExpertFlip(step, layer, self._run.request[token], self._run.position[token], chosen, margin)

    def _accept(self, token: int, flip: ExpertFlip) -> None:
        self.flips.append(flip)
        self.reach.flipped.add(token)
        self._first_layer = min(self._first_layer, flip.layer)


def _fits(pair: Pair) -> bool:
    """Return whether the pair's rows are known tokens, along its leading axes."""
    tokens, shape = pair.a.tokens, pair.a.shape
    same_size = math.prod(shape) == math.prod(pair.b.shape) > 0
    return tokens is not None and same_size and shape[:-1] == tokens.shape[:-1] and tokens.shape[-1:] == (1,)


def _holds_logits(entry: Entry) -> bool:
    return (
        entry.is_float
        and entry.key.layer is not None
        and names.is_router_logits(entry.key.name)
        and entry.shape[-1] <= _MOST_EXPERTS
    )


def _rows(pair: Pair) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the compared tokens, and each side's rows for them."""
    assert pair.a.tokens is not None
    tokens = pair.a.tokens.ravel()
    a, b = (decode(side.raw().reshape(len(tokens), -1)[tokens >= 0], side.dtype) for side in (pair.a, pair.b))
    wide = np.float64 if pair.a.is_float else np.int64
    return tokens[tokens >= 0], a.astype(wide), b.astype(wide)


def _tie_margins(a: np.ndarray, b: np.ndarray, counts: Sequence[int], groups: bool) -> np.ndarray:
    """Return for each token A's score gap at the first top-k boundary where A and B may choose differently.

    The gap is between the last chosen expert and the next, and is infinity if there is no such boundary.
    `counts` are the numbers of experts that may be chosen.
    """
    margins = np.full(len(a), math.inf)
    for x, y, cuts in _rankings(a, b, counts, groups):
        order = np.argsort(-x, axis=1, kind="stable")
        x, y = (np.take_along_axis(side, order, axis=1) for side in (x, y))
        for cut in (cut for cut in cuts if cut < x.shape[1]):
            gap = x[:, cut - 1] - x[:, cut]
            unsure = (gap == 0) | (y[:, :cut].min(axis=1) <= y[:, cut:].max(axis=1))
            margins = np.where(unsure & (margins == math.inf), gap, margins)
    return margins


def _rankings(a: np.ndarray, b: np.ndarray, counts: Sequence[int], groups: bool) -> Iterator[tuple]:
    """Yield the scores by which a router may rank experts or their groups, with the cuts that may matter."""
    yield a, b, counts
    if not groups:
        return
    yield a, b, range(1, min(2 * max(counts), _MOST_CHOSEN) + 1)  # the best may lie in a group that lost
    for count in (count for count in _GROUP_COUNTS if a.shape[1] % count == 0 and a.shape[1] >= 4 * count):
        x, y = (np.sort(side.reshape(len(side), count, -1), axis=2)[..., -2:] for side in (a, b))
        yield x[..., 1], y[..., 1], range(1, count)
        yield (1 / (1 + np.exp(-x))).sum(axis=2), (1 / (1 + np.exp(-y))).sum(axis=2), range(1, count)


def _gap(logits: np.ndarray, own: tuple[int, ...], other: tuple[int, ...]) -> float:
    only_own, only_other = ([e for e in x if e not in y] or list(x) for x, y in ((own, other), (other, own)))
    return float(abs(logits[only_own].min() - logits[only_other].max()))
