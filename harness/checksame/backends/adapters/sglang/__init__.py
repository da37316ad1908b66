"""SGLang's Triton kernels: `call.py` calls them, and `adapter.py` makes those backends."""
