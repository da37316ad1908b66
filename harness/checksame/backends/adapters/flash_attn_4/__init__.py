"""FlashAttention-4: `call.py` calls it, and `adapter.py` makes that a backend."""
