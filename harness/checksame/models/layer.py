"""One kind of attention layer of a model, and its share under tensor parallelism."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from checksame.errors import ChecksameError
from checksame.problem import Case, Request

_GEOMETRY = ("kind", "q_heads", "kv_heads", "head_dim", "v_head_dim")
_USUAL_TP = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class Layer:
    """The attention settings that a model's layer determines: heads, dims, scale and features.

    The engine chooses the rest: pages, dtypes and batches.
    """

    name: str
    # Keywords of `Case`: the geometry, the scale and the features. A tuple has an entry for each query head.
    settings: Mapping[str, Any] = field(hash=False)
    prefill_only: bool = False  # engines decode this layer in another form

    @classmethod
    def paged(
        cls, name: str, q_heads: int, kv_heads: int, dim: int, v_dim: int = 0, /, **more: Any
    ) -> "Layer":
        geometry = ("paged", q_heads, kv_heads, dim, v_dim or dim)
        return cls(name, {**dict(zip(_GEOMETRY, geometry, strict=True)), **more})

    @classmethod
    def mla(cls, name: str, q_heads: int, latent: int = 512, rope: int = 64, **more: Any) -> "Layer":
        geometry = ("mla", q_heads, 1, latent + rope, latent)
        return cls(name, {**dict(zip(_GEOMETRY, geometry, strict=True)), **more})

    @property
    def geometry(self) -> dict[str, Any]:
        return {key: self.settings[key] for key in _GEOMETRY}

    @property
    def is_mla(self) -> bool:
        return self.settings["kind"] == "mla"

    @property
    def reach(self) -> int:
        """The most keys that a query can see under the layer's window, chunk or top-k; 0 if it has none."""
        get = self.settings.get
        return max(get("window_left", -1) + 1, get("chunk_size", 0), get("top_k", 0))

    @property
    def tp_sizes(self) -> tuple[int, ...]:
        """The usual numbers of ranks that can share this layer."""
        return tuple(filter(self._divides, _USUAL_TP))

    def _divides(self, tp: int) -> bool:
        q_heads, kv_heads = self.settings["q_heads"], self.settings["kv_heads"]
        return tp > 0 and q_heads % tp == 0 and (kv_heads % tp == 0 or tp % kv_heads == 0)

    def sharded(self, tp: int) -> "Layer":
        """Return the first of `tp` ranks' share. With more ranks than KV heads, those are replicated."""
        q_heads, kv_heads = self.settings["q_heads"], self.settings["kv_heads"]
        if not self._divides(tp):
            possible = ", ".join(str(n) for n in range(1, q_heads + 1) if self._divides(n))
            heads = f"{q_heads} query heads and {kv_heads} KV heads ({self.name})"
            raise ChecksameError(f"{tp} ranks cannot share {heads}; these numbers can: {possible}")
        own = q_heads // tp
        settings = {key: x[:own] if isinstance(x, tuple) else x for key, x in self.settings.items()}
        return replace(self, settings={**settings, "q_heads": own, "kv_heads": max(1, kv_heads // tp)})

    def case(self, requests: Iterable[Request], **more: Any) -> Case:
        return Case(tuple(requests), **{**self.settings, **more})
