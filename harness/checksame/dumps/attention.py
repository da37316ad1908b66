"""An attention call as a dump holds it, whoever wrote it. The tensors still lie in their files."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from checksame.dumps.page_table import Pages
from checksame.dumps.tensors import Tensor

ARGUMENT = "argument."  # in a recording, starts the names of the tensors that belong to `Dumped.settings`


class NotReplayable(Exception):
    """The call uses something that the reference does not compute. The message says what."""


class Lacking(NotReplayable):
    """The dump lacks something that an option can give. The message names the option."""


class InvalidCall(Exception):
    """The call's own arguments do not fit together, which is a fault of the run."""


@dataclass(frozen=True)
class Dumped:
    """An attention call's tensors and settings, as a dump holds them.

    `q` and `k` are one tensor each, or in MLA two parts to be concatenated along the channels.
    """

    q: dict[str, Tensor]  # [rows, q_heads, dim], by name; rows past qo_indptr are padding
    k: dict[str, Tensor]  # [pages, page_size, kv_heads, dim]; without a table, [keys, kv_heads, dim]
    v: Tensor | None  # None in MLA, where V is the first part of K
    qo_indptr: np.ndarray
    table: Pages | np.ndarray  # or where each request's keys begin
    settings: Mapping[str, Any]  # `sm_scale`, and features named as a Batch's attributes; some are Tensors
    out: Tensor | None  # None where the call never returned
    lse: Tensor | None = None  # [rows, q_heads]
    sinks: Tensor | None = None
    lse_base: str = "e"
    fp32_scores: bool = False  # the kernel is known to have them, so that 16-bit scores excuse nothing
    # The options that the dump cannot show. `settings` has their defaults, or lacks them.
    unknown: tuple[str, ...] = ()
    lse_sinks: bool = True  # the LSE counts the sinks


def integers(tensor: Tensor) -> np.ndarray:
    if "int" not in tensor.dtype:
        raise InvalidCall(f"its page table or lengths are {tensor.dtype}, not integers")
    return tensor.raw.astype(np.int64).reshape(-1)


def indexed(tensor: Tensor, index: Any) -> Tensor:
    return Tensor(tensor.raw[index], tensor.dtype)


def swapped(tensor: Tensor, first: int, second: int) -> Tensor:
    return Tensor(tensor.raw.swapaxes(first, second), tensor.dtype)
