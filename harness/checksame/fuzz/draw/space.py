"""The set of cases that may be drawn for one backend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from checksame.backends import Contract
from checksame.fuzz.draw.checks import rotation
from checksame.fuzz.limits import Limits
from checksame.models import WELL_KNOWN, Layer
from checksame.problem.case import Kind

_T = TypeVar("_T")
_PAGE_SIZES = (16, 16, 16, 1, 1, 1, 2, 4, 8, 32, 32, 64, 64, 128, 128, 256, 3, 5, 7, 17, 24, 48, 512, 1024)
_LEAST_KEYS = 256  # that the limits must leave room for under a model's heads


def declared(contract: Contract, **choices: _T) -> list[_T]:
    """Return the values of those keywords whose flag the contract has."""
    return [value for feature, value in choices.items() if getattr(contract, feature)]


def kinds(contract: Contract) -> list[Kind]:
    """List the kinds of attention that the contract serves; repeats make one likelier."""
    paged = contract.paged and bool(contract.head_dims) and (contract.nhd or contract.hnd)
    paged &= contract.groups is None or bool(contract.groups)
    found: list[Kind] = ["paged"] * 4 if paged else []
    return [*found, "mla"] if contract.mla and contract.nhd and contract.mla_dims else found


def page_sizes(contract: Contract, largest: int) -> list[int]:
    if contract.page_sizes is not None:
        return [size for size in contract.page_sizes if contract.serves_page_size(size)]
    usual = [size for size in _PAGE_SIZES if size <= largest and contract.serves_page_size(size)]
    return usual or [contract.page_multiple]


def admits_cases(contract: Contract) -> bool:
    masks = contract.causal or contract.non_causal
    return bool(kinds(contract) and contract.dtypes and page_sizes(contract, 1) and masks)


@dataclass(frozen=True)
class Space:
    """The cases that may be drawn for one backend: its contract, size limits and checks.

    `heads`, `fixed` and `layers` narrow them further, as in a `Scope`.
    """

    contract: Contract = field(default_factory=Contract)
    limits: Limits = field(default_factory=Limits)
    options_at_once: int = 2
    checks: Sequence[str] = rotation()
    heads: Sequence[tuple[int, int]] = ()
    fixed: Mapping[str, Sequence[Any]] = field(default_factory=dict, hash=False)
    layers: Sequence[Layer] = ()

    def __post_init__(self) -> None:
        if not admits_cases(self.contract):
            raise ValueError(f"contract={self.contract} admits no case")

    @cached_property
    def models(self) -> dict[Kind, list[list[Layer]]]:
        """The well-known layers that the contract and limits allow, each as its shards for several `tp`."""
        found: dict[Kind, list[list[Layer]]] = {"paged": [], "mla": []}
        for layer in WELL_KNOWN:
            if shards := [shard for tp in layer.tp_sizes if self._allows(shard := layer.sharded(tp))]:
                found[layer.settings["kind"]].append(shards)
        return found

    def _allows(self, layer: Layer) -> bool:
        kind, q_heads, kv_heads, qk_dim, v_dim = layer.geometry.values()
        if kind == "mla":
            return (qk_dim, v_dim) in self.contract.mla_dims
        groups = self.contract.groups
        served = (qk_dim, v_dim) in self.contract.dim_pairs and (not groups or q_heads // kv_heads in groups)
        return served and _LEAST_KEYS * kv_heads * qk_dim <= self.limits.elements
