"""Keeps the import paths of earlier releases working.

`moved.py` lists what has moved, and `finder.py` serves the old paths from it. The other modules here are thin
stand-ins for released names that no longer exist. Only `checksame/__init__.py` imports this package.
"""

import sys

from checksame.compat.finder import OldPathFinder


def install() -> None:
    """Make the old import paths resolve. Nothing is imported until a program asks for one."""
    sys.meta_path.insert(0, OldPathFinder())
