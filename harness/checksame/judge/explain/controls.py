"""Control experiments: reruns a failing case with one thing changed that should not matter."""

from dataclasses import replace

import torch
from torch import Tensor

from checksame.attention import Keeps
from checksame.attention.format import Half
from checksame.backends.kernel import Backend, KernelError
from checksame.basics.tensors import bits, widen
from checksame.judge.explain.evidence import Explanation
from checksame.judge.explain.suspect import Suspect, output_shares, shares
from checksame.judge.explain.words import named
from checksame.problem import Batch, Case, Tokens
from checksame.problem.cache import page_elements
from checksame.reference import rounding_of, truth_of

_HIGH_PAGE = 64
_CLEAR_SHARE = 4  # of the bound; a smaller error may pass on any other values
_MARKS = (-208.0, 352.0)  # exact in every output dtype
_EXTREME_VALUES = ("sharp", "outliers", "shifted", "level", "needle")
_FILLS = {"nan": "NaN", "inf": "infinity", "large": "large values", "noise": "noise"}


class Controls:
    def __init__(self, case: Case, backend: Backend, suspect: Suspect) -> None:
        self.case, self.backend, self.suspect = case, backend, suspect

    def _batch(self, case: Case) -> Batch:
        return Batch(case, tokens=self.suspect.evidence.tokens)

    def _is_right(self, batch: Batch, rows: slice | None = None) -> bool:
        """Run the batch, and return whether the rows and heads that were wrong are right now."""
        suspect, span = self.suspect, self.suspect.query_span
        self.backend.plan(batch)
        got = widen(self.backend.run(batch).out[rows or span])
        share = shares(got, suspect.truth.out[span], suspect.truth.out_bound[span])
        return bool((share[suspect.wrong] <= 1).all())

    def _cured_by(self, case: Case) -> bool:
        """Return whether this variant passes while the case still fails, which rules out a flaky fault."""
        if case == self.case or self.backend.contract.refusal(case):
            return False
        return self._is_right(self._batch(case)) and self.recurs()

    def recurs(self) -> bool:
        return not self._is_right(self._batch(self.case))

    def unwritten(self) -> Explanation | None:
        """Test for output that is never written: prefill the buffer twice, with two different marks."""
        suspect, batch = self.suspect, self._batch(self.case)
        kept = torch.ones_like(suspect.got, dtype=torch.bool)
        self.backend.plan(batch)
        for mark in _MARKS:
            out = torch.full(batch.out_shape, mark, device=batch.device).to(batch.out_dtype)
            try:
                result = self.backend.launch(batch, out)
            except Exception as error:
                raise KernelError(str(error)) from error
            result = result[0] if isinstance(result, tuple | list) else result
            kept &= widen((out if result is None else result)[suspect.query_span]) == mark
        if not kept.any(-1)[suspect.wrong].all():
            return None
        channels = kept[suspect.wrong].any(0)
        part = "" if channels.all() else f", in {named('channel', channels.nonzero().flatten().tolist())}"
        line = f"nothing is written to {suspect.where}{part}: whatever the buffer held stays"
        return Explanation("unwritten", "leaves a part of the output unwritten", (line,))

    def unused_slots(self) -> Explanation | None:
        if not self._cured_by(replace(self.case, unused="zeros")):
            return None
        fill = _FILLS[self.case.unused]
        lines = [f"unused memory reaches {self.suspect.where}: right with zeros there, wrong with {fill}"]
        return Explanation(
            "unused-slots", f"lets {fill} in unused memory reach the output", (*lines, *self._tail(fill))
        )

    def _tail(self, fill: str) -> list[str]:
        """Test whether the unused slots of the last page cause the fault, and whether in K or in V."""
        suspect, size, paging = self.suspect, self.case.page_size, self.suspect.evidence.paging
        used = suspect.keys % size
        if (
            not used
            or self.case.pointers
            or self.case.attention.cache.scale_group(1)
            or not (paging and paging.pages)
        ):
            return []
        page, dirty = paging.pages[suspect.request][-1], self._batch(self.case).cache.halves_by_slot()

        def leaks(half: int, end: int) -> bool:
            batch = self._batch(replace(self.case, unused="zeros"))
            clean: Tensor = batch.cache.halves_by_slot()[half]
            bits(clean)[page, used:end] = bits(dirty[half])[page, used:end]
            return not self._is_right(batch)

        lines = []
        for half, name in enumerate(("ckv", "k_pe") if self.case.kind == "mla" else "KV"):
            end = next((end for end in dict.fromkeys((used + 1, size)) if leaks(half, end)), None)
            if end:
                slots = named("slot", list(range(used, end)))
                lines.append(f"{fill} in {name} at page {page}, {slots}, just past the last key, is enough")
        return lines or ["the unused slots of the request's last page are not enough"]

    def high_pages(self) -> Explanation | None:
        """Test whether high page ids cause the fault. The control starts at page 1, leaving 0 unused."""
        first = self.case.first_page
        if first < _HIGH_PAGE or not self._cured_by(replace(self.case, first_page=1)):
            return None
        line = (
            f"{self.suspect.where}: right on pages from 1, wrong on pages from {first}, "
            f"which begin at element {first * page_elements(self.case):,} of the pool"
        )
        return Explanation("page-placement", "is right only on low pages", (line,))

    def ordinary_values(self) -> Explanation | None:
        """Test whether extreme values cause the fault, by running the case on standard normal ones."""
        suspect, case = self.suspect, replace(self.case, values="normal")
        if self.case.values not in _EXTREME_VALUES or not suspect.keys or self.backend.contract.refusal(case):
            return None
        tokens = Tokens.generate(case, self.backend.device)
        batch, rounding = Batch(case, tokens=tokens), rounding_of(case, tokens, "low")
        evidence = replace(suspect.evidence, tokens=tokens, rounding=rounding)
        self.backend.plan(batch)
        largest = output_shares(evidence, truth_of(evidence), self.backend.run(batch).out)
        excerpt = suspect.excerpt(
            *(suspect.wrong.new_tensor([n], dtype=torch.long) for n in (suspect.row, suspect.head))
        )
        scores = excerpt.products()[0, 0][~excerpt.hidden[0]]
        if (largest[suspect.query_span] > 1).any() or not len(scores) or not self.recurs():
            return None
        least, most = f"{float(scores.min()):.5g}", f"{float(scores.max()):.5g}"
        line = (
            f"{suspect.where}: right with normal values, wrong with {self.case.values} ones; "
            f"the scaled scores of row {suspect.row}, head {suspect.head} "
            + (f"are {least}" if least == most else f"run from {least} to {most}")
        )
        return Explanation("extreme-values", "is right only with ordinary values", (line,))

    def equal_scales(self) -> Explanation | None:
        """Test whether a packed cache's scales are read from the wrong place, by making them all equal."""
        suspect, tokens, cache = self.suspect, self.suspect.evidence.tokens, self.case.attention.cache
        if not cache.scale_group(1):
            return None

        def levelled(stored: Tensor, half: Half) -> Tensor:
            values = stored.clamp(-3, 3)
            values[..., ::16] = 3  # so every group has the same largest value
            return cache.encode(values * cache.scale(half), half, tokens.q.dtype)

        k = levelled(tokens.k, "k")
        v = k[..., : self.case.v_dim] if self.case.kind == "mla" else levelled(tokens.v, "v")
        if suspect.share < _CLEAR_SHARE or not self._right_with(
            self.case, Tokens(tokens.q, k, v, tokens.sinks)
        ):
            return None
        line = f"{suspect.where}: right where all the cache's scales are equal, wrong where they differ"
        return Explanation("cache-scales", "takes some of the cache's scales from the wrong place", (line,))

    def plain_cache(self) -> Explanation | None:
        """Test whether a packed cache is decoded wrongly, by running the case on one of plain values."""
        suspect, cache = self.suspect, self.case.attention.cache
        if not cache.scale_group(1) or suspect.share < _CLEAR_SHARE:
            return None
        case, old = self.case.without(cache), suspect.evidence.tokens
        if self.backend.contract.refusal(case):
            return None
        k = cache.decode(old.k, "k").to(old.q.dtype)
        v = k[..., : case.v_dim] if case.kind == "mla" else cache.decode(old.v, "v").to(old.q.dtype)
        if not self._right_with(case, Tokens(old.q, k, v, old.sinks)):
            return None
        line = f"{suspect.where}: right on the same values in a plain cache, wrong on the packed one"
        return Explanation("cache-format", "misreads the packed cache's codes or scales", (line,))

    def _right_with(self, case: Case, tokens: Tokens) -> bool:
        """Return whether the request is right on other values, while the case itself still fails."""
        evidence = self.suspect.evidence
        rounding = replace(evidence.rounding, random_v=False)
        evidence = replace(evidence, attention=case.attention, tokens=tokens, rounding=rounding)
        self.backend.plan(batch := Batch(case, tokens=tokens))
        largest = output_shares(evidence, truth_of(evidence), self.backend.run(batch).out)
        return not (largest[self.suspect.query_span] > 1).any() and self.recurs()

    def circumstances(self) -> Explanation | None:
        case = self.case
        plain_pages = replace(case, first_page=0, page_gap=0, page_order="consecutive")
        pools = 2 if case.kind == "paged" and not case.pointers else case.pools
        dense = replace(case, q_layout="contiguous", page_padding=0, layers=1, layer=0, pools=pools)
        for cause, variant, change in (
            ("page-placement", plain_pages, "on consecutive pages"),
            ("strides", dense, "in contiguous tensors"),
        ):
            if self._cured_by(variant):
                return Explanation(
                    cause, f"is right only {change}", (f"the same values come out right {change}",)
                )
        alone = case.edit(requests=(case.requests[self.suspect.request],))
        if alone == case or case.attention.lacking(Keeps.ANY_BATCH) or self.backend.contract.refusal(alone):
            return None
        if self._is_right(Batch(alone, self.backend.device), slice(0, None)) and self.recurs():
            line = f"request {self.suspect.request} comes out right when it is alone in the batch"
            return Explanation("batch-mates", "is right only without the other requests", (line,))
        return None
