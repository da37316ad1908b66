"""Puts a key census of top-k attention in terms of the lists' entries."""

import numpy as np

from checksame.attention.key_lists import KeyList
from checksame.judge.explain.words import named
from checksame.problem.describe import count


def entries_read(lists: tuple[KeyList, ...], token: int, counts: np.ndarray, others: int) -> str:
    """Describe which entries of a token's top-k lists a row left out or should not have read.

    `counts` is how often the row read each key of its request. `others` is how many slots it read that hold
    no key of the request.
    """
    due, said = np.zeros(len(counts) + 1, int), []
    for own in lists:
        np.add.at(due, own.valid[token], 1)
    surplus = np.append(counts, due[-1]) - due  # by key; the last is for -1
    unlisted = np.append((surplus > 0) & (due == 0), False)[:-1]
    for own in lists:
        entries, valid = own.entries[token], own.valid[token] >= 0
        which = "of its second list" if own.prefix else "of its list"
        for chosen, words in (
            (valid & (surplus[entries] < 0), f"left out {{}} {which}"),
            (valid & (surplus[entries] > 0), f"read {{}} {which} too often"),
            (~valid & unlisted[entries], f"read {{}} {which}, past its length of {own.lens[token]}"),
        ):
            if chosen.any():
                said.append(words.format(_entries(chosen, entries)))
    for own in lists:
        unlisted[own.entries[token]] = False
    if unlisted.any():
        said.append(
            f"read {named('key', np.flatnonzero(unlisted).tolist(), '..')}, which its list does not name"
        )
    if others:
        said.append(f"counted about {count(others, 'slot')} holding no key of its request")
    holes = sum(int((own.entries[token, : own.lens[token]] < 0).sum()) for own in lists)
    if holes and (others or surplus.max() > 0):
        said.append(
            f"{count(holes, 'entry', 'entries')} within its length {'is' if holes == 1 else 'are'} -1"
        )
    return "; ".join(said)


def _entries(chosen: np.ndarray, entries: np.ndarray) -> str:
    places = np.flatnonzero(chosen).tolist()
    first = f" (key {entries[places[0]]})" if len(places) == 1 else ""
    return named("entry", places, "..").replace("entrys", "entries") + first
