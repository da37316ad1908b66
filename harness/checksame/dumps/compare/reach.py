"""Tracks, token by token, the error that expert flips leave behind.

A flipped token carries its error through the remaining layers. From the next layer on, the later tokens of
its request attend to it. Each such row gets limits of its own, and none raises the limits of other rows.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from checksame.dumps import names
from checksame.dumps.entries import Key
from checksame.dumps.pair.requests import Run

_MARGIN = 2  # on the errors of attention's inputs, since a sharp softmax amplifies them


@dataclass(frozen=True)
class Carried:
    """For each row of a tensor, the relative error that flips account for: 0 if none reaches the row."""

    worst: np.ndarray  # infinite in the layer in which the row's own experts flipped
    typical: np.ndarray


class Reach:
    def __init__(self, run: Run) -> None:
        self._run, size = run, len(run.step) + 1  # padding has the token number -1, and so the last item
        self._own = np.zeros(size)  # each reached token's worst error so far
        self._entering: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(size))  # `_own`, by layer
        self._place: tuple = ()  # the current step and layer
        self._context: dict[int, tuple[float, float]] = {}  # largest and RMS error of the keys that it sees
        self._has_inputs = False  # of the current layer's attention
        self.flipped: set[int] = set()  # in the current layer

    @property
    def largest(self) -> float:
        return float(self._own.max())

    def enter(self, key: Key) -> None:
        """Advance to the next tensor in execution order. A new step or layer resets the per-layer state."""
        if key[:2] == self._place:
            return
        self._place, self._context, self.flipped, self._has_inputs = key[:2], {}, set(), False
        self._look_at_keys()

    def _look_at_keys(self) -> None:
        """For each token of this step, find how far off the keys are that it attends to in this layer."""
        step, layer = self._place
        if layer is None or step not in self._run.grids or not self.largest:
            return
        grid, entering = self._run.grids[step], self._entering[layer]
        entering[grid] = self._own[grid] / (_MARGIN if self._has_inputs else 1)
        for request in {self._run.request[token] for token in grid[grid >= 0].tolist()}:
            tokens = np.array(self._run.requests[request])
            errors = entering[tokens]
            most = np.maximum.accumulate(errors)
            rms = np.sqrt(np.cumsum(errors**2) / np.arange(1, len(errors) + 1))
            for at in np.flatnonzero(np.isin(tokens, grid) & (most > 0)):
                self._context[int(tokens[at])] = most[at], rms[at]

    def carried(self, tokens: np.ndarray) -> Carried:
        """Return the errors that flips account for in rows that belong to these tokens."""
        unique, inverse = np.unique(tokens, return_inverse=True)
        context = np.array([self._context.get(token, (0.0, 0.0)) for token in unique.tolist()])
        own = np.where(np.isin(unique, list(self.flipped)), math.inf, self._own[unique])
        # Halved, since attention averages the keys' errors where a layer's other parts amplify their input's.
        worst, typical = np.maximum(own, context[:, 0] / 2), np.maximum(own, context[:, 1])
        heads = len(unique) < len(tokens)  # a single head strays further than all of a token's do together
        return Carried(worst[inverse] * (_MARGIN if heads else 1), typical[inverse])

    def has_reached(self, request: int) -> bool:
        return bool(self._own[self._run.requests[request]].any())

    def add(self, key: Key, tokens: np.ndarray, errors: np.ndarray) -> None:
        """Record the errors that one tensor has in the rows which expert flips have affected.

        Attention's inputs show how much of a flip's error the residual stream still holds, so their errors
        replace those of earlier layers. After attention's output, the keys' errors no longer count.
        """
        errors, part = np.maximum(errors, np.finfo(np.float32).tiny), names.role(key.name)[0]
        if key.layer is not None and 0 <= part < names.ATTENTION and not self.flipped:
            if not self._has_inputs:
                self._own[tokens], self._has_inputs = 0, True
            np.maximum.at(self._own, tokens, _MARGIN * errors)
            self._look_at_keys()
        np.maximum.at(self._own, tokens, errors)
        if part >= names.AFTER_ATTENTION and names.is_attention_result(key.name):
            self._context = {}
