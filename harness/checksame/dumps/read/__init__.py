"""Reads a dump: file formats, each producer's layout, and the attention calls in them."""
