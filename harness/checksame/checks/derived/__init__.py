"""Checks that derive another call from the case: with other values, other requests, or a part of the keys."""
