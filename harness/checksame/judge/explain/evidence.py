"""The input and the result of explaining a wrong output: `Evidence` and `Explanation`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from checksame.reference import Call

UNEXPLAINED = "unexplained"
# Every key that an Explanation may have as its cause. A list of known faults is checked against these.
CAUSES = (
    *("missing-keys", "extra-keys", "wrong-keys", "wrong-page", "unused-slots", "head-mapping", "channels"),
    *("scale", "dropped-option", "rope", "score-mod", "score-sums", "output-factor"),
    *("cache-scales", "cache-format"),
    *("lse", "lse-base"),
    *("lost-values", "finite-mask", "sink-overflow"),
    *("unwritten", "page-placement", "strides", "batch-mates", "extreme-values"),
    *("nan", "zeros", "empty-rows", "misplaced-output", "stale-slot", UNEXPLAINED),
)
Runs = tuple[tuple[int, int, int], ...]  # the first key, one past the last, and how often each was read


@dataclass(frozen=True)
class SeenKeys:
    """The keys that some rows of one request read under one head, for a report to draw."""

    request: int
    head: int
    rows: tuple[tuple[int, Runs], ...]  # ascending
    source: Literal["census", "hypothesis"]


@dataclass(frozen=True)
class Explanation:
    cause: str  # a short key that findings are grouped by
    summary: str  # what the kernel did, as a verb phrase: "leaves out the newest key"
    lines: tuple[str, ...]
    seen: SeenKeys | None = None


@dataclass(frozen=True)
class Paging:
    """Where a call's keys lie in the paged cache, as far as that is known."""

    page_size: int
    pages: Sequence[Sequence[int]] | None = None  # each request's page ids
    k_pool: Tensor | None = None  # [pages, page_size, kv_heads, dim]; needs `pages`
    v_pool: Tensor | None = None
    first_page: int = 0  # the id of the pools' first page

    def place(self, request: int, key: int) -> str:
        page, slot = divmod(key, self.page_size)
        name = f"page {self.pages[request][page]}" if self.pages else f"the request's page {page}"
        return f"{name}, slot {slot}"


@dataclass(frozen=True)
class Evidence(Call):
    """A call together with the result that a kernel gave for it."""

    out: Tensor  # [queries, q_heads, v_dim]
    lse: Tensor | None = None  # [queries, q_heads], base e
    paging: Paging | None = None
    judge_empty_rows: bool = False  # whether rows that see no key must be 0
