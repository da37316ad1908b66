"""Tells a fault from 16-bit scores, for a result that lies between the two bounds.

On real activations the bound for 16-bit scores is wide enough to cover a lost key or a wrong scale.
But rounding is noise, which no hypothesis removes, while the right one removes nearly all of a fault's error.
"""

import torch

from checksame.judge.explain import Explanation
from checksame.judge.explain.excerpt import Guess
from checksame.judge.explain.search import families
from checksame.judge.explain.suspect import Suspect, shares

_LEAST_FACTOR = 0.02  # rounding can pass for a scale that is off by less
_LEFT = 0.2  # of the squared error, at most
_ROWS = 32


def fault_within_wide_bound(suspect: Suspect) -> Explanation | None:
    """Return the fault that accounts for the error, or None if the error looks like rounding."""
    for family in families(suspect.evidence.attention):
        for guess in family(suspect):
            if suspect.reproduced_by(guess) and _accounts_for_all_heads(suspect, guess):
                line = f"{suspect.where}: reproduced within the bound by a kernel that {guess.summary}"
                return Explanation(guess.cause, guess.summary, (line,))
    return None


def _accounts_for_all_heads(suspect: Suspect, guess: Guess) -> bool:
    """Test the hypothesis on every head, as the rounding noise of one head may fit it by chance."""
    device = suspect.got.device
    rows = torch.tensor(suspect.wrong_rows[:: -(-len(suspect.wrong_rows) // _ROWS)], device=device)
    before = after = 0.0
    for heads in torch.arange(suspect.got.shape[1], device=device).split(suspect.group):
        excerpt = suspect.excerpt(rows, heads)
        edited, got = guess.edit(excerpt), suspect.got[rows][:, heads]
        gains = [float(x.in_output_units(got.new_ones(1))) * x.factor for x in (edited, excerpt)]
        factors = (edited.attention.scale / excerpt.attention.scale, gains[0] / gains[1])
        if any(0 < abs(factor - 1) < _LEAST_FACTOR for factor in factors):
            return False
        out, bound = edited.out_and_bound()
        left = shares(got, out, bound)
        if left.max() > 1:
            return False
        before += float(shares(got, excerpt.out(), bound).square().sum())
        after += float(left.square().sum())
    return after < _LEFT * before
