"""The attention calls in flashinfer's log: each `run` with its `plan`, and the single-request calls."""

import re
from collections import ChainMap
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from checksame.dumps.attention import (
    Dumped,
    InvalidCall,
    Lacking,
    NotReplayable,
    indexed,
    integers,
    swapped,
)
from checksame.dumps.entries import Call, Dump, Site
from checksame.dumps.options import Options
from checksame.dumps.page_table import Pages, field_of
from checksame.dumps.tensors import Lazy, Tensor

_KNOWN = re.compile(
    r"Batch(?:(?:Prefill|Decode)With(?:Paged|Ragged)KVCache|MLAPagedAttention)Wrapper\.run"
    r"|single_(?:prefill|decode)_with_kv_cache"
)
_OTHER_ATTENTION = re.compile(r".*(?:Attention|KVCache)\w*\.run|.*_with_kv_cache\w*|.*attention\w*")
# Arguments that change the result in ways that the reference does not compute.
_BEYOND = re.compile(
    r"(packed_)?custom_mask|prefix_len_ptr|token_pos_in_items_ptr|max_item_len_ptr|kv_cache_sf(\.\d)?"
    r"|scale_[qkv]|o_scale|(ckv|kpe|bmm\d)_scale(_arr)?|skip_softmax_threshold_scale_factor|[vo]_indptr"
    r"|variant_owns_mask|arg_\d+"
)
_RESULTS = {"result": "out", "result_0": "out", "result_1": "lse"}


def add_sites(dump: Dump, options: Options) -> None:
    sites: dict[Call, Site] = {}
    for entry in dump.entries:
        call = entry.call
        if not call or not (_KNOWN.fullmatch(call.function) or _OTHER_ATTENTION.fullmatch(call.function)):
            continue
        if call not in sites:
            layout = options.kv_layouts[-1 if dump.side == "b" else 0] if options.kv_layouts else None
            load = partial(_load, call, options, layout)
            sites[call] = Site(entry.key._replace(name=call.name), entry.file.rpartition("/")[0], load)
        entry.sites = (sites[call],)
        entry.part = _RESULTS.get(entry.key.name.removeprefix(f"{call.name}."), "input")
    dump.sites += sites.values()


def _load(call: Call, options: Options, layout: str | None) -> Dumped:
    if not _KNOWN.fullmatch(call.function):
        raise NotReplayable(f"the arguments of {call.function} are not known")
    if call.captured:
        raise NotReplayable("it ran in a CUDA graph, so the log does not say which plan it used")
    if call.function.endswith(".run") and not call.plan:
        raise NotReplayable("its plan was not logged")
    owners = [owner for owner in (call, call.plan, call.constructor) if owner]
    arguments = ChainMap(*(owner.arguments for owner in owners), options.assumed)
    tensors = ChainMap(*(owner.tensors for owner in owners))
    for name, value in (*arguments.items(), *tensors.items()):
        if _BEYOND.fullmatch(name) and value is not False:
            raise NotReplayable(f"the reference does not compute {name}")
    if "MLA" in call.function:
        q, k, v = *_mla(tensors, arguments), None
    else:
        q = {"q": _needed(tensors, "q")}
        keys, v = _keys_and_values(tensors, arguments, layout)
        k = {"k": keys}
    out = next((tensors[name].load() for name in ("result", "result_0") if name in call.tensors), None)
    lse = tensors["result_1"].load() if "result_1" in call.tensors else None
    if call.function.startswith("single_decode"):
        q, out, lse = {"q": indexed(q["q"], None)}, out and indexed(out, None), lse and indexed(lse, None)
    natural = arguments.get("return_lse_base_on_e") or {"ln", "basee"} & {*map(str, arguments.values())}
    return Dumped(
        q,
        k,
        v,
        *_lengths(call, tensors, arguments, len(next(iter(q.values())).raw), len(next(iter(k.values())).raw)),
        _settings(call, tensors, arguments, sum(part.shape[-1] for part in q.values())),
        out,
        swapped(lse, 0, 1) if lse and arguments.get("lse_layout") == "HN" else lse,
        tensors["sinks"].load() if "sinks" in tensors else None,
        lse_base="e" if natural else "2",
        fp32_scores=_has_fp32_scores(arguments, next(iter(k.values()))),
        unknown=_unknown(call.function, arguments),
    )


def _unknown(function: str, arguments: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the options that a wrapper's `forward` may have set: SGLang calls it, and it is not logged."""
    if "KVCacheWrapper" not in function or arguments.get("pos_encoding_mode", "NONE") != "NONE":
        return ()
    settable = ("window_left", "logits_soft_cap", "sm_scale", *(["causal"] if "Prefill" in function else []))
    return tuple(name for name in settable if name not in arguments)


def _has_fp32_scores(arguments: Mapping[str, Any], cache: Tensor) -> bool:
    """Return whether the call is known to use fp32 scores, in a setup that the bound was calibrated on."""
    plain = (
        not arguments.get("use_fp16_qk_reduction") and arguments.get("pos_encoding_mode", "NONE") == "NONE"
    )
    return plain and arguments.get("backend") in ("fa2", "fa3") and cache.raw.itemsize == 2


def _needed(tensors: Mapping[str, Lazy], name: str) -> Tensor:
    if name not in tensors:
        raise NotReplayable(f"the log lacks its {name}")
    return tensors[name].load()


def _mla(tensors: Mapping[str, Lazy], arguments: Mapping[str, Any]) -> tuple[dict, dict]:
    """Return an MLA call's (q_nope, q_pe) and (ckv, k_pe), as two dicts by name.

    The queries and the cache may each be logged as two arguments, as a pair, or as one packed tensor.
    """

    def parts(first: str, second: str, packed: str) -> tuple[Tensor, Tensor]:
        if packed in tensors:
            whole, latent = tensors[packed].load(), int(arguments.get("head_dim_ckv", 512))
            return indexed(whole, np.s_[..., :latent]), indexed(whole, np.s_[..., latent:])
        if f"{packed}.0" in tensors:
            first, second = f"{packed}.0", f"{packed}.1"
        return _needed(tensors, first), _needed(tensors, second)

    q, cache = parts("q_nope", "q_pe", "query"), parts("ckv_cache", "kpe_cache", "kv_cache")
    ckv, k_pe = (indexed(part, np.s_[:, :, None]) if part.raw.ndim == 3 else part for part in cache)
    return {"q_nope": q[0], "q_pe": q[1]}, {"ckv": ckv, "k_pe": k_pe}


def _keys_and_values(
    tensors: Mapping[str, Lazy], arguments: Mapping[str, Any], layout: str | None
) -> tuple[Tensor, Tensor]:
    if "k" in tensors:
        k, v = _needed(tensors, "k"), _needed(tensors, "v")
    else:
        if "paged_kv_cache" in tensors:
            k, v = (indexed(tensors["paged_kv_cache"].load(), np.s_[:, half]) for half in (0, 1))
        else:
            k, v = _needed(tensors, "paged_kv_cache.0"), _needed(tensors, "paged_kv_cache.1")
        if k.raw.ndim == 3:  # pages of one slot may lack that axis
            return indexed(k, np.s_[:, None]), indexed(v, np.s_[:, None])
    layout = layout or arguments.get("kv_layout") or _evident_layout(k, arguments.get("num_kv_heads"))
    if layout == "HND":
        k, v = swapped(k, -3, -2), swapped(v, -3, -2)
    for name, size in (("page_size", k.shape[-3]), ("num_kv_heads", k.shape[-2])):
        if arguments.get(name, size) != size:
            raise InvalidCall(f"the plan has {name} {arguments[name]}, and the {layout} cache {size}")
    return k, v


def _evident_layout(k: Tensor, kv_heads: Any) -> str:
    """Infer NHD or HND from K's shape, for a wrapper whose constructor was not logged."""
    first, second = k.shape[-3:-1]
    if (first == second != 1) or kv_heads not in (first, second):
        raise Lacking("the wrapper's constructor was not logged: give --kv-layout NHD or HND")
    return "NHD" if second == kv_heads else "HND"


def _lengths(
    call: Call, tensors: Mapping[str, Lazy], arguments: Mapping[str, Any], rows: int, keys: int
) -> tuple[np.ndarray, Pages | np.ndarray]:
    if call.function.startswith("single"):
        return np.array([0, rows]), np.array([0, keys])
    if "Ragged" in call.function:
        return integers(_needed(tensors, "qo_indptr")), integers(_needed(tensors, "kv_indptr"))
    fields = {field: tensors[name].load() for name in tensors if (field := field_of(name))}
    table = Pages.of({field: integers(tensor).reshape(tensor.shape) for field, tensor in fields.items()})
    if table is None and call.plan and call.plan.cut_short:
        raise NotReplayable("its plan's page table was logged only as text, and the text is cut short")
    if table is None:
        raise NotReplayable("the log lacks its page table")
    for name in ("qo_indptr", "cum_seq_lens_q"):
        if name in tensors:
            return integers(tensors[name].load()), table
    return np.arange(len(table.indptr)) * int(arguments.get("q_len_per_req", 1)), table


def _settings(
    call: Call, tensors: Mapping[str, Lazy], arguments: Mapping[str, Any], dim: int
) -> dict[str, Any]:
    def factor(name: str) -> float:
        if name not in tensors:
            return float(arguments.get(name, 1.0))
        if (values := tensors[name].load().numbers()).size != 1:
            raise NotReplayable(f"the reference does not compute a {name} for each head")
        return float(values.item())

    scale = arguments.get("sm_scale")
    if scale is None and "MLA" in call.function:
        raise Lacking("its plan names no scale: give --sm-scale X")
    encoding = arguments.get("pos_encoding_mode", "NONE")
    if encoding not in ("NONE", "ROPE_LLAMA"):
        raise NotReplayable(f"the reference does not compute {encoding}")
    rope = {"base": arguments.get("rope_theta", 1e4), "scale": arguments.get("rope_scale", 1.0)}
    decode = "decode" in call.function.lower()
    return {
        "sm_scale": float(dim**-0.5 if scale is None else scale) * factor("q_scale"),
        "causal": bool(arguments.get("is_causal", True) if decode else arguments.get("causal")),
        "window_left": int(arguments.get("window_left", -1)),
        "logits_soft_cap": max(float(arguments.get("logits_soft_cap", 0)), 0.0),
        "k_scale": factor("k_scale"),
        "v_scale": factor("v_scale"),
        "rope": rope if encoding == "ROPE_LLAMA" else None,
    }
