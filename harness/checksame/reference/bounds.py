"""How far a right kernel may be from the exact result. docs/judging.md explains each term."""

from dataclasses import dataclass

import torch
from torch import Tensor

from checksame.basics.tensors import FP8_MAX
from checksame.reference.options import Options, Precision
from checksame.reference.rope import channel_angles, pair_norms
from checksame.reference.softmax import Dense, Softmax, dots, mix

_SCORE = 2.0**-20  # fp32 scores from tensor cores, which truncate; also fp32 angles
_SUM = 2.0**-23
_TANH = 2.0**-10  # twice the relative error of tanh.approx
_HOPELESS = 50.0  # the logarithm of a drift that leaves nothing of the weights; keeps the bounds finite


@dataclass(frozen=True)
class Rounding:
    """What the bounds may assume."""

    dtype: torch.dtype  # of the queries, the weights and the output
    precision: Precision = "fp32"
    random_v: bool = False  # see Tokens.random_v
    quantised: bool = False  # K and V are fp8 with scales
    equal_scores: bool = False  # every weight is exp(0), which no dtype rounds
    level_scores: bool = False  # a row's scores share one error, which moves only the LSE

    @property
    def u(self) -> float:
        return torch.finfo(self.dtype).eps / 2

    @property
    def tiny(self) -> float:
        """The smallest subnormal."""
        return torch.finfo(self.dtype).smallest_normal * torch.finfo(self.dtype).eps


def bounds(block: Dense, exact: Softmax, options: Options, rounding: Rounding) -> tuple[Tensor, Tensor]:
    """For the output (bhmgd) and the LSE (bhmg1)."""
    u, low = rounding.u, rounding.precision == "low"
    p, o = exact.weights, exact.out.abs()
    no_scores = rounding.equal_scores and not options.logits_soft_cap
    magnitude = torch.zeros_like(exact.lse) if no_scores else _score_magnitude(block, exact, options)
    drift = None if rounding.level_scores else _weight_drift(block, exact, options, rounding)
    keys = (~block.hidden).sum(-1, keepdim=True).double()
    summing = _SUM * (8 + keys / 16)
    smallest = max(rounding.tiny / 2, 2.0**-126)
    lost = p.clamp(max=smallest) if low else torch.minimum(p, smallest * _top_weight(exact))
    # Weight that a kernel may misplace moves the normaliser, and the whole output with it.
    misplaced = _SCORE * magnitude + lost.sum(-1, keepdim=True)
    if drift is not None:
        misplaced += drift.sum(-1, keepdim=True)

    v = block.v.abs()
    l1 = mix(p, v)
    floor = (
        (_SCORE * magnitude + summing) * l1 + mix(lost, v) + misplaced * o + output_floor(options, rounding)
    )
    floor += keys * (2.0**-126 * max(1.0, options.v_scale))  # fp32 may flush each key's product to zero
    worst = u * (o + 3 * l1)
    if rounding.quantised:  # v_scale costs a rounding, of V or of the output
        worst += u * l1
    if drift is not None:
        worst += mix(drift, v)
    if rounding.random_v:
        spread = (p * (u * (7 if rounding.quantised else 6))).square_()
        if drift is not None:
            spread.addcmul_(drift, drift, value=4)
        statistical = u * (4 if rounding.quantised else 3) * o + mix(spread, v.square_()).sqrt_()
        worst = torch.minimum(worst, statistical)

    lse = misplaced + summing + lse_floor(exact.lse, rounding)
    # Each product of 16 channels truncates a score towards 0. That bias cancels in the output, but not here.
    lse += max(_SUM * block.q.shape[-1] / 16 - _SCORE, 0) * magnitude
    if not rounding.equal_scores:  # some kernels sum the weights after rounding them
        lse += u
    if rounding.level_scores and (error := _score_error(block, exact, options, rounding)) is not None:
        lse += error.masked_fill_(block.hidden, 0).amax(-1, keepdim=True)
    return worst + floor, lse


def output_floor(options: Options, rounding: Rounding) -> float:
    return 2 * rounding.tiny * max(1.0, options.v_scale)


def lse_floor(lse: Tensor, rounding: Rounding) -> Tensor:
    """The logarithm, a change of base, and storing the result."""
    return (2 * rounding.u if rounding.precision == "low" else _SCORE) * (1 + lse.nan_to_num(neginf=0).abs())


def as_fp8(out: Tensor, bound: Tensor, out_scale: float) -> tuple[Tensor, Tensor]:
    """For an output that is scaled, saturated and rounded to e4m3: half a step more."""
    out = (out * out_scale).clamp_(-FP8_MAX, FP8_MAX)
    bound = bound * out_scale
    return out, bound + (2.0**-4 * (out.abs() + bound)).clamp_(min=2.0**-10)


def _top_weight(exact: Softmax) -> Tensor:
    top = exact.weights.amax(-1, keepdim=True)
    return top if exact.sink_weight is None else torch.maximum(top, exact.sink_weight)


def _channel_sizes(block: Dense, options: Options) -> tuple[Tensor, Tensor]:
    if options.rope:
        return pair_norms(block.q, options.rope), pair_norms(block.k, options.rope)
    return block.q.abs(), block.k.abs()


def _score_magnitude(block: Dense, exact: Softmax, options: Options) -> Tensor:
    """sum p * scale * (|q| . |k|): what the fp32 error of a row's scores is relative to."""
    q, k = _channel_sizes(block, options)
    magnitude = options.scale * (mix(exact.weights, k) * q).sum(-1, keepdim=True)
    if block.sinks is not None and exact.sink_weight is not None:
        magnitude += exact.sink_weight * block.sinks.nan_to_num(neginf=0).abs()
    # A tanh made from exp has an absolute error, which the cap multiplies.
    return magnitude + options.logits_soft_cap / 2


def _weight_drift(block: Dense, exact: Softmax, options: Options, rounding: Rounding) -> Tensor | None:
    """How far each weight may move because its score is less precise than fp32; None if none is.

    With errors |e| <= E, out' - out = sum p (exp(e) - 1) (v - out) / sum p exp(e), however large E is.
    """
    error = _score_error(block, exact, options, rounding)
    if error is None:
        return None
    # In logarithms: a key whose weight underflows can still win, if E exceeds its distance from the top.
    shrunk = (exact.scores - error).logsumexp(-1, keepdim=True)
    if block.sinks is not None:
        shrunk = torch.logaddexp(shrunk, block.sinks)
    grown = (exact.scores + error).sub_(shrunk.nan_to_num_(neginf=0)).clamp_(max=_HOPELESS).exp_()
    return grown.mul_(error.neg_().expm1_().neg_())


def _score_error(block: Dense, exact: Softmax, options: Options, rounding: Rounding) -> Tensor | None:
    u, low, rope, cap = rounding.u, rounding.precision == "low", options.rope, options.logits_soft_cap
    if not (low or rope or cap):
        return None
    scores = exact.scores.masked_fill(block.hidden, 0)
    error = scores.abs().mul_((_TANH if cap else 0) + (u * (4 if cap else 2) if low else 0))
    if low:  # the maximum is subtracted in 16 bits too
        error += u * (exact.scores.amax(-1, keepdim=True).nan_to_num_(neginf=0) - scores).abs_()
    if low or rope:
        # Rounding q or k to 16 bits after scaling or rotating it: the channels' errors add in quadrature.
        q, k = _channel_sizes(block, options)
        times = 2 * low + (3 if low else 2) * bool(rope)
        error += dots(q.square(), k.square()).sqrt_().mul_(times * u * options.scale)
        if rope:  # an fp32 angle is off in proportion to its size
            q_turn = q * channel_angles(block.q_position, rope, q.shape[-1])
            k_turn = k * channel_angles(block.k_position, rope, k.shape[-1])
            error += (dots(q_turn, k) + dots(q, k_turn)).mul_(_SCORE / 2 * options.scale)
    return error
