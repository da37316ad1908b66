"""Writes a finding as a stand-alone script that needs only torch and the kernel."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from checksame.backends import Contract
from checksame.problem import Case
from checksame.problem.cache import page_shapes
from checksame.problem.describe import describe
from checksame.problem.placement import place
from checksame.problem.values import marked_keys, random_v

_FLASH_BUILDS = ("vllm-fa3", "vllm-fa2", "standalone", "upstream")


def script(case: Case, backend: str, message: str = "", contract: Contract | None = None) -> str | None:
    """The script exits with status 1 if the output or the LSE of one call is wrong, in any of 20 runs.

    None for sequences, freed pages, recorded tensors, and checksame's own backends.
    """
    call = _call(backend, contract)
    if call is None or case.steps or case.serving or case.tensors:
        return None
    if contract is None:
        contract = Contract(lse_base="2" if call["call"] == "flashinfer" else "e", empty_lse=None)
    host = place(case)
    pages = [host.kv_indices[a:b].tolist() for a, b in zip(host.kv_indptr, host.kv_indptr[1:], strict=False)]
    return (
        _templates()
        .get_template("script.py.j2")
        .render(
            **call,
            header=[f"{backend}: {describe(case)}", *message.splitlines()],
            case=case,
            contract=contract,
            mla=case.kind == "mla",
            pages=pages,
            pool_pages=host.pool_pages,
            page_shapes=page_shapes(case),
            marked_keys=marked_keys(case),
            random_v=random_v(case),
        )
    )


def _call(backend: str, contract: Contract | None) -> dict[str, Any] | None:
    """The template that calls the backend, and its variables."""
    if ":" in backend:
        where, _, name = backend.rpartition(":")
        file = str(Path(where).expanduser().resolve()) if where.lower().endswith(".py") else None
        return {"call": "own", "module": where, "file": file, "name": name}
    if backend.startswith("flashinfer-"):
        return {"call": "flashinfer", "variant": backend.removeprefix("flashinfer-")}
    if backend.startswith("flash-attn"):
        variant = backend.removeprefix("flash-attn").lstrip("-")
        build = variant if variant in _FLASH_BUILDS else _flash_build(contract)
        return {"call": "flash_attn", "build": build, "paged": variant != "unpaged"}
    return {"call": "flashmla"} if backend == "flashmla" else None


def _flash_build(contract: Contract | None) -> str:
    """The build that a plain "flash-attn" stood for shows in what it declared."""
    if contract is None or contract.mla:
        return "vllm-fa3"
    return "upstream" if contract.page_multiple == 256 else "vllm-fa2"


def _comment(text: str) -> str:
    return "# " + "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _literal(value: Any) -> str:
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)


def _page_list(pages: Sequence[int]) -> str:
    step = pages[1] - pages[0] if len(pages) > 4 else 0
    if step and list(pages) == list(range(pages[0], pages[-1] + step, step)):
        return f"range({pages[0]}, {pages[-1] + step}, {step})"
    return str(pages)


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(comment=_comment, literal=_literal, page_list=_page_list)
    return environment
