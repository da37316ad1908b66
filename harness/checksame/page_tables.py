"""Page tables in their three spellings (CSR, block table, pointers), and their validation.

table = PageTable.from_block_table(block_table, kv_lens, qo_lens, page_size)
validate(table, pool_pages=len(pool), appending=True)  # PageTableError names the request and the fault
table.block_table(), table.kv_lens(), table.positions()
table.to_pointers(pages).from_pointers(pages)
"""

from checksame_kernels import Capacity, CapacityError, PageTable, PageTableError, validate

__all__ = ["Capacity", "CapacityError", "PageTable", "PageTableError", "validate"]
