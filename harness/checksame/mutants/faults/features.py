"""One mutant for each mistake that a feature lists, for the features that `Model` itself does not serve."""

from dataclasses import replace

import torch
from torch import Tensor

from checksame.attention import OPTIONAL, REGISTERED, Attention, Feature, Places
from checksame.attention.mask import Mask
from checksame.mutants.kinds import Kind, mutant
from checksame.mutants.model import Model, Work
from checksame.problem import Batch
from checksame.problem.examples import example_case


class EveryFeature(Model):
    """A right kernel that takes its masks and score mods from the case's own description."""

    contract = replace(Model.contract, **{kind.name: True for kind in OPTIONAL})  # type: ignore[arg-type]

    def attention(self, batch: Batch) -> Attention:
        return batch.case.attention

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
        **{key: value for kind in REGISTERED if kind.from_backend for key, value in kind.example.items()},
    )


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
    kernel = type(
        "".join(map(str.capitalize, words)), (WithMods if kind.from_backend else EveryFeature,), members
    )
    globals()[kernel.__name__] = mutant(Kind.MASK if issubclass(kind, Mask) else Kind.DROPPED)(kernel)


for _kind in REGISTERED:
    if not getattr(Model.contract, _kind.name):
        _attention = example_case(_kind).attention
        for _mistake in next(f for f in _attention.features if isinstance(f, _kind)).mistakes(
            _attention.scale
        ):
            _add_mutant(_kind, _mistake.name, _mistake.summary)
