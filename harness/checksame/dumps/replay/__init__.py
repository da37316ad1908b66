"""Recomputes dumped attention calls from their own inputs, in float64. Importing this imports torch."""

from checksame.dumps.replay.run import replay

__all__ = ["replay"]
