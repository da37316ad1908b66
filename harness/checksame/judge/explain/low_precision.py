"""Tells a fault from 16-bit scores, for a result that lies between the two bounds.

On real activations the bound for 16-bit scores is wide enough to cover a lost key or a wrong scale.
But rounding is noise, which no hypothesis removes, while the right one removes nearly all of a fault's error.
"""

import torch

from checksame.judge.explain import Explanation
from checksame.judge.explain.scene import Hypothesis
from checksame.judge.explain.search import FAMILIES
from checksame.judge.explain.suspect import Suspect, shares

_LEAST_FACTOR = 0.02  # rounding can pass for a scale that is off by less
_LEFT = 0.2  # of the squared error, at most
_ROWS = 32


def fault_within_wide_bound(suspect: Suspect) -> Explanation | None:
    """Return the fault that accounts for the error, or None if the error looks like rounding."""
    for family in FAMILIES:
        for hypothesis in family(suspect):
            if suspect.reproduced_by(hypothesis) and _accounts_for_all_heads(suspect, hypothesis):
                line = f"{suspect.where}: reproduced within the bound by a kernel that {hypothesis.summary}"
                return Explanation(hypothesis.cause, hypothesis.summary, (line,))
    return None


def _accounts_for_all_heads(suspect: Suspect, hypothesis: Hypothesis) -> bool:
    """Also the heads that were within the bound: one head's noise may fit a hypothesis by chance."""
    device = suspect.got.device
    rows = torch.tensor(suspect.wrong_rows[:: -(-len(suspect.wrong_rows) // _ROWS)], device=device)
    before = after = 0.0
    for heads in torch.arange(suspect.got.shape[1], device=device).split(suspect.group):
        scene = suspect.scene(rows, heads)
        edited, got = hypothesis.edit(scene), suspect.got[rows][:, heads]
        factors = (getattr(edited.options, n) / getattr(scene.options, n) for n in ("scale", "v_scale"))
        if any(0 < abs(factor - 1) < _LEAST_FACTOR for factor in factors):
            return False
        out, bound = edited.out_and_bound()
        left = shares(got, out, bound)
        if left.max() > 1:
            return False
        before += float(shares(got, scene.out(), bound).square().sum())
        after += float(left.square().sum())
    return after < _LEFT * before
