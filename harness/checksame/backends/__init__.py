"""Kernels under test: their protocol, and how they are found by name."""

from checksame.backends.protocol import BuiltIn, Contract, Unavailable, Unsupported, backend

__all__ = ["BuiltIn", "Contract", "Unavailable", "Unsupported", "backend"]
