"""What each of flashinfer's kernels serves, release by release. The limits were read from its source."""

import math
from collections.abc import Mapping
from typing import Any

from packaging.version import Version

from checksame.attention.scores.alibi import standard_slopes
from checksame.backends.adapters.common import ANY_LENGTHS
from checksame.backends.adapters.flashinfer.call import WRITTEN_OUT
from checksame.backends.protocol import Contract, Unavailable
from checksame.problem import Case

NEWEST = "0.7.8"
_OLDEST = (0, 5)
# The first release that has each. The groups are those of DISPATCH_GQA_GROUP_SIZE in utils.cuh.
_DECODE_GROUPS = {1: _OLDEST, 2: _OLDEST, 3: _OLDEST, 4: _OLDEST, 6: (0, 6, 18), 8: _OLDEST, 16: (0, 7, 1)}
_FORMATS = {"nvfp4": (0, 7), "fp8_per_token_head": (0, 7, 3)}


def contract_of(kernel: str, version: str = NEWEST) -> Contract:
    release = Version(version).release
    if release < _OLDEST:
        raise Unavailable(f"flashinfer {version} is too old: checksame calls the interface of 0.5 and later")
    decode, fa3 = kernel.startswith("decode"), kernel == "fa3"
    head_dims: list[int | tuple[int, int]] = (
        [64, 128, 192, 256] if kernel in ("fa2", "decode-tc") else [64, 128, 256]
    )
    # 192/128 needs K and V with different strides, which paged fa3 never takes.
    if kernel == "fa2" and release >= (0, 6, 18):
        head_dims.append((192, 128))
    return Contract(
        head_dims=tuple(head_dims),
        groups=_added_by(release, _DECODE_GROUPS) if kernel == "decode" else None,
        declines=_unserved,
        **({"prefill": False, "no_keys": True} if decode else ANY_LENGTHS),
        mla=not decode,
        window=True,
        soft_cap=True,
        rope=not fa3,
        alibi=not fa3,
        **dict.fromkeys(WRITTEN_OUT, kernel == "fa2"),
        fp8_cache=not fa3,  # fa3 takes one only with fp8 queries
        cache_formats=_added_by(release, _FORMATS) if kernel == "fa2" else (),
        mla_dims=((576, 512), (512, 512)) if release >= (0, 7) else ((576, 512),),
        mla_options=("fp8_cache",) if release >= (0, 7) and not decode else (),
        precision=_precision,
        hnd=True,
        lse_base="2",
        empty_lse=-math.inf if release >= (0, 7) else None,  # before, anything from -5e4 down
        same_bits=("rerun", "pages"),
    )


def _added_by(release: tuple[int, ...], first_releases: Mapping[Any, tuple[int, ...]]) -> tuple[Any, ...]:
    return tuple(item for item, first in first_releases.items() if release >= first)


def _precision(case: Case) -> str:
    """Return the precision class.

    MLA on an fp8 cache rounds the scale to bf16, and then each code * scale.
    """
    return "low" if case.kind == "mla" and case.fp8_cache else "fp32"


def _unserved(case: Case) -> str | None:
    """Return why flashinfer declines a case, or None."""
    if case.rope and (case.rope.interleaved or case.rope.dim not in (None, case.qk_dim)):
        return "fuses only RoPE that rotates the halves of the whole head"
    if case.kind == "mla" and case.fp8_cache and case.dtype != "bf16":
        return "takes an fp8 cache in MLA only with bf16 queries"
    if case.features.intersection(WRITTEN_OUT) and any(r.queries and not r.keys for r in case.requests):
        return "sizes a request's custom mask from its last page, so it needs a key"
    return _unserved_alibi(case) if case.alibi else None


def _unserved_alibi(case: Case) -> str | None:
    if case.alibi not in (True, standard_slopes(case.q_heads)):
        return "has only the standard ALiBi slopes"
    if case.rope or case.logits_soft_cap:
        return "has ALiBi only in place of RoPE, and adds it before a soft cap, not after"
    if "prefill" in case.features and (not case.causal or "spans" in case.features):
        return "takes ALiBi's distance with its sign, so no row may see later keys"
    return None
