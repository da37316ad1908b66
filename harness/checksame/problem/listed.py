"""Where the keys that top-k lists name lie in memory: their slots, and the second pool."""

from dataclasses import replace

import numpy as np
import torch

from checksame.attention.key_lists import KeyList
from checksame.basics.tensors import offsets
from checksame.problem.case import Case
from checksame.problem.placement import Placement, place


def second_pool_of(case: Case) -> tuple[Case, Placement]:
    """Describe the second pool: a cache for the same requests, with its own pages in another order."""
    memory = {"pools": 1, "first_page": 0, "page_gap": 0, "page_order": "shuffled", "seed": case.seed ^ 1}
    other = replace(case, page_size=case.extra_page_size or case.page_size, **memory)  # type: ignore[arg-type]
    return other, place(other)


def key_indices(entries: np.ndarray, host: Placement) -> np.ndarray:
    """Turn positions [tokens, width] into indices among all of the batch's keys. -1 stays -1."""
    return np.where(entries >= 0, offsets(host.kv_lens)[host.batch_indices][:, None] + entries, -1)


def slots_of(own: KeyList, host: Placement, page_size: int) -> torch.Tensor:
    """Return page * page_size + offset for each entry, or -1."""
    slots = np.append(host.key_page * page_size + host.key_slot, -1)
    return torch.from_numpy(slots[key_indices(own.entries, host)].astype(np.int32))


def named_keys(entries: np.ndarray, host: Placement) -> np.ndarray:
    """Return booleans [keys]: whether any of these entries names the key."""
    named = np.zeros(len(host.key_page) + 1, bool)
    named[key_indices(entries, host)] = True
    return named[:-1]
