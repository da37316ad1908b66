"""Hypothesis strategies for attention cases: the ones that `checksame fuzz` draws from."""

from checksame.fuzz.cases import Space, cases
from checksame.fuzz.lengths import lengths, request_lists
from checksame.fuzz.limits import Limits
from checksame.fuzz.machine import server_machine, serving_cases

__all__ = ["Limits", "Space", "cases", "lengths", "request_lists", "server_machine", "serving_cases"]
