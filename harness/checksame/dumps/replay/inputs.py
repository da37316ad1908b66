"""Why two calls that are both right gave different results."""

import math

import torch

from checksame.basics.tensors import widen
from checksame.dumps.lines import percent
from checksame.dumps.replay.loading import Loaded

_LISTED = 8
_LISTED_CHARACTERS = 160


def difference(a: Loaded, b: Loaded) -> tuple[str, float]:
    """Return how the calls' inputs differ: in words, and as the worst row's error (infinite for options)."""
    if given := _settings(a, b):
        return f"they were given different {given}", math.inf
    others = b.inputs()
    errors = {
        name: _worst_row(tensor, others[name])
        for name, tensor in a.inputs().items()
        if name in others and tensor.shape == others[name].shape
    }
    if len(errors) < len(others):
        return "their inputs are laid out differently", math.inf
    worst = max(errors.values())
    if not worst:
        return "their inputs are the same, and rounding alone parts them", 0.0
    names = [
        name for name in sorted(errors, key=errors.__getitem__, reverse=True) if errors[name] > worst / 4
    ]
    slight = "slightly " if worst < 8 * a.evidence.rounding.u else ""
    listed = " and ".join(f"{name} ({percent(errors[name])})" for name in names)
    return f"their inputs already differ {slight}in {listed}", worst


def _settings(a: Loaded, b: Loaded) -> str | None:
    first, second = a.evidence, b.evidence
    for name in ("qo_lens", "kv_lens"):
        if (x := list(getattr(first, name))) != (y := list(getattr(second, name))):
            return f"{name}: {x} in A, {y} in B" if max(len(x), len(y)) <= _LISTED else name
    for name, value in first.attention.settings().items():
        values = (value, second.attention.settings()[name])
        in_a, in_b = (f"{value:.6g}" if isinstance(value, float) else str(value) for value in values)
        if in_a != in_b:
            return f"{name}: {in_a} in A, {in_b} in B" if len(in_a + in_b) <= _LISTED_CHARACTERS else name
    return None


def _worst_row(a: torch.Tensor, b: torch.Tensor) -> float:
    if not a.numel():
        return 0.0
    a, b = widen(a), widen(b)
    norms = torch.maximum(a.norm(dim=-1), b.norm(dim=-1))
    return float(((a - b).norm(dim=-1) / norms.clamp(min=max(float(norms.median()) / 4, 1e-300))).max())
