"""Pairs the entries of two dumps, in execution order."""

import math
import os
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace

from checksame.dumps import names
from checksame.dumps.entries import Dump, DumpProblem, Entry, Key, Side
from checksame.dumps.options import Options
from checksame.dumps.pair import caches, experts
from checksame.dumps.pair.discovery import find_mapping, names_differ
from checksame.dumps.pair.forks import TokenFork, measured_forks
from checksame.dumps.pair.mapping import Link, apply_mapping, read_mapping
from checksame.dumps.pair.repeats import order_repeated_calls
from checksame.dumps.pair.requests import Matching, match_tokens
from checksame.dumps.pair.shards import gather_ranks, join_unpaired_ranks
from checksame.dumps.pair.steps import describes_the_batch, steps_of
from checksame.dumps.pair.tokens import BY_CUT, align_tokens
from checksame.dumps.read.formats import DAMAGE, cause_of
from checksame.dumps.read.producers import number_occurrences

_LONE_WEIGHTS = "attention weights that only one backend returns"


@dataclass(frozen=True, slots=True)
class Pair:
    a: Entry
    b: Entry
    selected: bool = True  # what the options leave out is still measured if it can show an expert flip

    @property
    def key(self) -> Key:
        return self.a.key


@dataclass(frozen=True)
class Missing:
    key: Key
    only_in: Side
    file: str


@dataclass
class Pairing:
    pairs: list[Pair] = field(default_factory=list)
    missing: list[Missing] = field(default_factory=list)
    problems: list[DumpProblem] = field(default_factory=list)
    set_aside: Counter[str] = field(default_factory=Counter)  # by reason
    notes: list[str] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    matching: Matching | None = None
    forks: list[TokenFork] = field(default_factory=list)
    chosen_count: int | None = None  # how many experts a router chooses, if either side shows it
    layer_by_layer: bool = False  # one run was fed the other's values, so no drift builds up
    logits_aside: bool = False  # some logits of tokens that both sides ran could not be paired


def pair_up(first: Dump, second: Dump, options: Options) -> Pairing:
    """Pair the two dumps' entries. This works on copies, and leaves both as they were read."""
    a, b = _working_copy(first), _working_copy(second)
    result = Pairing(layer_by_layer=a.followed or b.followed)
    _rename(a, b, options)
    _rename(b, a, options)
    if warm_up := _shift_steps(a, b, options.step_offset):
        result.set_aside["before the other run's first step"] = warm_up
    for dump in (a, b):
        number_occurrences(dump)
        caches.put_in_token_order(dump, options)
        caches.drop_padded_rows(dump)
    _pair_lone_tensors(a, b)
    _pair_first_items(a, b)
    worlds = [{entry.key.rank for entry in dump.entries} - {None} for dump in (a, b)]
    gather_ranks(a, b, options)
    with suppress(*DAMAGE):  # a file that cannot be read is reported when it is compared
        order_repeated_calls(a, b)
    aside = [(entry, "grouped by expert") for entry in experts.drop_grouped_rows(a, b)]
    aside += _pair_by_meaning(a, b, options, result, other_ranks=worlds[0] != worlds[1])
    for entry, reason in aside:
        result.set_aside[reason] += options.selects(entry.key, entry.file)
    result.problems = [
        p for own, other in ((a, b), (b, a)) for p in own.problems if _matters(p, other, options)
    ]
    _match(a, b, options, result)
    result.notes = a.notes + b.notes
    return result


def _pair_by_meaning(
    a: Dump, b: Dump, options: Options, result: Pairing, other_ranks: bool
) -> list[tuple[Entry, str]]:
    """Line up two dumps whose tensor names or batching differ, so that they can be compared.

    Matches their tokens and tensor names, then regroups B's rows into A's steps. Returns the tensors that
    are left out of the comparison, each with the reason.
    """
    search = options.mapping is None and names_differ(a, b)
    guess = search or experts.has_routers(a)
    try:
        matching = result.matching = match_tokens(steps_of(a, guess), steps_of(b, guess))
        if other_ranks and ((matching and search) or options.mapping is not None):
            join_unpaired_ranks(a, b)
        if matching and search:
            result.links = find_mapping(a, b, matching)
    except DAMAGE as error:
        a.notes.append(
            f"tensors are paired by name and step alone, since one is unreadable: {cause_of(error)}"
        )
        matching = result.matching = None
    if options.mapping is not None:
        result.links = read_mapping(options.mapping, a, b)
    aside = (
        [(entry, "sharing only a name") for entry in apply_mapping(a, b, result.links)]
        if result.links
        else []
    )
    aside += [
        (entry, _LONE_WEIGHTS) for own, other in ((a, b), (b, a)) for entry in _drop_lone_weights(own, other)
    ]
    experts.sort_choices(a, b)
    result.chosen_count = next((e.shape[-1] for e in (*a.entries, *b.entries) if experts.is_choice(e)), None)
    if matching:
        _share_names_of_sources(matching, b)
        result.forks = measured_forks(a, b, matching)
        cut = align_tokens(a, b, matching, {fork.token for fork in result.forks if not fork.near_tie})
        paired = {entry.key.name for entry in a.entries if entry.tokens is not None}
        result.logits_aside = any(
            names.is_logits(e.key.name)
            and not describes_the_batch(e)
            and e.key.name not in paired
            and options.selects(e.key, e.file)
            for e, reason in cut
            if reason == BY_CUT
        )
        aside += cut
    return aside


def _share_names_of_sources(matching: Matching, b: Dump) -> None:
    """Give B's token ids and positions the names that A's have, such as position_ids for positions."""
    own, other = (next(iter(run.steps.values())).sources for run in (matching.a, matching.b))
    held = {entry.key.name for entry in b.entries}
    for field_name in own.keys() & other.keys():
        old, new = other[field_name].key.name, own[field_name].key.name
        for entry in b.entries:
            if entry.key.name == old and new not in held:
                entry.key = entry.key._replace(name=new)


def _working_copy(dump: Dump) -> Dump:
    entries = [replace(entry) for entry in dump.entries]
    return replace(dump, entries=entries, problems=list(dump.problems), notes=list(dump.notes))


def _rename(dump: Dump, other: Dump, options: Options) -> None:
    """Apply --rename to the names that the other side lacks, so that it serves either side."""
    if not options.renames:
        return
    taken = {entry.key.name for entry in other.entries}
    for entry in dump.entries:
        if (name := entry.key.name) not in taken:
            for old, new in options.renames:
                name = old.sub(new, name)
            layer = names.key_of(name).layer if entry.key.layer is None else entry.key.layer
            entry.key = entry.key._replace(name=name, layer=layer)


def _shift_steps(a: Dump, b: Dump, offset: int | None) -> int:
    """Numbers B's steps as A's. Drops and counts the entries that the offset puts before the other run."""
    if offset is None and (offset := b.first_step - a.first_step):
        b.notes.append(
            f"{a.label if offset < 0 else b.label} counts steps from 1; steps are numbered as in A"
        )
    if not offset:
        return 0
    for entry in b.entries:
        entry.key = _shifted(entry.key, offset)
    b.problems = [replace(p, key=_shifted(p.key, offset)) if p.key else p for p in b.problems]
    early, other = (b, a) if offset > 0 else (a, b)
    starts = [min(_steps(dump), default=0) for dump in (early, other)]
    warm_up = range(starts[0], min(starts[0] + abs(offset), starts[1]))
    count = len(early.entries)
    early.entries = [
        entry for entry in early.entries if entry.key.step is None or entry.key.step not in warm_up
    ]
    return count - len(early.entries)


def _shifted(key: Key, offset: int) -> Key:
    return key if key.step is None else key._replace(step=key.step - offset)


def _steps(dump: Dump) -> list[int]:
    return [entry.key.step for entry in dump.entries if entry.key.step is not None]


def _pair_lone_tensors(a: Dump, b: Dump) -> None:
    """Pair the bare tensor in x.pt with the only one in x.safetensors or x.npz, whatever its name."""
    if {entry.key for entry in a.entries} == {entry.key for entry in b.entries}:
        return
    lone = []
    for dump in (a, b):
        sizes = Counter(entry.file for entry in dump.entries)
        stem = (lambda file: os.path.splitext(file)[0]) if os.path.isdir(dump.root) else (lambda file: "")
        lone.append({stem(entry.file): entry for entry in dump.entries if sizes[entry.file] == 1})
    for stem_of_both in lone[0].keys() & lone[1].keys():
        bare, named = sorted((side[stem_of_both] for side in lone), key=lambda entry: not entry.bare)
        if bare.bare and named.file.lower().endswith((".safetensors", ".npz")):
            named.key = named.key._replace(name=bare.key.name, layer=bare.key.layer)


def _pair_first_items(a: Dump, b: Dump) -> None:
    """Give the first item of a module's tuple the module's name, where the other side has only that."""
    in_a, in_b = ({entry.key.name for entry in dump.entries} for dump in (a, b))
    for dump, own, other in ((a, in_a - in_b, in_b - in_a), (b, in_b - in_a, in_a - in_b)):
        items = {name for name in own if name.endswith(".0") and name[:-2] in other}
        for entry in dump.entries:
            if entry.key.name in items:
                entry.key = entry.key._replace(name=entry.key.name[:-2])


def _drop_lone_weights(dump: Dump, other: Dump) -> list[Entry]:
    """Remove and return the attention weights that eager attention returns, and a fused backend does not.

    T5's blocks pass them on, so a later result of any module counts if it has the weights' shape.
    """
    shapes = {(*e.key[:2], e.shape) for e in dump.entries if names.is_attention_weights(e.key.name, e.shape)}
    if not shapes:
        return []
    held = {entry.key[1:3] for entry in other.entries if entry.value != "None"}
    lone = [
        entry
        for entry in dump.entries
        if (*entry.key[:2], entry.shape) in shapes
        and re.search(r"\.[1-9]$", entry.key.name)
        and not entry.bare
        and entry.key[1:3] not in held
    ]
    keys = {entry.key for entry in lone}
    for side in (dump, other):
        side.entries = [entry for entry in side.entries if entry.key not in keys]
    return lone


def _matters(problem: DumpProblem, other: Dump, options: Options) -> bool:
    """Return False for a damaged file if the options leave it out, or all that its counterpart holds."""
    if problem.key is None:
        return not options.rules_out(Key(None, None, problem.file.rstrip("/")), problem.file.rstrip("/"))
    if options.rules_out(problem.key, problem.file):
        return False
    if not options.includes and options.layers is None and options.steps is None:
        return True
    twins = [entry for entry in other.entries if _lies_in(entry.key, problem.key)]
    return not twins or any(options.selects(entry.key, entry.file) for entry in twins)


def _lies_in(key: Key, file_key: Key) -> bool:
    return file_key[:4] in _enclosing(key)


def _enclosing(key: Key) -> set[tuple]:
    """The keys of the files that could hold this entry."""
    parts = key.name.split(".")
    prefixes = [names.UNNAMED, *(".".join(parts[:count]) for count in range(1, len(parts) + 1))]
    return {
        (step, layer, name, rank)
        for step in (key.step, None)
        for layer in (key.layer, None)
        for name in prefixes
        for rank in (key.rank, None)
    }


def _match(a: Dump, b: Dump, options: Options, result: Pairing) -> None:
    """Pair entries by key, and list the rest as missing, unless their counterpart is unreadable."""
    others = {entry.key: entry for entry in b.entries}
    alone: list[tuple[Dump, Dump, Entry]] = []
    steps = result.matching.a.steps if result.matching else {}
    # The rows after a fork are left out, so no filter may hide the ids that differ.
    forked = {
        steps[fork.step].sources["ids"].key
        for fork in result.forks
        if not fork.near_tie and "ids" in steps[fork.step].sources
    }
    has_routers = experts.has_routers(a)
    for entry in a.entries:
        if (other := others.pop(entry.key, None)) is None:
            alone.append((a, b, entry))
        elif options.selects(entry.key, entry.file) or (
            entry.key in forked and options.has_step(entry.key.step)
        ):
            result.pairs.append(Pair(entry, other))
        elif has_routers and entry.key.layer is not None:
            result.pairs.append(Pair(entry, other, selected=False))
    alone += [(b, a, entry) for entry in others.values()]
    damaged = {
        dump.side: {p.key[:4] for p in result.problems if p.key and p.side == dump.side} for dump in (a, b)
    }
    for dump, other_dump, entry in alone:
        lost = damaged[other_dump.side]
        if options.selects(entry.key, entry.file) and not (lost and lost & _enclosing(entry.key)):
            result.missing.append(Missing(entry.key, dump.side, entry.file))
    result.missing.sort(key=lambda item: (_or_last(item.key.step), _or_last(item.key.layer), item.key.name))
    result.pairs = _in_execution_order(result.pairs)


def _or_last(number: int | None) -> float:
    return math.inf if number is None else number


def _in_execution_order(pairs: list[Pair]) -> list[Pair]:
    """Sort by step, then layer, then the producer's own order or else the name."""
    guides = [pair.b if pair.a.sequence is None else pair.a for pair in pairs]
    depths = _depths(guides)
    layered = any(entry.key.layer is not None for entry in guides)

    def place(at: int) -> tuple:
        key, sequence = pairs[at].key, guides[at].sequence
        depth: float | None = depths.get(at, key.layer)
        if depth is None:
            depth = -1 if names.opens_step(key.name) and (layered or sequence is None) else math.inf
        counter = re.match(r"\d{1,18}" if key.layer is not None else r"\D*\d{1,18}", key.name)
        number = int(re.sub(r"\D", "", counter[0])) if counter else math.inf
        own_order = key.occurrence if sequence is None else sequence
        by_name = (number, names.role(key.name), names.natural(key.name))
        return _or_last(key.step), depth, own_order, by_name, key.rank or 0

    return [pairs[at] for at in sorted(range(len(pairs)), key=place)]


def _depths(entries: list[Entry]) -> dict[int, float]:
    """Map each entry's index to the deepest layer that its rank had reached by then in that step.

    Only entries whose execution order is known are included.
    """
    ordered = sorted(
        (at for at, e in enumerate(entries) if e.sequence is not None),
        key=lambda at: entries[at].sequence or 0,
    )
    layers: dict[tuple, set[int]] = defaultdict(set)
    for entry in (entries[at] for at in ordered):
        if entry.key.layer is not None:
            layers[entry.key.step, entry.file].add(entry.key.layer)
    streams: dict[tuple, list[int]] = defaultdict(list)
    for at in ordered:
        step, file = entries[at].key.step, entries[at].file
        streams[step, entries[at].key.rank, file if len(layers.get((step, file), ())) > 1 else ""].append(at)
    depths: dict[int, float] = {}
    for stream in streams.values():
        if any(entries[at].key.layer is not None for at in stream):
            reached = -1
            for at in stream:
                layer = entries[at].key.layer
                depths[at] = reached = reached if layer is None else max(reached, layer)
    return depths
