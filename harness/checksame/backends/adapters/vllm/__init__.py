"""vLLM's Triton kernels: one file calls each, and `adapter.py` makes those backends."""
