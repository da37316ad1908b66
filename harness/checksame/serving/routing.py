"""Which kernel serves a step."""

from collections.abc import Collection, Iterable, Sequence
from typing import SupportsInt

MOST_DECODE_GROUP = 5  # a larger one fills enough of the prefill kernel's tile
MOST_FLASHMLA_QUERIES = 32


def route(
    qo_lens: Iterable[SupportsInt], group: int, mla: bool = False, off: Collection[str] = ()
) -> list[str]:
    """List the backends for a step by name, the preferred first. If one cannot serve it, the next does.

    A name in `off` stands for a backend, or for all of its variants.
    """
    lengths = set(map(int, qo_lens))
    decode = lengths == {1}
    if mla:
        uniform = len(lengths) == 1 and max(lengths) <= MOST_FLASHMLA_QUERIES
        wanted = {"flashmla": uniform, "flashinfer-fa2": True, "triton": decode}
    else:
        narrow = decode and group <= MOST_DECODE_GROUP
        wanted = {"flashinfer-decode": narrow, "flashinfer-fa2": True, "triton": narrow}
    return switched_on([*(name for name, suits in wanted.items() if suits), "checksame"], off)


def switched_on(names: Sequence[str], off: Collection[str]) -> list[str]:
    return [name for name in names if name not in off and name.partition("-")[0] not in off]
