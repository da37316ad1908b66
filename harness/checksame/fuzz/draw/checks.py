"""Chooses the check that a drawn case gets, beside those that always run."""

from collections.abc import Collection, Sequence

from checksame.attention import Keeps
from checksame.backends import Contract
from checksame.basics.choices import Between, pick
from checksame.checks.table import CHECKS
from checksame.problem import Case

_FOR_ANY_KERNEL = (
    *("census", "census", "census", "poison", "poison", "relocate", "relocate", "rerun", "rerun"),
    *("plan-reuse", "twins", "alone", "chunks", "merge", "sums", "sums", "same-shapes"),
)
_LONG_SUM = 1000  # keys; a shorter sum seldom drifts past its bound
_COSTLY = ("plan-reuse", "twins", "alone", "chunks", "merge", "serving", "same-shapes")
_TESTS_OF_A_PROMISE = {"batch": ("alone", "twins") * 2, "chunks": ("chunks",) * 3}


def rotation(abilities: Collection[str] = ("append", "workspace"), gpu: bool = False) -> tuple[str, ...]:
    """List the checks to draw from; repeats make one likelier. `abilities` are those of a BackendInfo."""
    checks = [*_FOR_ANY_KERNEL, *[name for name in ("append", "workspace") if name in abilities] * 2]
    if "merge_parts" in abilities:  # which no other check calls
        checks += ["merge", "merge"]
    if gpu:
        checks.append("stream")
    if any(name in abilities for name in ("append", "step_metadata", "step_rope")):
        checks += ["serving", "serving"]
    return tuple(name for name in checks if name in CHECKS)


def declared_checks(contract: Contract) -> tuple[str, ...]:
    """List the checks to add to the rotation, because only they test something that the contract declares."""
    checks = [name for promise in contract.same_bits for name in _TESTS_OF_A_PROMISE.get(promise, ())]
    if contract.idle_batches or contract.no_queries:
        checks.append("no-queries")
    return tuple(name for name in checks if name in CHECKS)


def draw_check(between: Between, checks: Sequence[str], case: Case, large: bool) -> tuple[str, ...]:
    """Choose one check that applies to the case. A `large` case gets none that needs further references."""
    useful = [name for name in checks if has_work(name, case)]
    if max(case.kv_lens) <= _LONG_SUM:
        useful = [name for name in useful if name != "sums"] or useful
    if large:
        useful = [name for name in useful if name not in _COSTLY] or useful
    return (pick(between, useful),) if useful else ()


def has_work(check: str, case: Case) -> bool:
    match check:
        case "alone" | "twins":
            return (check == "twins" or len(case.requests) > 1) and not case.attention.lacking(
                Keeps.ANY_BATCH
            )
        case "merge":
            long_enough = any(0 < 2 * r.queries <= r.keys for r in case.requests)
            return long_enough and not case.attention.lacking(Keeps.SPLIT_KEYS)
        case "sums":  # it would switch such a feature off, and so compile another kernel
            return not case.attention.lacking(Keeps.LONG_SUMS)
        case "chunks":
            return max(case.qo_lens) > 1
        case "serving":
            served = all(feature.in_serving for feature in case.attention.features)
            return served and all(r.queries <= r.keys for r in case.requests)
        case "census":
            return case.values != "tally"
    return True
