import re
from pathlib import Path


def test_the_first_example_runs():
    manual = (Path(__file__).parents[2] / "docs/kernels.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], names)
    assert names["lse"].shape == (38, 8)
