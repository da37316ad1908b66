"""Finds which token each row of a tensor belongs to, from the tensor's shape and its step's."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from checksame.dumps import names
from checksame.dumps.entries import Dump, Entry, Key
from checksame.dumps.pair.requests import Run
from checksame.dumps.tensors import Shape

Series = dict[int | None, Entry]  # one tensor through the steps
_ENCODER = ("encoder", "model.encoder")


@dataclass(frozen=True)
class TokenRows:
    axes: tuple[int, ...]  # that run over tokens; the other axes make up a row
    tokens: np.ndarray  # the number of each row's token, or -1 for padding

    @cached_property
    def has_padding(self) -> bool:
        return bool((self.tokens < 0).any())

    def row_shape(self, shape: Shape) -> Shape:
        return tuple(size for axis, size in enumerate(shape) if axis not in self.axes)

    def take(self, array: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return some rows of the tensor, as [rows, ...]."""
        front = np.moveaxis(array, self.axes, range(len(self.axes)))
        return front[np.unravel_index(rows, front.shape[: len(self.axes)])]

    def spread(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        """Reshape one value for each row, so that it broadcasts against a tensor of this shape."""
        return values.reshape([size if axis in self.axes else 1 for axis, size in enumerate(shape)])


class TokenIndex:
    """One side's tensors by name, with the tokens of their rows."""

    def __init__(self, dump: Dump, run: Run) -> None:
        self.run = run
        self.series: dict[Key, Series] = defaultdict(dict)  # by key without the step
        for entry in dump.entries:
            if entry.key.step in run.steps:
                self.series[entry.key._replace(step=None)][entry.key.step] = entry
        self._readings = cache(lambda *arguments: dict(self._each_reading(*arguments)))
        self._layouts = cache(self._step_layouts)

    def rows(self, series: Series) -> dict[int | None, TokenRows]:
        """Return each step's rows, under the first reading of the shapes that fits in all steps."""
        found = {
            step: self._readings(step, self._token_shape(entry), entry.key.layer is not None)
            for step, entry in series.items()
        }
        for reading in next(iter(found.values()), {}):
            if all(reading in readings for readings in found.values()):
                return {step: readings[reading] for step, readings in found.items()}
        return {}

    def _token_shape(self, entry: Entry) -> Shape:
        """Return the leading axes among which the tokens may lie."""
        of_encoder = self.run.steps[entry.key.step].has_encoder and entry.key.name.startswith(_ENCODER)
        if entry.paged or of_encoder or names.is_inside_experts(entry.key.name):
            return ()
        return entry.shape[:-1] if entry.is_float and entry.shape[1:] else entry.shape

    def _each_reading(
        self, step: int | None, shape: Shape, in_layer: bool
    ) -> Iterator[tuple[tuple, TokenRows]]:
        grid = self.run.grids[step]
        for axis in (1, 2):  # [batch, tokens, ...] or [batch, heads, tokens, ...]
            if shape[:1] + shape[axis : axis + 1] == grid.shape:
                yield ("grid", axis), TokenRows((0, axis), grid.ravel())
        for name, tokens in self._layouts(step).items():
            if in_layer and name not in ("flat", "live") and len(shape) > 2:
                continue  # [batch, heads, keys] is not one row for each request
            for axis, size in enumerate(shape[:3]):
                if size == len(tokens) and (name == "flat" or math.prod(shape[:axis]) == 1):
                    yield (name, axis), TokenRows((axis,), tokens)

    def _step_layouts(self, step: int | None) -> dict[str, np.ndarray]:
        """Return by name the token lists that an axis may run over, such as all, live or last tokens."""
        run, grid = self.run, self.run.grids[step]
        flat, asked = grid.ravel(), run.steps[step].logit_rows
        live = flat[flat >= 0]
        last = np.array(list({run.request[token]: token for token in live.tolist()}.values()), int)
        following = [run.following(token) for token in last.tolist()]
        layouts = {"flat": flat, "live": live, "asked": flat}  # a warm-up step may ask for no particular rows
        if asked is not None and asked.ndim == 1 and ((asked >= 0) & (asked < len(flat))).all():
            layouts["asked"] = flat[asked]
        layouts["last"] = grid[:, -1] if len(grid) > 1 else last
        layouts["sampled"] = last[
            np.array([token is None or run.decoded[token] for token in following], bool)
        ]
        return layouts
