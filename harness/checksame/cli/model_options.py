"""`--model` and `--tp`, which narrow a command to the attention of one model."""

from typing import TYPE_CHECKING, Annotated

from checksame.cli.options import WHAT, option
from checksame.errors import ChecksameError

if TYPE_CHECKING:
    from checksame.models import Layer

_MODEL = "Only this model's attention: a Hugging Face config.json, its folder, or a name on the Hub."
Model = Annotated[str | None, option("CONFIG", _MODEL, WHAT, "--model")]
Tp = Annotated[int, option("N", "With --model: one of N tensor-parallel ranks (1).", WHAT, "--tp", min=1)]


def layers_of(model: str | None, tp: int) -> "tuple[Layer, ...]":
    """Return the model's kinds of layer as one rank runs them; none without --model."""
    if model is None:
        if tp != 1:
            raise ChecksameError("--tp needs --model")
        return ()
    from checksame.models import read_model

    return read_model(model, tp)
