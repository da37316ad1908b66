"""Computes the digest of a case's inputs, and chooses the output rows that a recording keeps."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import fields

import numpy as np
import torch

from checksame.errors import ChecksameError
from checksame.goldens.store import Recording
from checksame.problem import Case, Tokens
from checksame.problem.named import Selected

_KEPT_VALUES = 8192  # of one output
_KEYS = [item.name for item in fields(Case)]
_SHOWN_BY_TENSORS = {"sinks", "fp8_cache"}  # these change the hashed tensors, so need no word of their own
# Goldens of format 1 hash these keys in this order, used or not. Other features count only where present.
_FIRST_KEYS = [
    key
    for key in _KEYS[_KEYS.index("causal") : _KEYS.index("out_scale") + 1]
    if key not in {"rope", *_SHOWN_BY_TENSORS}
]


def input_digest(case: Case, tokens: Tokens) -> str:
    """Hash everything that decides the exact output. The page layout is no part of that."""
    settings = case.attention.settings()
    numbers = [settings.pop(key) for key in _FIRST_KEYS]
    if rope := settings.pop("rope"):
        numbers += [rope.base, rope.scale, rope.dim or case.qk_dim, rope.interleaved]
    words = [*map(str, (case.qo_lens, case.kv_lens)), *(f"{number:.9g}" for number in numbers)]
    later = settings.keys() - _SHOWN_BY_TENSORS
    words += [repr(feature) for feature in case.attention.features if later & feature.off().keys()]
    digest = hashlib.sha256(" ".join(words).encode())
    for listed in case.attention.lists:
        digest.update(listed.valid.astype("<i4").tobytes())
    for tensor in (tokens.q, tokens.k, tokens.v, tokens.sinks):
        if tensor is not None:
            digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
            digest.update(tensor.contiguous().view(torch.uint8).cpu().numpy().tobytes())
    return digest.hexdigest()[:32]


def sampled_rows(case: Case, empty_queries: np.ndarray) -> np.ndarray:
    """Return evenly spread indices into [queries * q_heads], the first and last included.

    Queries that see no key are left out: what they give is each backend's own convention.
    """
    queries = np.setdiff1d(np.arange(case.total_queries), empty_queries)
    total = len(queries) * case.q_heads
    kept = np.linspace(0, total - 1, min(total, max(2, _KEPT_VALUES // case.v_dim))).round().astype(np.int64)
    return queries[kept // case.q_heads] * case.q_heads + kept % case.q_heads


def matching(recordings: Iterable[Recording], selected: Selected) -> list[Recording]:
    """Return the recordings of this case, by its name."""
    return [r for r in recordings if (r.name, r.reduced) == (selected.case.name, selected.reduced)]


def require_same_inputs(recordings: Sequence[Recording], case: Case) -> None:
    """Raise ChecksameError if a recording was made from other inputs than the case now generates."""
    digest = input_digest(case, Tokens.generate(case)) if recordings else ""
    for recording in recordings:
        if recording.digest != digest:
            raise ChecksameError(
                f"the inputs of {recording.key} are no longer those of its golden in "
                f"{recording.file}: "
                "undo the change, or run `checksame golden record --replace`"
            )
        if recording.rows.max() >= case.total_queries * case.q_heads or recording.out.shape[1] != case.v_dim:
            raise ChecksameError(f"the golden of {recording.key} in {recording.file} does not fit its case")
