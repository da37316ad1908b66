"""The mutants' score, for the terminal and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from checksame.mutants.hunt import Hunt
from checksame.mutants.kinds import Mutant
from checksame.mutants.rivals import within_reach
from checksame.problem.case_file import to_table
from checksame.report.files import Verdict


def _table(rows: Sequence[Sequence[str]], right: range = range(0)) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(w) if i in right else cell.ljust(w)
            for i, (cell, w) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def catalogue_lines(mutants: Sequence[Mutant]) -> list[str]:
    return _table([(mutant.name, mutant.kind.value, mutant.fault) for mutant in mutants])


@dataclass
class MutantsReport:
    seed: int
    device: str
    seconds: float  # that the fuzzer had for each mutant
    suite_examples: int
    hunts: list[Hunt] = field(default_factory=list)
    suites: dict[str, dict[str, int]] = field(
        default_factory=dict
    )  # by suite and mutant: the example that caught it

    @property
    def verdict(self) -> Verdict:
        return "pass" if all(hunt.caught for hunt in self.hunts) else "fail"

    def lines(self) -> list[str]:
        rows = [("mutant", "seconds", "checksame", *self.suites, "check: cause"), *map(self._row, self.hunts)]
        heading = f"The number of the example that caught each mutant; seed {self.seed}, on {self.device}"
        return [heading, *_table(rows, range(1, 3 + len(self.suites))), "", *self._totals()]

    def _row(self, hunt: Hunt) -> tuple[str, ...]:
        missed = "-" if within_reach(hunt.mutant) else "n/a"
        others = (str(caught.get(hunt.mutant.name, missed)) for caught in self.suites.values())
        if hunt.finding is None:
            how = f"MISSED in {hunt.examples} examples"
        elif hunt.false_alarm:
            how = f"FALSE ALARM: the right kernel fails {hunt.finding.check} too"
        else:
            how = ": ".join(dict.fromkeys(filter(None, (hunt.finding.check, hunt.finding.cause))))
        return (
            hunt.mutant.name,
            f"{hunt.seconds:.1f}",
            str(hunt.examples) if hunt.caught else "-",
            *others,
            how,
        )

    def _totals(self) -> Iterator[str]:
        caught, total = [hunt for hunt in self.hunts if hunt.caught], len(self.hunts)
        yield f"checksame caught {len(caught)} of {total}, with {self.seconds:g} s for each"
        if caught:
            examples = [hunt.examples for hunt in caught]
            slowest = max(hunt.seconds for hunt in caught)
            yield f"  examples: median {median(examples):g}, most {max(examples)}; slowest {slowest:.1f} s"
        if self.suites:
            shared = [hunt for hunt in self.hunts if within_reach(hunt.mutant)]
            counts = {"checksame": sum(h.caught and h.examples <= self.suite_examples for h in shared)}
            counts |= {name: len(found) for name, found in self.suites.items()}
            listed = ", ".join(f"{name} {count}" for name, count in counts.items())
            among = f" (of the {len(shared)} that the suites can express)" if len(shared) < total else ""
            yield f"within {self.suite_examples} examples: {listed}{among}"

    def json(self) -> dict[str, Any]:
        return {
            "seed": self.seed,
            "device": self.device,
            "seconds": self.seconds,
            "suite_examples": self.suite_examples,
            "caught": sum(hunt.caught for hunt in self.hunts),
            "suites": {name: len(caught) for name, caught in self.suites.items()},
            "mutants": [self._entry(hunt) for hunt in self.hunts],
        }

    def _entry(self, hunt: Hunt) -> dict[str, Any]:
        mutant, found = hunt.mutant, hunt.finding
        return {
            "name": mutant.name,
            "kind": mutant.kind.value,
            "fault": mutant.fault,
            "backend": mutant.target,
            "caught": hunt.caught,
            "false_alarm": hunt.false_alarm,
            "examples": hunt.examples,
            "seconds": hunt.seconds,
            "finding": found
            and {
                "check": found.check,
                "cause": found.cause,
                "message": found.message,
                "case": to_table(found.case),
            },
            "suites": {name: caught.get(mutant.name) for name, caught in self.suites.items()},
        }
