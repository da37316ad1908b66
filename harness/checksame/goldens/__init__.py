"""Goldens: a backend's recorded outputs, which stand in for it on machines where it cannot run."""

from checksame.goldens.store import BUILT_IN_GOLDENS, Recording, read_folder

__all__ = ["BUILT_IN_GOLDENS", "Recording", "read_folder"]
