"""Runs the tests under checksame's own plugin. `--checksame-require` turns a missing GPU into a failure."""

import pytest

pytest_plugins = ["checksame.plugin"]


def pytest_itemcollected(item):
    if item.get_closest_marker("gpu"):
        item.add_marker(pytest.mark.checksame_needs("gpu"))
