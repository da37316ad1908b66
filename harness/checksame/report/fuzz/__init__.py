"""The report of `checksame fuzz`."""
