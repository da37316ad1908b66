"""The reports of `checksame diff` and `checksame replay`."""
