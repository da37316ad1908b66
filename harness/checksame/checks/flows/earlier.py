"""A batch at an earlier time: its requests are shorter, and lie on the same pages."""

import numpy as np

from checksame.basics.tensors import offsets, ragged
from checksame.problem import Case
from checksame.problem.placement import Placement


def placed_within(whole: Placement, case: Case) -> Placement:
    """Place an earlier step's requests on the pages of a later one.

    The block table keeps the pages that the requests have yet to reach, as a server's does.
    """
    kv_lens, qo_lens, size = np.array(case.kv_lens), np.array(case.qo_lens), case.page_size
    pages = -(-kv_lens // size)
    request, position = ragged(kv_lens)
    batch_indices, row = ragged(qo_lens)
    return Placement(
        pool_pages=whole.pool_pages,
        qo_indptr=offsets(qo_lens),
        kv_indptr=offsets(pages),
        kv_indices=whole.block_table[ragged(pages)],
        kv_last_page_len=np.where(kv_lens > 0, (kv_lens - 1) % size + 1, 0),
        kv_lens=kv_lens,
        block_table=whole.block_table,
        key_page=whole.block_table[request, position // size],
        key_slot=position % size,
        batch_indices=batch_indices,
        positions=(kv_lens - qo_lens)[batch_indices] + row,
    )


def keys_within(whole: Case, case: Case) -> np.ndarray:
    """Return the indices of the keys of `case` among those of `whole`."""
    request, position = ragged(case.kv_lens)
    return offsets(whole.kv_lens)[request] + position
