"""Imitations of five other projects' test suites: the inputs that each builds, and its pass criterion."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from checksame.backends.kernel import Backend
from checksame.basics.tensors import narrow_to, ragged
from checksame.mutants.model import Model, Part, Work
from checksame.problem import Batch, Case, Request, Tokens
from checksame.problem.cache import Cache
from checksame.problem.placement import place
from checksame.reference import expected


@dataclass
class Example:
    batch: Batch
    tokens: Tokens

    @cached_property
    def want(self) -> Tensor:
        """The reference output, rounded to the output's dtype as the suites do."""
        return expected(self.batch.case, self.tokens).out.to(self.batch.dtype).double()

    @cached_property
    def error_of_16_bit_torch(self) -> Tensor:
        return (run(Backend("torch", _Eager(), self.batch.device), self.batch) - self.want).abs().max()

    @cached_property
    def single_requests(self) -> list[Batch]:
        """A batch for each request alone, with its keys on one page."""
        case = replace(self.batch.case, layout="NHD", splits=0)
        alone = (replace(case, requests=(r,), page_size=max(1, r.keys)) for r in case.requests)
        return [Batch(single, self.batch.device) for single in alone]


def run(backend: Backend, batch: Batch) -> Tensor:
    """Plan and run once, into fresh memory."""
    out = torch.zeros(batch.out_shape, dtype=batch.dtype, device=batch.device)
    backend.plan(batch)
    return backend.launch(batch, out)[0].double()


class _Eager(Model):
    """Attention as eager torch computes it, with every intermediate result rounded to 16 bits."""

    def scores(self, batch: Batch, work: Work, k: Tensor) -> Tensor:
        return super().scores(batch, work, k).to(batch.dtype).float()

    def splits(self, batch: Batch, work: Work) -> list[tuple[int, int]]:
        return [(0, work.keys)]

    def partial(self, batch: Batch, scores: Tensor, v: Tensor) -> Part:
        weights = scores.softmax(-1).nan_to_num(0).to(batch.dtype).float()
        return self.weigh(batch, weights, v), scores.logsumexp(-1)


def plain(case: Case) -> Case:
    """Reduce a case to what other suites can express: lengths, heads and options.

    Views, shared pages, high page ids and value patterns are dropped.
    """
    return replace(
        case,
        requests=tuple(Request(r.queries, r.keys) for r in case.requests),
        values="normal",
        unused="noise",
        fp8_out=False,
        out_scale=1.0,
        page_order="consecutive",
        page_gap=0,
        first_page=0,
        page_padding=0,
        pointers=False,
        freed_pages=False,
        pools=0,
        layers=1,
        layer=0,
        q_layout="contiguous",
        checks=(),
    )


def _normal(case: Case, device: torch.device) -> Example:
    tokens = Tokens.generate(case, device)
    return Example(Batch(case, tokens=tokens), tokens)


def _equal_lengths(case: Case, device: torch.device) -> Example:
    """Build flashinfer's inputs: fp16, and all requests as long as the first, in about the same total."""
    first = next(r for r in case.requests if r.queries)
    fitting = min(case.total_queries // first.queries, case.total_keys // max(1, first.keys))
    requests = (Request(first.queries, first.keys),) * min(len(case.requests), max(2, fitting))
    return _normal(replace(case, requests=requests, dtype="fp16"), device)


def _shuffled(case: Case, device: torch.device) -> Example:
    return _normal(replace(case, page_order="shuffled"), device)


def _tenth_with_nan(case: Case, device: torch.device) -> Example:
    case = replace(case, page_order="shuffled", unused="nan")
    whole = Tokens.generate(case, device)
    q, k, v = (narrow_to(x.float() / 10, x.dtype) for x in (whole.q, whole.k, whole.v))
    tokens = replace(whole, q=q, k=k, v=v)
    return Example(Batch(case, tokens=tokens), tokens)


def _random_pages(case: Case, device: torch.device) -> Example:
    """Build vLLM's inputs: page ids drawn with repeats, from a pool of normal values."""
    host, tokens, dice = place(case), Tokens.generate(case, device), random.Random(case.seed)
    table = np.array(dice.choices(range(host.pool_pages), k=host.block_table.size)).reshape(
        len(case.requests), -1
    )
    request, position = ragged(case.kv_lens)
    host = replace(
        host,
        block_table=table,
        kv_indices=table[ragged(np.diff(host.kv_indptr))],
        key_page=table[request, position // case.page_size],
    )
    batch = Batch(case, tokens=tokens, host=host, cache=Cache(case, host.pool_pages, tokens.k.dtype, device))
    k, v = batch.unpaged()
    return Example(batch, replace(tokens, k=k, v=v))


Rule = Callable[[Backend, Example], bool]


def _close(rtol: float, atol: float) -> Rule:
    return lambda backend, example: torch.allclose(run(backend, example.batch), example.want, rtol, atol)


def _like_its_single_requests(backend: Backend, example: Example) -> bool:
    got = run(backend, example.batch)
    return torch.allclose(got, torch.cat([run(backend, one) for one in example.single_requests]), 1e-3, 1e-3)


def _twice_torchs_error(backend: Backend, example: Example) -> bool:
    return bool((run(backend, example.batch) - example.want).abs().max() <= 2 * example.error_of_16_bit_torch)


def _elements_and_similarity(backend: Backend, example: Example) -> bool:
    x, y = run(backend, example.batch), example.want
    error, size = (x - y).abs(), (x.square() + y.square()).sum()
    similar = size == 0 or 1 - 2 * (x * y).sum() / size <= 5e-6
    return bool(((error <= 8e-4) | (error <= 2.01 / 128 * y.abs())).all() and similar)


@dataclass(frozen=True)
class Suite:
    recipe: Callable[[Case, torch.device], Example]  # of a `plain` case
    accepts: Rule


SUITES = {
    "flashinfer": Suite(_equal_lengths, _like_its_single_requests),
    "flash-attn": Suite(_shuffled, _twice_torchs_error),
    "flashmla": Suite(_tenth_with_nan, _elements_and_similarity),
    "vllm": Suite(_random_pages, _close(rtol=1e-2, atol=1.5e-2)),
    "ktransformers": Suite(_normal, _close(rtol=5e-3, atol=5e-3)),
}
