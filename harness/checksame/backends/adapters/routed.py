"""Dispatches each step to one of the other backends by its shapes, as an inference server does."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from checksame.backends.adapters import BUILT_IN
from checksame.backends.adapters.common import version_of
from checksame.backends.loading import load_target
from checksame.backends.protocol import Contract, Unavailable, Unsupported
from checksame.basics.tensors import narrow_to
from checksame.problem import Batch
from checksame.serving.routing import route, switched_on

_AROUND_ATTENTION = ("flashinfer-fa2", "checksame")  # for RoPE and the append, in order of preference


class Routed:
    def __init__(self, device: torch.device) -> None:
        self.contract = replace(self.declare(), emulated=device.type == "cpu")
        self.route = ""  # of the current plan: the backend that serves it, and why earlier ones declined
        self._device = device
        self._members: dict[str, Any] = {}  # an adapter, or why it cannot run
        try:  # flashinfer serves most steps, so its known faults show here too
            self.version = f"flashinfer {self._member('flashinfer-fa2').version}"
        except Unavailable:
            self.version = version_of("checksame")

    @staticmethod
    def declare() -> Contract:
        return Contract(
            head_dims=(64, 128, 192),
            groups=(*range(1, 11), 16),
            mla=True,
            rope=True,
            fp8_cache=True,
            fp8_out=True,
            hnd=True,
            pointers=True,
        )

    def plan(self, batch: Batch) -> None:
        case, plain = batch.case, _with_16_bit_output(batch)
        names = route(case.qo_lens, case.group, case.kind == "mla", _off(batch))
        self._chosen, self.route = self._first(
            names, plain, lambda member: member.plan(plain) if hasattr(member, "plan") else None
        )

    def run(self, batch: Batch) -> tuple[Tensor, Tensor]:
        out, lse = self._chosen.run(_with_16_bit_output(batch))
        if batch.case.fp8_out:
            out = narrow_to(out.float() * batch.out_scale, batch.out_dtype)
        return out, lse * math.log(2) if self._chosen.contract.lse_base == "2" else lse

    def step_rope(self, batch: Batch) -> None:
        plain = _with_16_bit_output(batch)
        self._first(
            switched_on(_AROUND_ATTENTION, _off(batch)), plain, lambda member: member.step_rope(plain)
        )

    def append(self, batch: Batch) -> None:
        plain = _with_16_bit_output(batch)
        self._first(switched_on(_AROUND_ATTENTION, _off(batch)), plain, lambda member: member.append(plain))

    def _first(self, names: Sequence[str], batch: Batch, ask: Callable[[Any], None]) -> tuple[Any, str]:
        """Call `ask` on each backend until one accepts the batch. Return it, and the route in words."""
        passed_over = []
        for name in names:
            try:
                member = self._member(name)
                if refusal := member.contract.refusal(batch.case):
                    raise Unsupported(refusal)
                ask(member)
            except (Unsupported, Unavailable) as error:
                passed_over.append(f"{name} {error}")
            else:
                return member, name + (f" ({'; '.join(passed_over)})" if passed_over else "")
        raise Unsupported(
            f"no backend can serve the step: {'; '.join(passed_over) or 'all are switched off'}"
        )

    def _member(self, name: str) -> Any:
        if name not in self._members:
            try:
                self._members[name] = load_target(BUILT_IN[name].target)(
                    self._device, **BUILT_IN[name].options
                )
            except Unavailable as error:
                self._members[name] = str(error)
        if isinstance(self._members[name], str):
            raise Unavailable(self._members[name])
        return self._members[name]


def _off(batch: Batch) -> tuple[str, ...]:
    return batch.case.serving.off if batch.case.serving else ()


def _with_16_bit_output(batch: Batch) -> Batch:
    plain = copy.copy(batch)
    plain.case = replace(batch.case, fp8_out=False, out_scale=1.0)
    plain.out_dtype, plain.out_scale = batch.dtype, 1.0
    return plain
