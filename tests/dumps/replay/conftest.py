import math

import pytest
import torch

SCALE = 192**-0.5


def _attend(q, k, v, scale, causal=True, window=-1, hide=None, narrow_scores=False, cap=0):
    """One request in fp32, written apart from the reference. Gives the output, and the LSE in base 2."""
    k, v = (x.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("mhd,nhd->hmn", q.float(), k)
    scores = (scores.to(q.dtype) * scale).float() if narrow_scores else scores * scale
    scores = cap * (scores / cap).tanh() if cap else scores
    age = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    hidden = ((age < 0) & causal) | ((age > window) & (window >= 0))
    if hide is not None:
        hidden[:, hide] = True
    scores = scores.masked_fill(hidden, -math.inf)
    out = torch.einsum("hmn,nhd->mhd", scores.softmax(-1), v).to(q.dtype)
    return out, scores.logsumexp(-1).T.contiguous() / math.log(2)


@pytest.fixture(scope="session")
def attend():
    return _attend


@pytest.fixture(scope="session")
def ktransformers(dump, randn, noisy):
    """Two layers, forwards 5 to 7 over 70 to 72 keys. The arguments edit the call at forward 6, layer 1."""

    def write(side="triton", scale=SCALE, hide=None, q_pe=1, cache=True, drift=0):
        files = {}
        for layer in range(2):
            keys = randn(128, 1, 576, seed=layer)
            keys[72:] = 0
            files |= {f"kv_cache_{side}/layer_{layer}.pt": keys.view(2, 64, 1, 576)} if cache else {}
            for step in range(5, 8):
                faulty, k = (step, layer) == (6, 1), keys[: 65 + step]
                q = noisy(randn(1, 8, 576, seed=10 * step + layer), drift)
                q[..., 512:] *= q_pe if faulty else 1
                out, _ = _attend(
                    q, k, k[..., :512], scale if faulty else SCALE, hide=hide if faulty else None
                )
                for name, value in (("q_nope", q[..., :512]), ("q_pe", q[..., 512:]), ("attn_output", out)):
                    file = f"{side}_output/layer_{layer}_forward_{step}_{name}.pt"
                    files[file] = value[None] if side == "triton" else value
        return dump(files) / f"{side}_output"

    return write


@pytest.fixture(scope="session")
def flashinfer_log(dump):
    """Each call is (function, arguments by keyword, result)."""

    def write(*calls):
        files = {}
        for number, (function, arguments, result) in enumerate(calls):
            folder = f"20260101_000000_{number:03}_pid7_{function}_call{number:04}"
            tensors, plain = {}, {}
            for name, value in arguments.items():
                (tensors if isinstance(value, torch.Tensor) else plain)[f"kwarg_{name}"] = value
            files[f"{folder}/metadata.jsonl"] = {"self_id": 1, "input_metadata": plain}
            files[f"{folder}/inputs.pt"] = tensors
            if result is not None:
                results = {f"result_{at}": value for at, value in enumerate(result)}
                files[f"{folder}/outputs.pt"] = results if len(result) > 1 else {"result": result[0]}
        return dump(files)

    return write
