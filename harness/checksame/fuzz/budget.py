"""How long a campaign goes on."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    examples: float = math.inf
    seconds: float = math.inf
    shrink_seconds: float = 30.0  # for each finding
    findings: int = 5  # a backend leaves the campaign after so many, of different causes
