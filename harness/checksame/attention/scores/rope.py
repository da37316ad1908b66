"""Fused RoPE: the cache holds unrotated keys, and the kernel rotates q and K by their positions."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from torch import Tensor

from checksame.attention.feature import Draw, Keeps, Mistake
from checksame.attention.places import Places, Shape
from checksame.attention.rotation import Rope, channel_angles, check_rope, draw_rope, pair_norms, rotate
from checksame.attention.score_mod import FP32_SCORE, ErrorTerms, ScoreMod, dots, plus


def _positions(places: Places) -> tuple[Tensor, Tensor]:
    """Return the positions that broadcast against q (bhmg) and against K (bhn)."""
    return places.query[..., 0], places.key[:, :, 0, 0]


@dataclass(frozen=True)
class FusedRope(ScoreMod):
    rope: Rope | None = None
    # For mistakes: the places that a faulty kernel rotates by.
    misread: Callable[[Places], Places] | None = field(default=None, kw_only=True)

    name = "rope"
    title = "RoPE"
    example: ClassVar = {"rope": Rope(base=500.0, scale=2.0, dim=32)}
    kinds = ("paged",)
    keeps = frozenset({Keeps.ANY_BATCH, Keeps.LONG_SUMS, Keeps.ZERO_SCORES})

    @property
    def _rope(self) -> Rope:
        assert self.rope
        return self.rope

    def check(self, shape: Shape) -> None:
        check_rope(self._rope, shape.head_dim)

    @classmethod
    def convert(cls, key: str, value: Any) -> Any:
        """Build a Rope from a mapping, or from any object with a Rope's fields, such as the kernels' own."""
        return Rope(**(value if isinstance(value, Mapping) else vars(value)))

    def prepare(self, q: Tensor, k: Tensor, places: Places) -> tuple[Tensor, Tensor]:
        of_q, of_k = _positions(self.misread(places) if self.misread else places)
        return rotate(q, of_q, self._rope), rotate(k, of_k, self._rope)

    def channel_sizes(self, sizes: Tensor) -> Tensor:
        return pair_norms(sizes, self._rope)

    def error(self, terms: ErrorTerms, earlier: Tensor | None) -> Tensor:
        q, k, (of_q, of_k) = terms.q, terms.k, _positions(terms.places)
        # The rotated q and K are rounded to the dtype. The channels' errors add in quadrature.
        error = dots(q.square(), k.square()).sqrt_().mul_((3 if terms.low else 2) * terms.u * terms.scale)
        # An fp32 angle is off in proportion to its size.
        q_turn = q * channel_angles(of_q, self._rope, q.shape[-1])
        k_turn = k * channel_angles(of_k, self._rope, k.shape[-1])
        error += (dots(q_turn, k) + dots(q, k_turn)).mul_(FP32_SCORE / 2 * terms.scale)
        return plus(earlier, error)

    @classmethod
    def draw(cls, draw: Draw) -> "FusedRope":
        return cls(draw_rope(draw.between, draw.head_dim))

    def mistakes(self, scale: float) -> Iterator[Mistake]:
        given = self._rope
        yield Mistake("ignored", "ignores RoPE", None, "rope")
        pairs = "the head's halves" if given.interleaved else "neighbouring channels"
        for name, summary, other in (
            ("default-base", f"used RoPE base 10000, not {given.base:g}", replace(given, base=1e4)),
            ("unscaled", "ignores the RoPE scale", replace(given, scale=1.0)),
            ("whole-head", f"rotates the whole head, not {given.dim} channels", replace(given, dim=None)),
            ("other-pairs", f"pairs {pairs} in RoPE", replace(given, interleaved=not given.interleaved)),
        ):
            if other != given:
                yield Mistake(name, summary, FusedRope(other), "rope")
        misreadings: list[tuple[str, str, Callable[[Places], Places]]] = [
            ("from-zero", "as if they began at position 0", Places.top_left),
            ("one-late", "one position too far", lambda at: at.shifted(1)),
            ("one-early", "one position short", lambda at: at.shifted(-1)),
            ("queries-only", "but not the keys", lambda at: replace(at, key=at.key * 0)),
        ]
        for name, how, misread in misreadings:
            yield Mistake(name, f"rotates the queries {how}", replace(self, misread=misread), "rope")
