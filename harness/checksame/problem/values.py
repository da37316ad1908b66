"""Generates a case's q, K and V by request and position, before any paging. The reference reads these."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from checksame.basics.hashing import hash_places, hash_runs, normals
from checksame.basics.tensors import DTYPES, bits, counting, ragged, to_device, upload
from checksame.problem.case import Case
from checksame.problem.recorded import load_tensors

WITH_STRENGTH = ("sharp", "offset", "outliers", "shifted", "needle", "level")  # patterns that it scales
OFFSET = 8.0  # the mean of V in the pattern "offset"
CENSUS_MARK = 64.0  # divided by a million keys, it is still a normal fp16 number
_MARKED = ("census", "tally", "level")  # these overwrite all of V
_OUTLIERS = slice(3, None, 29)
# Keys for each channel of a tally: one more or fewer is four times the bound.
_TALLY_DEPTH = {"fp16": 128, "bf16": 16, "fp32": 64}


def marked_keys(case: Case) -> int:
    """Return how many consecutive keys, from the focus on, the case's value pattern marks."""
    if case.values in ("tally", "level"):
        return case.v_dim * _TALLY_DEPTH[case.dtype]
    return case.v_dim if case.values == "census" else 1


def random_v(case: Case) -> bool:
    if "repeated_keys" in case.features:
        return False
    return case.values in ("normal", "sharp", "flat") or (
        case.kind == "paged" and case.values in ("outliers", "shifted", "needle")
    )


@dataclass(frozen=True)
class Tokens:
    """The logical tensors of a call, with its requests end to end.

    K and V are as the cache stores them: unrotated, and in an fp8 cache not yet multiplied by their scales.
    Those of a packed cache are float32, with each token's own scales applied.
    An fp8 q is held in the case's dtype, not yet multiplied by its scale.
    """

    q: Tensor  # [queries, q_heads, qk_dim]
    k: Tensor  # [keys, kv_heads, qk_dim]
    v: Tensor  # [keys, kv_heads, v_dim]; in MLA a view of k
    sinks: Tensor | None = None  # float32 [q_heads]
    random_v: bool = False  # V is random about zero and no token repeats, so roundings partly cancel

    @classmethod
    def generate(cls, case: Case, device: torch.device | str = "cpu") -> "Tokens":
        device, dtype = torch.device(device), DTYPES[case.dtype]
        if case.tensors:
            found = load_tensors(case, device)
            return cls(found["q"], found["k"], found["v"], found.get("sinks"))
        cache = case.attention.cache
        stored = cache.dtype(dtype)
        k_rows, v_rows, marks, q_rows = upload(
            [*_key_places(case), _query_hashes(case, "q")], np.int32, device
        )

        def drawn(rows: Tensor, dim: int) -> Tensor:
            """Generate standard normals. Channel groups with their own scale get different magnitudes."""
            values = normals(rows, case.kv_heads, dim)
            if group := cache.scale_group(dim):
                gains = (normals(~rows, case.kv_heads, -(-dim // group)) * 0.5 + 1).clamp_(0.25, 2)
                values *= gains.repeat_interleave(group, dim=-1)[..., :dim]
            return values

        def keys(part: slice) -> Tensor:
            k = drawn(k_rows[part], case.qk_dim)
            if case.kind == "mla":
                _shape_values(case, k[..., : case.v_dim], marks[part])
            return cache.encode(_shape_keys(case, k, marks[part]), "k", dtype)

        def values(part: slice) -> Tensor:
            rows = v_rows[part]
            v = (
                torch.empty(len(rows), case.kv_heads, case.v_dim, dtype=torch.float32, device=device)
                if case.values in _MARKED
                else drawn(rows, case.v_dim)
            )
            return cache.encode(_shape_values(case, v, marks[part]), "v", dtype)

        k = _in_chunks((case.total_keys, case.kv_heads, case.qk_dim), stored, device, keys)
        if case.kind == "mla":
            v = k[..., : case.v_dim]
        else:
            v = _in_chunks((case.total_keys, case.kv_heads, case.v_dim), stored, device, values)
        return cls(_queries(case, q_rows), k, v, _sinks(case, device), random_v(case))

    def with_keys(self, k: Tensor) -> "Tokens":
        """Replace K. In MLA that replaces V too, which is a part of it."""
        starts_alike = (self.v.data_ptr(), self.v.stride()) == (self.k.data_ptr(), self.k.stride())
        return replace(self, k=k, v=k[..., : self.v.shape[-1]] if self.v.numel() and starts_alike else self.v)

    def copy(self) -> "Tokens":
        other = self.with_keys(self.k.clone())
        v = self.v.clone() if other.v is self.v else other.v
        return replace(other, q=self.q.clone(), v=v, sinks=None if self.sinks is None else self.sinks.clone())

    def with_other_queries(self, case: Case) -> "Tokens":
        return replace(self, q=_queries(case, to_device(_query_hashes(case, "other q"), self.q.device)))

    def of_another_layer(self, case: Case) -> "Tokens":
        """Return tensors for a second layer: newly drawn queries, and q, K and V all negated.

        Every value changes, but the pattern of the scores stays.
        """
        other = case.attention.cache.of_another_layer
        k = other(self.k)
        v = k[..., : case.v_dim] if case.kind == "mla" else other(self.v)
        return replace(self, q=-self.with_other_queries(case).q, k=k, v=v)


def _key_places(case: Case) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each key, return the hashes of its K and of its V, and its position - focus."""
    position = counting(case.kv_lens)
    ids = np.array([number for r in case.requests for number in (r.prefix_id, r.id)])
    lengths = np.array([keys for r in case.requests for keys in (r.prefix, r.keys - r.prefix)])
    k, v = (hash_runs(case.seed, label, ids, lengths, position) for label in "kv")
    position -= case.focus
    if case.focus < 0:  # a census then ends where a needle would be
        position -= (np.array(case.kv_lens) - (marked_keys(case) - 1)).repeat(case.kv_lens)
    return k, v, position


def _query_hashes(case: Case, label: str) -> np.ndarray:
    """Hash each query's position, so that a decode step has the query of prefill's last row."""
    request, row = ragged(case.qo_lens)
    own, cached = np.array([(r.id, r.keys - r.queries) for r in case.requests]).T
    return hash_runs(case.seed, label, own, np.array(case.qo_lens), cached[request] + row)


def _queries(case: Case, rows: Tensor) -> Tensor:
    shape = (case.total_queries, case.q_heads, case.qk_dim)
    dtype, encode = DTYPES[case.dtype], case.attention.query.encode
    if case.values in ("census", "tally"):
        return torch.zeros(shape, dtype=dtype, device=rows.device)
    return _in_chunks(
        shape,
        dtype,
        rows.device,
        lambda part: encode(_shape_queries(case, normals(rows[part], *shape[1:])), dtype),
    )


def _sinks(case: Case, device: torch.device) -> Tensor | None:
    if not case.sinks:
        return None
    row = to_device(hash_places(case.seed, "sinks", np.zeros(1)), device)
    return (normals(row, case.q_heads, 1).view(-1) * 2 + 2).bfloat16().float()  # FA3 takes them in bf16


def _in_chunks(
    shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device, make: Callable[[slice], Tensor]
) -> Tensor:
    """Build a tensor a few rows at a time, so that its float32 temporaries stay small."""
    step = max(1, (2**17 if device.type == "cpu" else 2**25) // (shape[1] * shape[2]))
    if 0 < shape[0] <= step:
        return make(slice(None))
    whole = torch.empty(shape, dtype=dtype, device=device)
    for start in range(0, shape[0], step):
        part = slice(start, start + step)
        bits(whole)[part] = bits(make(part))
    return whole


# The patterns edit standard normals in place, one correctly rounded operation at a time.
# "shifted", "level" and "needle" use the last channel, which in MLA is no part of V if K has RoPE channels.


def _gain(case: Case, full: float) -> float:
    return 1 + (full - 1) * case.strength


def _shape_queries(case: Case, q: Tensor) -> Tensor:
    match case.values:
        case "sharp":
            q *= _gain(case, 8)
        case "flat":
            q *= 1 / 16
        case "outliers":
            q[..., _OUTLIERS] *= _gain(case, 2)
        case "shifted":  # every score of a row moves by the same amount, up or down
            q[..., -1] *= case.strength * (96 if case.dtype == "fp16" else 1024)  # q . k fits the dtype
        case "needle":
            q[..., -1] = 8 * case.strength
        case "level":  # as "shifted", but the scores of a row are equal in any precision
            q[..., :-1] = 0
            q[..., -1] *= case.strength * (96 if case.dtype == "fp16" else 2048)
    return q


def _shape_keys(case: Case, k: Tensor, from_focus: Tensor) -> Tensor:
    match case.values:
        case "outliers":
            k[..., _OUTLIERS] *= _gain(case, 8)
        case "shifted" | "level":
            k[..., -1] = 128
        case "needle":
            k[..., -1] = (from_focus == 0)[:, None] * 32
    return k


def _shape_values(case: Case, v: Tensor, from_focus: Tensor) -> Tensor:
    match case.values:
        case "offset":
            v += OFFSET * case.strength
        case "outliers":
            v[..., _OUTLIERS] *= _gain(case, 4 if case.kind == "mla" else 64)
        case "census":  # channel c marks key focus + c
            v[:] = (from_focus[:, None, None] == torch.arange(case.v_dim, device=v.device)) * CENSUS_MARK
        case "tally" | "level":  # each lap round the channels starts at another one
            channel = (from_focus + from_focus // case.v_dim * 37) % case.v_dim
            channel.masked_fill_((from_focus < 0) | (from_focus >= marked_keys(case)), -1)
            v[:] = (channel[:, None, None] == torch.arange(case.v_dim, device=v.device)) * CENSUS_MARK
    return v
