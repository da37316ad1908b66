"""The tables and charts of `checksame bench`."""
