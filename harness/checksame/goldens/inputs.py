"""What ties a recording to its case: a digest of the inputs, and the rows that are kept."""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from checksame.errors import ChecksameError
from checksame.goldens.store import Recording
from checksame.problem import Case, Tokens
from checksame.problem.named import Selected

_KEPT_VALUES = 8192  # of one output


def input_digest(case: Case, tokens: Tokens) -> str:
    """Of all that decides the exact output. Where pages lie is no part of that."""
    rope = case.rope and (
        case.rope.base,
        case.rope.scale,
        case.rope.dim or case.qk_dim,
        case.rope.interleaved,
    )
    numbers = [case.causal, case.scale, case.window_left, case.logits_soft_cap, case.k_scale, case.v_scale]
    numbers += [case.fp8_out, case.out_scale, *(rope or ())]
    words = [*map(str, (case.qo_lens, case.kv_lens)), *(f"{number:.9g}" for number in numbers)]
    digest = hashlib.sha256(" ".join(words).encode())
    for tensor in (tokens.q, tokens.k, tokens.v, tokens.sinks):
        if tensor is not None:
            digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
            digest.update(tensor.contiguous().view(torch.uint8).cpu().numpy().tobytes())
    return digest.hexdigest()[:32]


def sampled_rows(case: Case, empty_queries: np.ndarray) -> np.ndarray:
    """Indices into [queries * q_heads], evenly spread, first and last included.

    Queries that see no key are left out: what they give is each backend's own convention.
    """
    queries = np.setdiff1d(np.arange(case.total_queries), empty_queries)
    total = len(queries) * case.q_heads
    kept = np.linspace(0, total - 1, min(total, max(2, _KEPT_VALUES // case.v_dim))).round().astype(np.int64)
    return queries[kept // case.q_heads] * case.q_heads + kept % case.q_heads


def matching(recordings: Iterable[Recording], selected: Selected) -> list[Recording]:
    return [r for r in recordings if (r.name, r.reduced) == (selected.case.name, selected.reduced)]


def require_same_inputs(recordings: Sequence[Recording], case: Case) -> None:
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
