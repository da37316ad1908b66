"""A dumped call as a Case: for other backends to run, and to save for `check`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from checksame.attention.formats.packed import PackedCache
from checksame.basics.tensors import DTYPES, FP8
from checksame.dumps.attention import NotReplayable
from checksame.dumps.entries import Key
from checksame.dumps.replay.loading import Loaded
from checksame.problem import Case, CaseError, Request, Tokens
from checksame.problem.recorded import save_case


def as_case(call: Loaded) -> tuple[Case, Tokens]:
    """Convert a dumped call into a Case and its tensors.

    It has only the live keys, on as many pages as they need. The pages are shuffled unless they were
    consecutive.
    """
    evidence, tokens = call.evidence, call.evidence.tokens
    dtype = evidence.rounding.dtype
    names: dict[torch.dtype, Any] = {dtype: name for name, dtype in DTYPES.items()}
    form, q = evidence.attention.cache, tokens.q.to(dtype)
    if isinstance(form, PackedCache):  # with the harness's own choice of scales, which should lose least
        forms = [
            form,
            *(
                other
                for other in form.simpler(evidence.shape)
                if other.scale("k") == form.scale("k") and other.scale("v") == form.scale("v")
            ),
        ]
        form = min(forms, key=lambda each: float((each.repacked(tokens.k) - tokens.k).abs().sum()))
        k = form.repacked(tokens.k)
        v = k[..., : tokens.v.shape[2]] if call.is_mla else form.repacked(tokens.v)
    else:
        k, v = (x if x.dtype == FP8 else x.to(dtype) for x in (tokens.k, tokens.v))
    consecutive = call.pages is None or (np.diff(np.concatenate(call.pages)) == 1).all()
    settings = evidence.attention.settings() | form.settings()
    settings["fp8_cache"] = k.dtype == FP8
    try:
        case = Case(
            tuple(map(Request, evidence.qo_lens, evidence.kv_lens)),
            kind="mla" if call.is_mla else "paged",
            q_heads=q.shape[1],
            kv_heads=k.shape[1],
            head_dim=k.shape[2],
            v_head_dim=v.shape[2],
            dtype=names[dtype],
            **settings,
            page_size=call.page_size or 16,
            page_order="consecutive" if consecutive else "shuffled",
        )
    except CaseError as error:
        raise NotReplayable(f"no case can express it: {error}") from error
    return case, replace(tokens, q=q, k=k, v=k[..., : v.shape[2]] if call.is_mla else v)


def save(call: Loaded, key: Key, folder: Path, side: str = "") -> Path:
    words = re.sub(r"[^A-Za-z0-9_]+", "-", f"{side} {key}").strip("-").lower()
    case, tokens = as_case(call)
    return save_case(case, vars(tokens), folder, words[:100])
