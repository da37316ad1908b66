"""The description of an attention call: its masks, score mods and formats, one feature in each file.

The rest of the harness works from this description and names no feature. CONTRIBUTING.md says how to add one.
"""

from checksame.attention.description import Attention
from checksame.attention.feature import Draw, Feature, Keeps, Mistake
from checksame.attention.places import Places, Rows, Shape
from checksame.attention.registry import OPTIONAL, REGISTERED

__all__ = [
    "OPTIONAL",
    "REGISTERED",
    "Attention",
    "Draw",
    "Feature",
    "Keeps",
    "Mistake",
    "Places",
    "Rows",
    "Shape",
]
