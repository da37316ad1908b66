"""The attention of real models: a table of well-known ones, and a reader of Hugging Face configs."""

from checksame.models.layer import Layer
from checksame.models.reading import read_model
from checksame.models.well_known import WELL_KNOWN

__all__ = ["WELL_KNOWN", "Layer", "read_model"]
