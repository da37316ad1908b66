"""Finds which tensor of one run corresponds to which tensor of the other, and gives both one shape."""
