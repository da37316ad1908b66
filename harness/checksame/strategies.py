"""Hypothesis strategies for attention cases: the ones that `checksame fuzz` draws from."""

from checksame.fuzz.cases import cases
from checksame.fuzz.lengths import lengths, request_lists
from checksame.fuzz.limits import Limits

__all__ = ["Limits", "cases", "lengths", "request_lists"]
