"""Hypothesis strategies for attention cases: the ones that `checksame fuzz` draws from."""

from checksame.fuzz.cases import cases, layouts, specialisations
from checksame.fuzz.draw.lengths import lengths, request_lists
from checksame.fuzz.draw.machine import server_machine, serving_cases
from checksame.fuzz.draw.space import Space
from checksame.fuzz.draw.specialisation import Specialisation
from checksame.fuzz.limits import Limits

__all__ = [
    "Limits",
    "Space",
    "Specialisation",
    "cases",
    "layouts",
    "lengths",
    "request_lists",
    "server_machine",
    "serving_cases",
    "specialisations",
]
