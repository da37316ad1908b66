"""The options that `diff` and `replay` share."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from checksame.cli.options import Texts, option
from checksame.errors import ChecksameError

RECOMPUTING = "Recomputing attention calls"

SmScale = Annotated[
    str | None, option("X", "The softmax scale, where the dump lacks it: 0.0722 or 192**-0.5.", RECOMPUTING)
]
KvLen = Annotated[
    str | None,
    option("N[@STEP]", "The keys at the first step, or at STEP, where the dump lacks them.", RECOMPUTING),
]
KvCache = Annotated[
    Texts, option("DIR", "ktransformers' cache folder, if it is not beside the dump.", RECOMPUTING)
]
Causal = Annotated[bool, option(None, "A logged plan that does not say is causal.", RECOMPUTING, "--causal")]
Assume = Annotated[
    Texts,
    option("NAME=VALUE", "An option of the calls that the log does not show: window_left=4095.", RECOMPUTING),
]
Strict = Annotated[bool, option(None, "Fail a call whose scores have only 16 bits.", RECOMPUTING, "--strict")]
Save = Annotated[Path | None, option("DIR", "Save wrong calls as cases for `check`.", RECOMPUTING)]


def keep_out_of_dumps(outputs: Sequence[Path | None], dumps: Sequence[str | None]) -> None:
    for output in filter(None, outputs):
        for dump in filter(None, dumps):
            if Path(os.path.realpath(output)).is_relative_to(os.path.realpath(dump)):
                raise ChecksameError(f"{output} lies in the dump {dump}, and nothing is written there")
