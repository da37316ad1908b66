"""Prepares a batch on the host: checks its page table, picks a kernel and cuts it into work items."""
