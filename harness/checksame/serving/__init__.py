"""The parts of a server's attention step that lie around the kernels."""

from checksame.serving.metadata import Metadata, MetadataBuffers
from checksame.serving.per_device import PerDevice
from checksame.serving.projection import split_qkv
from checksame.serving.routing import route

__all__ = ["Metadata", "MetadataBuffers", "PerDevice", "route", "split_qkv"]
