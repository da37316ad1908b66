"""A custom mask: one boolean for each query and key of each request, as flashinfer's `custom_mask`.

A case names a generated pattern, or lists rows such as "1101". The kernel is given the call's whole mask,
so it makes no difference whether it also applies the causal mask or a window.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from checksame.attention.feature import Draw, Mistake
from checksame.attention.mask import PATTERN, Mask
from checksame.attention.per_request import carried_over, check_count, for_each_request, with_entry
from checksame.attention.places import Places, Shape
from checksame.basics.choices import pick
from checksame.basics.hashing import hash_places
from checksame.basics.tensors import offsets
from checksame.errors import require

Pattern = Literal["random", "dense", "sparse", "blocks", "empty-rows", "off-diagonal"]
Listed = tuple[tuple[str, ...], ...]  # each request's rows

# The rows and keys of a block that is seen or hidden as one, and how many blocks in 16 are seen.
_PATTERNS = {
    "random": (1, 1, 8),
    "dense": (1, 1, 15),
    "sparse": (1, 1, 1),
    "blocks": (16, 64, 6),
    "empty-rows": (1, 1, 8),
    "off-diagonal": (1, 1, 8),
}
_MOST_LISTED = 4096  # booleans that shrinking writes out


@dataclass(frozen=True)
class CustomMask(Mask):
    custom_mask: bool | Pattern | tuple[str, ...] | Listed = False  # True: "random"
    generated_for: Shape | None = field(default=None, kw_only=True)

    name = "custom_mask"
    title = "the custom mask"
    example: ClassVar = {"custom_mask": "random", "causal": False}
    family = PATTERN
    data_keys = ("custom_mask",)

    @property
    def _pattern(self) -> str | None:
        mask = self.custom_mask
        return None if isinstance(mask, tuple) else mask if isinstance(mask, str) else "random"

    def _listed(self, shape: Shape) -> Listed:
        rows: Any = self.custom_mask
        return for_each_request(rows, 1, shape)

    def _matrices(self, shape: Shape) -> list[np.ndarray]:
        if self._pattern:
            return [_generate(self._pattern, shape, *request) for request in shape.requests]
        return [_parse(rows, keys) for rows, keys in zip(self._listed(shape), shape.kv_lens, strict=True)]

    def check(self, shape: Shape) -> None:
        if self._pattern:
            return
        check_count("custom_mask", listed := self._listed(shape), shape)
        for request, (rows, (_, queries, keys)) in enumerate(zip(listed, shape.requests, strict=True)):
            fits = len(rows) == queries and all(len(row) == keys and not row.strip("01") for row in rows)
            require(fits, f"custom_mask of request {request} must be {queries} rows of {keys} digits, 0 or 1")
            ahead = shape.causal and (_parse(rows, keys) & ~_allowed(queries, keys, causal=True)).any()
            require(not ahead, f"custom_mask shows request {request} later keys, which needs causal = false")

    def resolve(self, shape: Shape) -> "CustomMask":
        return (
            CustomMask(self.custom_mask, generated_for=shape)
            if self._pattern
            else CustomMask(self._listed(shape))
        )

    def fit(self, old: Shape, new: Shape) -> "CustomMask":
        """Keep the bottom right corner of each request's mask, and hide nothing outside it."""
        if self._pattern:
            return self
        fitted = []
        for (matrix, m, n), (_, queries, keys) in zip(
            carried_over(self._matrices(old), old, new), new.requests, strict=True
        ):
            rows, columns, whole = min(m, queries), min(n, keys), _allowed(queries, keys, new.causal)
            whole[queries - rows :, keys - columns :] &= matrix[m - rows :, n - columns :]
            fitted.append(_written(whole))
        return CustomMask(tuple(fitted))

    @classmethod
    def unused(cls) -> Mapping[str, Any]:
        return {"custom_mask": None}

    def given(self, shape: Shape, device: torch.device, flat_mask: Callable[[], Tensor]) -> Mapping[str, Any]:
        return {"custom_mask": flat_mask()}

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], shape: Shape) -> Mapping[str, Any]:
        """Turn a flat `custom_mask` into case keys. As in flashinfer, it replaces the causal mask."""
        flat = torch.as_tensor(arguments["custom_mask"]).cpu().flatten()
        starts = offsets([queries * keys for _, queries, keys in shape.requests]).tolist()
        wanted = f"custom_mask must be {starts[-1]} booleans, one for each query and key of each request"
        require(
            len(flat) == starts[-1] and flat.dtype == torch.bool, f"{wanted}; not {len(flat)} of {flat.dtype}"
        )
        parts = zip(pairwise(starts), shape.requests, strict=True)
        listed = tuple(_written(flat[a:b].view(m, n).numpy()) for (a, b), (_, m, n) in parts)
        return {"custom_mask": listed, "causal": False}

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Return where each request's booleans start, and all of them end to end, with one spare."""
        listed: Any = self.custom_mask
        matrices = (
            self._matrices(self.generated_for) if self.generated_for else [_parse(rows) for rows in listed]
        )
        return offsets([m.size for m in matrices]), np.concatenate([*matrices, [False]], axis=None)

    def _read(self, index: Callable[[Places], Tensor], places: Places) -> Tensor:
        start, flat = self.tables(places.key.device)
        return flat[(start[places.request] + index(places)).clamp(0, len(flat) - 1)]

    def visible(self, places: Places) -> Tensor:
        return self._read(lambda at: at.row * at.keys + at.key, places)

    @classmethod
    def draw(cls, draw: Draw) -> "CustomMask":
        patterns: list[Pattern] = [
            "random",
            "off-diagonal",
            "off-diagonal",
            "dense",
            "sparse",
            "blocks",
            "blocks",
        ]
        return cls(pick(draw.between, [*patterns, "empty-rows"] if draw.empty_rows else patterns))

    def simpler(self, shape: Shape) -> Iterator["CustomMask"]:
        """Yield simpler masks for shrinking, if the mask is small.

        The first is the same mask as explicit rows. The rest unmask ever smaller parts of one request's
        hidden keys.
        """
        if sum(queries * keys for _, queries, keys in shape.requests) > _MOST_LISTED:
            return
        matrices = self._matrices(shape)
        yield CustomMask(listed := tuple(map(_written, matrices)))
        for request, matrix in enumerate(matrices):
            hidden = np.flatnonzero(_allowed(len(matrix), matrix.shape[1], shape.causal) & ~matrix)
            for parts in (2**n for n in range(min(6, len(hidden).bit_length() + 1)) if len(hidden)):
                for shown in np.array_split(hidden, parts):
                    plainer = matrix.copy()
                    plainer.flat[shown] = True
                    yield CustomMask(with_entry(listed, request, _written(plainer)))

    def mistakes(self, scale: float) -> Iterator[Mistake]:
        yield from super().mistakes(scale)
        yield self.mistake(
            "inverted", "hides the keys that the custom mask shows", lambda at: ~self.visible(at)
        )
        from_start = "reads every request's mask from the start of custom_mask"
        yield self.misreading("of-first-request", from_start, Places.in_first_request)
        indices: list[tuple[str, str, Callable[[Places], Tensor]]] = [
            ("first-row", "at row 0 for every row", lambda at: at.key + 0 * at.row),
            ("transposed", "as [keys, queries]", lambda at: at.key * at.queries + at.row),
            ("bits-reversed", "from each byte's high bit down", lambda at: (at.row * at.keys + at.key) ^ 7),
            ("rows-padded", "with rows of whole bytes", lambda at: at.row * (-(-at.keys // 8) * 8) + at.key),
        ]
        for name, how, index in indices:
            yield self.mistake(name, f"reads the custom mask {how}", partial(self._read, index))


def _allowed(queries: int, keys: int, causal: bool) -> np.ndarray:
    return np.tri(queries, keys, keys - queries if causal else keys, dtype=bool)


def _parse(rows: tuple[str, ...], keys: int = 0) -> np.ndarray:
    digits = np.frombuffer("".join(rows).encode(), np.uint8)
    return digits.reshape(len(rows), len(rows[0]) if rows else keys) == ord("1")


def _written(matrix: np.ndarray) -> tuple[str, ...]:
    return tuple(row.tobytes().decode() for row in matrix.astype(np.uint8) + np.uint8(ord("0")))


def _generate(pattern: str, shape: Shape, request_id: int, queries: int, keys: int) -> np.ndarray:
    """Hash each position and key.

    Every row sees its own key, or in "off-diagonal" the one before. "empty-rows" then empties one in four.
    """
    block_rows, block_keys, sixteenths = _PATTERNS[pattern]
    position = np.arange(keys - queries, keys)
    of_row = hash_places(shape.seed, "mask rows", np.array(request_id), position // block_rows).view(
        np.uint32
    )
    of_key = hash_places(shape.seed, "mask keys", np.arange(keys) // block_keys).view(np.uint32)
    matrix = (of_row[:, None] ^ of_key) * np.uint32(0x9E3779B1) >> np.uint32(28) < sixteenths
    if keys:
        always_seen = position - 1 if pattern == "off-diagonal" else position
        matrix[np.arange(queries), always_seen.clip(0)] = True
    if pattern == "empty-rows":
        matrix[of_row % 4 == 0] = False
    return matrix & _allowed(queries, keys, shape.causal)
