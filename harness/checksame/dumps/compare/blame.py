"""Says which side of a diff is wrong, by recomputing each side's attention calls from its own inputs.

torch is imported only once a call has all that it needs.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from checksame.dumps.attention import InvalidCall, Lacking, NotReplayable
from checksame.dumps.call_verdict import CallVerdict
from checksame.dumps.compare.results import Comparison, DiffResult, Divergence
from checksame.dumps.entries import DumpProblem, Side, Site
from checksame.dumps.read.calls import read_call
from checksame.dumps.read.formats import Unreadable
from checksame.dumps.read.producers import Progress

if TYPE_CHECKING:
    from checksame.dumps.replay.loading import Loaded

_SIDES: tuple[Side, Side] = ("a", "b")


class Blame:
    def __init__(self, report: DiffResult) -> None:
        self._report, self._options = report, report.options
        self._judged: dict[Site, CallVerdict] = {}
        self._call_options: dict[Site, Mapping[str, Any]] = {}  # with those that were inferred
        self._asked = self._options.scale or self._options.length or self._options.kv_caches
        self._complaints: set[str] = set()
        self._explaining = max(self._options.details, 1) * 2

    def clears(self, item: Comparison) -> bool:
        """Return whether the pair differs only by noise: both results are right, and the inputs agree."""
        a, b = item.pair.a.sites, item.pair.b.sites
        if not (a and b and item.allowance) or _part(item) == "input":
            return False
        if not all(found and found.cleared for found in self._both(item)):
            return False
        if len(a) == len(b) == 1:
            return self._why_apart(a, b)[1] <= item.allowance.limit
        # Calls that were cut differently: their queries have been compared as tensors, but not their keys.
        options = {repr(self._call_options[site]) for site in (*a, *b)}
        return len(options) == 1 and (item.error or 0) <= item.allowance.ceiling / 2

    def check_results(self, progress: Progress | None) -> None:
        """Recompute the calls through the step of the first divergence, and fail those that are wrong."""
        items = [item for item in self._report.comparisons if item.pair.a.sites or item.pair.b.sites]
        failed = next((item for item in self._report.comparisons if item.status == "diverged"), None)
        last_step = failed.key.step if failed else None
        for done, item in enumerate(items):
            if last_step is not None and (item.key.step or 0) > last_step:
                break
            if progress:
                progress("recomputing", done, len(items))
            if (part := _part(item)) != "input":
                sides = self._both(item)
                if part == "out" or any(found and found.faulty and found.part == part for found in sides):
                    item.recomputed = sides
                if item.recomputed and self._fails(item, part):
                    item.status, item.reason, item.suspect = "diverged", "recomputed", False
                    item.message = "the sides agree up to drift; only recomputing the call shows this"
                    last_step = item.key.step
        self._add_notes()

    def _fails(self, item: Comparison, part: str) -> bool:
        """Return whether a pair that passed must fail after all, since recomputing shows a wrong result.

        Never if the user set a tolerance or a slice for it. Otherwise only if a known mistake reproduces the
        result, the other side is right, or the user gave `scale`, `length`, `kv_caches` or `strict`.
        """
        name, file = item.key.name, item.pair.a.file
        if (
            item.status == "diverged"
            or self._options.tolerance(name, file)
            or self._options.slices.get(name, file)
        ):
            return False
        sides = [found for found in item.recomputed or () if found]
        faults = [found for found in sides if found.faulty and found.part == part]
        one_is_right = any(found.cleared for found in sides)
        return any(found.explained or one_is_right or self._asked or self._options.strict for found in faults)

    def _both(self, item: Comparison) -> tuple[CallVerdict | None, CallVerdict | None]:
        a, b = (
            max((self._judge(site, side) for site in entry.sites), key=lambda j: j.severity, default=None)
            for entry, side in zip((item.pair.a, item.pair.b), _SIDES, strict=True)
        )
        return a, b

    def _judge(self, site: Site, side: Side, explain: bool = False) -> CallVerdict:
        known = self._judged.get(site)
        if known and (known.cause or not (explain and known.faulty)):
            return known
        found = self._load(site, side)
        if not isinstance(found, CallVerdict):
            from checksame.dumps.replay.run import judge_dumped

            reference, found = judge_dumped(found, self._options, explain or self._explaining > 0)
            self._call_options[site] = reference.call.dumped.settings
            self._explaining -= found.faulty
        self._judged[site] = found
        return found

    def _load(self, site: Site, side: Side) -> "Loaded | CallVerdict":
        try:
            dumped = read_call(site)
            dumped = replace(dumped, settings=self._call_options.get(site, dumped.settings))
            import torch

            from checksame.dumps.replay.loading import load

            return load(dumped, torch.device("cpu"), self._options.precision)
        except InvalidCall as error:
            return CallVerdict("invalid", str(error))
        except (NotReplayable, Unreadable) as error:
            failed = isinstance(error, Lacking | Unreadable) and self._asked
            if failed and str(error) not in self._complaints:
                self._complaints.add(str(error))
                self._report.problems.append(DumpProblem(side, site.file, str(error)))
            return CallVerdict("not replayed", str(error))

    def _add_notes(self) -> None:
        skipped = Counter(found.cause for found in self._judged.values() if found.standing == "not replayed")
        for cause, number in skipped.most_common(3):
            self._report.notes.append(f"attention calls not recomputed ({number:,}): {cause}")
        if self._asked and not self._judged:
            self._report.notes.append(
                "--sm-scale, --kv-len and --kv-cache are of no use: no call was compared"
            )

    def name_culprit(self, first: Divergence) -> None:
        item = first.comparison
        if not (item.pair.a.sites or item.pair.b.sites):
            return
        entries = dict(zip(_SIDES, (item.pair.a, item.pair.b), strict=True))
        sites = {
            side: max(entry.sites, key=lambda site: self._judge(site, side).severity)
            for side, entry in entries.items()
            if entry.sites
        }
        judged = {side: self._judge(site, side, explain=True) for side, site in sites.items()}
        item.recomputed = judged.get("a"), judged.get("b")
        wrong = [side for side, found in judged.items() if found.faulty]
        if wrong:
            first.culprit = "both" if wrong[1:] else "a" if wrong == ["a"] else "b"
            first.cause = _cause(judged, wrong)
            if all(sites[side].from_options for side in wrong) and wrong[1:]:
                first.cause += " (are --sm-scale and --kv-len right?)"
            self._save(first, {side: sites[side] for side in wrong})
        elif len(judged) == 2 and all(found.cleared for found in judged.values()):
            first.culprit, first.cause = (
                "neither",
                f"both are right; {self._why_apart(entries['a'].sites, entries['b'].sites)[0]}",
            )

    def _why_apart(self, a: tuple[Site, ...], b: tuple[Site, ...]) -> tuple[str, float]:
        from checksame.dumps.replay.inputs import difference

        if len(a) != len(b) or len(a) > 1:
            return "each for its own inputs", 0.0
        first, second = self._load(a[0], "a"), self._load(b[0], "b")
        assert not isinstance(first, CallVerdict)
        assert not isinstance(second, CallVerdict)
        return difference(first, second)

    def _save(self, first: Divergence, sites: dict[Side, Site]) -> None:
        for side, site in sites.items():
            if self._options.save is not None and not isinstance(call := self._load(site, side), CallVerdict):
                from checksame.dumps.replay.run import saved

                first.saved.append(saved(call, site, self._options.save, side))


def _part(item: Comparison) -> str:
    return item.pair.a.part if item.pair.a.sites else item.pair.b.part


def _cause(judged: dict[Side, CallVerdict], wrong: list[Side]) -> str:
    causes = {side: judged[side].cause for side in wrong}
    if wrong[1:] and causes["a"] == causes["b"]:
        return f"both are wrong, and for each: {causes['a']}"
    return "; ".join(f"{side.upper()} is wrong: {cause}" for side, cause in causes.items())
