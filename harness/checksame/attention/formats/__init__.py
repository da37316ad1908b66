"""Formats: how the cache and the output store their values."""
