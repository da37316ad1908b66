"""Faults that need an earlier call or other requests: stale plans, races, splits and batch mates."""

import math
import os
import random
import resource
import signal
import time
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from checksame.mutants.kinds import Kind, mutant
from checksame.mutants.model import Model, Part, Work
from checksame.problem import Batch


@mutant(Kind.STALE)
class PlanCachedByLengths(Model):
    """Keeps the last plan if the lengths and the size of the pool are the same, though the pages are not."""

    _planned: object = None

    def plan(self, batch: Batch) -> None:
        key = (batch.case.qo_lens, batch.case.kv_lens, batch.page_size, batch.host.pool_pages)
        if key != self._planned:
            super().plan(batch)
        self._planned = key


@mutant(Kind.STALE)
class DecodeStepKeepsPageList(Model):
    """When a request grows by one key onto a new page, the plan repeats its last page."""

    def list_work(self, batch: Batch) -> list[Work]:
        before = {work.index: work for work in self.works}

        def stale(work: Work) -> Work:
            old = before.get(work.index)
            if (
                old
                and old.keys == work.keys - 1
                and work.queries == 1
                and 0 < len(old.pages) < len(work.pages)
            ):
                return replace(work, pages=torch.cat([work.pages[:-1], work.pages[-2:-1]]))
            return work

        return [stale(work) for work in super().list_work(batch)]


@mutant(Kind.STALE)
class ReplayKeepsCapturedSplits(Model):
    """A replay has only as many blocks of 128 keys as the longest request had at capture."""

    _reach = math.inf

    def plan_replay(self, captured: Batch, batch: Batch) -> None:
        super().plan_replay(captured, batch)
        self._reach = max(1, -(-captured.max_kv_len // 128)) * 128

    def hidden(self, batch: Batch, work: Work) -> Tensor:
        return super().hidden(batch, work) | (work.k_position >= self._reach)


@mutant(Kind.STALE)
class PaddingBlocksReadOldPlan(Model):
    """When a replay has fewer requests than the last, the spare blocks run their old work on row 0."""

    def plan_replay(self, captured: Batch, batch: Batch) -> None:
        before = self.works
        super().plan_replay(captured, batch)
        self.works += [replace(work, first_query=0, queries=1) for work in before[len(self.works) :]]


@mutant(Kind.STALE)
class RunSpendsSplitCounters(Model):
    """Only the first run after a plan merges the last split."""

    _runs = 0

    def plan(self, batch: Batch) -> None:
        super().plan(batch)
        self._runs = 0

    def run(self, batch: Batch, out: Tensor, workspace: Tensor) -> tuple[Tensor, Tensor]:
        self._runs += 1
        return super().run(batch, out, workspace)

    def merge(self, parts: list[Part]) -> Part:
        return super().merge(parts if self._runs == 1 else parts[:-1])


@mutant(Kind.STALE)
class WorkspaceAssumedZero(Model):
    """Counts finished splits in the workspace. It leaves the counter at 0, but never clears it first."""

    def run(self, batch: Batch, out: Tensor, workspace: Tensor) -> tuple[Tensor, Tensor]:
        self._counter = workspace[:4].view(torch.int32)
        return super().run(batch, out, workspace)

    def merge(self, parts: list[Part]) -> Part:
        early = bool(self._counter != 0)
        self._counter.zero_()
        return super().merge(parts[:-1] if early else parts)


@mutant(Kind.RACE)
class SplitsAddInAnyOrder(Model):
    """Adds splits in the order they finish, though it promises the same bits."""

    def __init__(self) -> None:
        super().__init__()
        self._timing = random.Random(0)

    def merge(self, parts: list[Part]) -> Part:
        return super().merge(self._timing.sample(parts, len(parts)))


@mutant(Kind.RACE)
class MissingBarrier(Model):
    """One time in ten, the third tile of 64 keys still holds the V of the first."""

    def __init__(self) -> None:
        super().__init__()
        self._timing = random.Random(0)

    def gather(self, batch: Batch, work: Work, caches: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        k, v = super().gather(batch, work, caches)
        if work.keys >= 192 and self._timing.random() < 0.1:
            v = torch.cat([v[:, :128], v[:, :64], v[:, 192:]], dim=1)
        return k, v


@mutant(Kind.RACE)
class HangsOnEmptyLastRequest(Model):
    """Waits for ever if the last of several requests has no keys."""

    def attend(self, batch: Batch, work: Work, caches: tuple[Tensor, Tensor]) -> Part:
        while not work.keys and work.index == len(batch.kv_lens) - 1 > 0:
            time.sleep(1)
        return super().attend(batch, work, caches)


@mutant(Kind.RACE)
class DiesOnOddPages(Model):
    """Segfaults on odd page sizes above 1 in HND."""

    def caches(self, batch: Batch) -> tuple[Tensor, Tensor]:
        if batch.layout == "HND" and batch.page_size > 1 and batch.page_size % 2:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.kill(os.getpid(), signal.SIGSEGV)
        return super().caches(batch)


@mutant(Kind.SPLIT)
class LaterSplitRequestsUnwritten(Model):
    """Merges the splits of the first two split requests only."""

    def list_work(self, batch: Batch) -> list[Work]:
        works = super().list_work(batch)
        lost = [work.index for work in works if len(self.splits(batch, work)) > 1][2:]
        return [work for work in works if work.index not in lost]


@mutant(Kind.SPLIT)
class SplitEdgeCountedTwice(Model):
    """With three splits or more that do not divide the keys, the last one starts a key early."""

    def splits(self, batch: Batch, work: Work) -> list[tuple[int, int]]:
        *others, (first, end) = super().splits(batch, work)
        return [*others, (first - (len(others) > 1 and work.keys % (len(others) + 1) > 0), end)]


@mutant(Kind.SPLIT)
class SplitsFollowBatchSize(Model):
    """Splits a lone request in two, though it promises the same bits in any batch."""

    def splits(self, batch: Batch, work: Work) -> list[tuple[int, int]]:
        splits = super().splits(batch, work)
        if len(batch.kv_lens) == len(splits) == 1 and work.keys >= 128:
            return [(0, work.keys // 2), (work.keys // 2, work.keys)]
        return splits


@mutant(Kind.SPLIT)
class SharedPageReadOnce(Model):
    """A request that starts with the same page as the one before takes that one's second page too."""

    def list_work(self, batch: Batch) -> list[Work]:
        works = super().list_work(batch)
        for i, (before, work) in enumerate(pairwise(works), 1):
            if min(len(before.pages), len(work.pages)) > 1 and before.pages[0] == work.pages[0]:
                works[i] = replace(work, pages=torch.cat([before.pages[:2], work.pages[2:]]))
        return works
