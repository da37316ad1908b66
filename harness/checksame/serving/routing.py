"""Which kernel serves a step."""

from collections.abc import Collection, Sequence

MOST_DECODE_GROUP = 5  # a larger one fills enough of the prefill kernel's tile
MOST_FLASHMLA_QUERIES = 32


def route(qo_lens: Sequence[int], group: int, mla: bool = False, off: Collection[str] = ()) -> list[str]:
    """Backends by name, the preferred first; one that cannot serve the step leaves it to the next.

    A name in `off` stands for a backend, or for all of its variants.
    """
    decode = set(qo_lens) == {1}
    if mla:
        uniform = len(set(qo_lens)) == 1 and qo_lens[0] <= MOST_FLASHMLA_QUERIES
        wanted = {"flashmla": uniform, "flashinfer-fa2": True, "triton": decode}
    else:
        narrow = decode and group <= MOST_DECODE_GROUP
        wanted = {"flashinfer-decode": narrow, "flashinfer-fa2": True, "triton": narrow}
    return switched_on([*(name for name, suits in wanted.items() if suits), "checksame"], off)


def switched_on(names: Sequence[str], off: Collection[str]) -> list[str]:
    return [name for name in names if name not in off and name.partition("-")[0] not in off]
