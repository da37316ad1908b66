"""Sorts the feature arguments of a recorded call into manifest values and tensors."""

from collections.abc import Mapping
from dataclasses import asdict, is_dataclass
from typing import Any

import torch
from torch import Tensor

from checksame.attention.building import with_plain_numbers
from checksame.attention.description import UNUSED_ARGUMENTS
from checksame.dumps.attention import ARGUMENT
from checksame.errors import ChecksameError


def split_arguments(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the arguments that JSON can hold, and the tensors under their names in a recording."""
    settings, tensors = {}, {}
    for name, value in with_plain_numbers(arguments).items():
        if value is None:
            continue
        if callable(value):
            raise ChecksameError(f"a recording holds no code, so it cannot hold {name}; give a custom_mask")
        if UNUSED_ARGUMENTS[name] is not None:
            settings[name] = type(UNUSED_ARGUMENTS[name])(value)
        elif is_dataclass(value) and not isinstance(value, type):
            settings[name] = asdict(value)
        else:
            tensors[name if name == "sinks" else ARGUMENT + name] = torch.as_tensor(value)
    return settings, tensors
