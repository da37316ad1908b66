"""Faults in a kernel that multiplies in fp8, whose wide bound must not hide them."""

import torch
from torch import Tensor

from checksame.backends import Contract
from checksame.backends.adapters.common import ANY_LENGTHS
from checksame.basics.tensors import FP8, narrow_to
from checksame.mutants.kinds import Kind, mutant
from checksame.mutants.model import Model, Work
from checksame.problem import Batch


class Fp8Products(Model):
    """A kernel that is right in the class "fp8": it rounds q and the weights to e4m3."""

    contract = Contract(
        **ANY_LENGTHS, window=True, fp8_cache=True, fp8_query=True, requires="fp8_cache", precision="fp8"
    )

    def queries(self, batch: Batch, work: Work) -> Tensor:
        return narrow_to(super().queries(batch, work), FP8).float()

    def scale(self, batch: Batch, work: Work) -> float:
        return super().scale(batch, work) * batch.q_scale

    def weigh(self, batch: Batch, weights: Tensor, v: Tensor) -> Tensor:
        return super().weigh(batch, narrow_to(weights * 256, FP8).float() / 256, v)


@mutant(Kind.MASK, "fp8-products-lost-key")
class LostKey(Fp8Products):
    """Leaves out key 128."""

    def hidden(self, batch: Batch, work: Work) -> Tensor:
        return super().hidden(batch, work) | (work.k_position == 128)


@mutant(Kind.STRIDE, "fp8-products-wrong-page")
class WrongPage(Fp8Products):
    """Reads a request's fourth page in place of its fifth."""

    def page_ids(self, batch: Batch, work: Work, cache: Tensor) -> Tensor:
        return torch.cat([work.pages[:4], work.pages[3:4], work.pages[5:]])[: len(work.pages)]


@mutant(Kind.DROPPED, "fp8-products-q-scale-dropped")
class QueryScaleDropped(Fp8Products):
    """Ignores q_scale."""

    def scale(self, batch: Batch, work: Work) -> float:
        return batch.sm_scale * batch.k_scale


@mutant(Kind.DROPPED, "fp8-products-k-scale-dropped")
class KeyScaleDropped(Fp8Products):
    """Ignores k_scale."""

    def scale(self, batch: Batch, work: Work) -> float:
        return batch.sm_scale * batch.q_scale


@mutant(Kind.DROPPED, "fp8-products-v-scale-dropped")
class ValueScaleDropped(Fp8Products):
    """Ignores v_scale in prefill."""

    def v_scale(self, batch: Batch, work: Work) -> float:
        return batch.v_scale if work.queries == 1 else 1.0
