"""Kernels under test: their protocol, and how they are found by name."""

from checksame.backends.protocol import BuiltIn, Capacity, Contract, Unavailable, Unsupported, backend

__all__ = ["BuiltIn", "Capacity", "Contract", "Unavailable", "Unsupported", "backend"]
