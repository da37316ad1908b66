"""Prints each dependency of pyproject.toml pinned to its lower bound, but torch: an old one is gigabytes."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
for requirement in project["dependencies"] + extras:
    if ">=" in requirement and not requirement.startswith("torch>"):
        print(requirement.replace(">=", "=="))
