"""The conventions in which kernels return an LSE: its base, and whether it counts the sinks."""

import math

import torch
from torch import Tensor

from checksame.backends import Contract

LSE_PER_NAT = {"e": 1.0, "2": math.log2(math.e)}  # an LSE in base e, times this, is in that base


def natural_lse(lse: Tensor, declared: Contract, sinks: Tensor | None) -> Tensor:
    """Convert an LSE [queries, q_heads] from a kernel's convention to the reference's: base e, with sinks."""
    lse = lse.double() / LSE_PER_NAT[declared.lse_base]
    return lse if sinks is None or declared.lse_sinks else torch.logaddexp(lse, sinks.double())
