"""One mutant for each mistake that a feature lists, for the features that `Model` itself does not serve."""

from dataclasses import replace

import torch
from torch import Tensor

from checksame.attention import OPTIONAL, REGISTERED, Attention, Feature, Places
from checksame.attention.formats.own_format import OwnFormat
from checksame.attention.mask import Mask
from checksame.attention.masks.mask_mod import MaskMod
from checksame.attention.scores.user_score_mod import UserScoreMod
from checksame.mutants.kinds import Kind, mutant
from checksame.mutants.model import Model, Work
from checksame.problem import Batch
from checksame.problem.examples import example_case


class EveryFeature(Model):
    """A right kernel that takes its masks, score mods and formats from the case's own description."""

    contract = replace(
        Model.contract,
        **{flag: True for kind in OPTIONAL for flag in (kind.name, *kind.more_flags)}  # type: ignore[arg-type]
        | {"repeated_keys": False},  # it turns lists into a mask
        mla_dims=((576, 512), (512, 512)),
        mla_options=("window", "soft_cap", "sinks", "fp8_cache"),
    )

    def attention(self, batch: Batch) -> Attention:
        return batch.case.attention

    def caches(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """K and V of all requests, end to end, with the format's scales applied."""
        (k, v), decode = batch.unpaged(), self.attention(batch).cache.decode
        return decode(k, "k").float(), decode(v, "v").float()

    def gather(self, batch: Batch, work: Work, caches: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        first = int(batch.cu_seqlens_k[work.index])
        k, v = (x[first : first + work.keys].transpose(0, 1).contiguous() for x in caches)
        return k, v

    def scale(self, batch: Batch, work: Work) -> float:
        return batch.sm_scale * self.attention(batch).query.scale

    def v_scale(self, batch: Batch, work: Work) -> float:
        return 1.0

    def _places(self, batch: Batch, work: Work) -> Places:
        rows, heads = (torch.arange(count, device=batch.device) for count in (work.queries, batch.q_heads))
        return Places.in_request(work.index, work.queries, work.keys, rows).under(heads)

    def modify_scores(self, batch: Batch, work: Work, scores: Tensor) -> Tensor:
        for mod in self.attention(batch).scores:
            scores = mod.apply(scores, self._places(batch, work))
        return scores

    def hidden(self, batch: Batch, work: Work) -> Tensor:
        return ~self.attention(batch).visible(self._places(batch, work))


class WithMods(EveryFeature):
    """The same, with a mask_mod and a score_mod of its own. Those leave it no promise about batch mates."""

    contract = replace(
        EveryFeature.contract,
        same_bits=("rerun", "pages"),
        **MaskMod.example,
        **UserScoreMod.example,
    )


class WithOwnFormat(EveryFeature):
    """The same, on a cache format of its own."""

    contract = replace(EveryFeature.contract, **OwnFormat.example)


def right_kernel_for(kind: type[Feature]) -> type[EveryFeature]:
    return WithOwnFormat if kind is OwnFormat else WithMods if kind.from_backend else EveryFeature


def _add_mutant(kind: type[Feature], name: str, summary: str) -> None:
    def attention(self: EveryFeature, batch: Batch) -> Attention:
        right = batch.case.attention
        for feature in right.features:
            for mistake in feature.mistakes(right.scale) if isinstance(feature, kind) else ():
                if mistake.name == name:
                    return right.mistaken(feature, mistake)
        return right

    words = f"{kind.name}-{name}".replace("_", "-").split("-")
    members = {
        "attention": attention,
        "__doc__": f"{summary[0].upper()}{summary[1:]}.",
        "__module__": __name__,
    }
    kernel = type("".join(map(str.capitalize, words)), (right_kernel_for(kind),), members)
    globals()[kernel.__name__] = mutant(
        Kind.MASK if issubclass(kind, Mask) else Kind.DROPPED, "-".join(words)
    )(kernel)


for _kind in REGISTERED:
    if not getattr(Model.contract, _kind.name):
        _attention = example_case(_kind).attention
        for _mistake in next(f for f in _attention.features if isinstance(f, _kind)).mistakes(
            _attention.scale
        ):
            _add_mutant(_kind, _mistake.name, _mistake.summary)
