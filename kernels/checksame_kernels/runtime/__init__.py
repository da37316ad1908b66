"""Compiles, caches, loads and launches kernels."""
