"""Correctness and parity harness for paged-attention and MLA kernels.

Public names load on first use, so that importing the package does not import torch.
"""

from importlib import import_module
from typing import Any

from checksame import compat
from checksame.errors import ChecksameError

compat.install()

_HOMES = {
    "Batch": "checksame.problem",
    "Case": "checksame.problem",
    "Request": "checksame.problem",
    "PageTable": "checksame.page_tables",
    "PageTableError": "checksame.page_tables",
    "validate": "checksame.page_tables",
    "Unsupported": "checksame.backends",
    "backend": "checksame.backends",
    "assert_attention": "checksame.assertions",
    "assert_backend": "checksame.assertions",
    "assert_mla_attention": "checksame.assertions",
    "assert_paged_attention": "checksame.assertions",
    "assert_topk_attention": "checksame.assertions",
    "assert_same": "checksame.dumps",
    "diff": "checksame.dumps",
    "replay": "checksame.dumps.replay",
    "record": "checksame.recording",
    "current_recorder": "checksame.recording",
    "register_attention": "checksame.recording.transformers_attention",
}

__all__ = ["ChecksameError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'checksame' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
