"""Masks: each says which keys a query row sees. Query j of m has the position p = keys - m + j."""
