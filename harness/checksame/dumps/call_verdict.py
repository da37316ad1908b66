"""What recomputing one attention call showed."""

from dataclasses import dataclass
from typing import Literal, get_args

Standing = Literal["right", "lower precision", "unverified", "wrong", "invalid", "not replayed"]
STANDINGS: tuple[Standing, ...] = get_args(Standing)


@dataclass(frozen=True)
class CallVerdict:
    standing: Standing
    cause: str | None = None  # a sentence: "it leaves out the newest key", or why it was not replayed
    lines: tuple[str, ...] = ()
    share: float | None = None  # the largest error, as a share of its bound
    part: str = "out"  # or "lse"
    explained: bool = False  # a hypothesis reproduces the wrong result
    call: str = ""  # its shape and options, in words
    inferred: str = ""  # options that the dump does not show, with the values that fit the result

    @property
    def faulty(self) -> bool:
        return self.standing in ("wrong", "invalid")

    @property
    def cleared(self) -> bool:
        return self.standing in ("right", "lower precision")

    @property
    def severity(self) -> tuple[bool, bool, int, float]:
        return self.faulty, self.explained, STANDINGS.index(self.standing), self.share or 0.0

    def __str__(self) -> str:
        if self.cleared:
            bound = "the bound" if self.standing == "right" else "the bound for 16-bit scores"
            return f"right ({self.share:.2f} of {bound})" + (f" if {self.inferred}" if self.inferred else "")
        return self.standing + (f": {self.cause}" if self.cause else "")
