"""FlashMLA: each `*call.py` calls its kernels, and `adapter.py` makes them backends."""
