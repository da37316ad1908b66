"""The state of a server over a prefill and its decode steps: the cache, and what it should hold."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from checksame.basics.hashing import hash_places, normals
from checksame.basics.tensors import bits, offsets, to_device
from checksame.checks.flows.earlier import keys_within, placed_within
from checksame.problem import Batch, Case, Tokens


class StepBatch(Batch):
    """A batch whose q, `k_new` and `v_new` come out of the step's projection."""

    cached_lens: Tensor  # int32 [requests], on the host: the keys before this step
    new_lens: Tensor

    def take(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        self.q, self._beside_q = q, None
        vars(self)["_new"] = (k, v)


@dataclass(frozen=True)
class Projection:
    """A step's new tokens in 16 bits, before bias and RoPE."""

    q: Tensor
    k: Tensor
    v: Tensor


class Sequences:
    def __init__(self, case: Case, decode_steps: int, device: torch.device) -> None:
        self._case = replace(case.without(case.attention.output), checks=(), q_padding=0)
        self.whole = self._grown(decode_steps, [r.queries + decode_steps for r in case.requests])
        if case.freed_pages and self._reaches_freed_keys(decode_steps):
            self.whole = replace(self.whole, freed_pages=False)
        self._stored = Tokens.generate(self.whole, device)  # new keys are replaced as they are appended
        plain = self.whole.without(case.attention.cache)
        self._fresh = self._stored.copy() if plain == self.whole else Tokens.generate(plain, device)
        self._live = Batch(self.whole, tokens=self._stored, appended=False)
        self.model = Batch(self.whole, tokens=self._stored, appended=False).cache  # no kernel sees this one

    def _grown(self, steps: int, queries: list[int]) -> Case:
        pairs = zip(self._case.requests, queries, strict=True)
        return self._case.edit(requests=tuple(replace(r, queries=m, keys=r.keys + steps) for r, m in pairs))

    def _case_of(self, step: int) -> Case:
        """Return one step's case. Step 0 is the case itself; each later one adds a token to every request."""
        return self._grown(step, [1] * len(self._case.requests)) if step else self._case

    def _reaches_freed_keys(self, decode_steps: int) -> bool:
        """Return whether a step, which has spans of its own, sees keys that `whole` would have freed."""
        kept = self.whole.attention.first_kept_keys(self.whole.shape)
        steps = map(self._case_of, range(decode_steps + 1))
        return any((step.attention.first_kept_keys(step.shape) < kept).any() for step in steps)

    def step(self, number: int) -> tuple[StepBatch, Projection]:
        """Return one step's batch, on the live cache, and its new tokens."""
        case = self._case_of(number)
        host = placed_within(self._live.host, case)
        cached = np.array([r.keys - r.queries for r in self.whole.requests])
        rows = self._index((offsets(self.whole.qo_lens)[:-1] - cached)[host.batch_indices] + host.positions)
        new = self._index(keys_within(self.whole, case)[host.new_keys()])
        projection = Projection(self._fresh.q[rows], self._fresh.k[new], self._fresh.v[new])
        tokens = self.tokens(case, projection.q)
        batch = StepBatch(case, tokens=tokens, host=host, cache=self._live.cache)
        batch.new_lens = torch.tensor(case.qo_lens, dtype=torch.int32)
        batch.cached_lens = torch.tensor(case.kv_lens, dtype=torch.int32) - batch.new_lens
        if case.kind == "paged":
            batch.take(projection.q.clone(), projection.k.clone(), projection.v.clone())
        return batch, projection

    def remember(self, batch: Batch, k: Tensor, v: Tensor) -> None:
        """Keep the step's new keys as the cache stores them, for the reference of later steps."""
        host, new = batch.host, batch.host.new_keys()
        index = self._index(keys_within(self.whole, batch.case)[new])
        bits(self._stored.k)[index], bits(self._stored.v)[index] = bits(k), bits(v)
        self.model.write(self._index(host.key_page[new]), self._index(host.key_slot[new]), k, v)

    def tokens(self, case: Case, q: Tensor) -> Tokens:
        """Return the step's logical tensors for the reference, gathered without any page table."""
        index = self._index(keys_within(self.whole, case))
        k, v = (bits(x)[index].view(x.dtype) for x in (self._stored.k, self._stored.v))
        biased = bool(case.serving and case.serving.bias)  # V is then no longer random about zero
        return replace(self._stored, q=q, k=k, v=v, random_v=self._stored.random_v and not biased)

    def bias(self, width: int) -> Tensor:
        row = self._index(hash_places(self._case.seed, "bias", np.zeros(1)))
        return (normals(row, 1, width).view(-1) / 4).to(self._live.dtype)

    def _index(self, numbers: np.ndarray) -> Tensor:
        return to_device(numbers, self._live.device)
