"""The report of `checksame check`."""
