"""Our own recorder: safetensors files, and for each rank a manifest that lists them in execution order.

The manifest is JSON lines: a header, then one line for each file once that is whole, then an end.
"""

import json
import os
import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from checksame.dumps.attention import ARGUMENT, Dumped, NotReplayable, integers
from checksame.dumps.entries import Dump, DumpProblem, Entry, Key, Paged, Site
from checksame.dumps.page_table import Pages, TableError, field_of
from checksame.dumps.read import paging
from checksame.dumps.read.formats import DAMAGE, Unreadable, cause_of, read_file
from checksame.dumps.tensors import Lazy
from checksame.errors import ChecksameError

FORMAT = 1
MANIFEST = "checksame-manifest.jsonl"
DATA_FILE = re.compile(r"\d{6,}\.safetensors")
_QUERIES, _KEYS = ("q", "q_nope", "q_pe"), ("k", "ckv", "k_pe")


@dataclass
class _Call:
    settings: dict[str, Any]
    tensors: dict[str, Lazy] = field(default_factory=dict)
    lse_base: str = "e"
    lse_sinks: bool = True

    def load(self) -> Dumped:
        found = {name: tensor.load() for name, tensor in self.tensors.items()}
        if "qo_indptr" not in found:
            raise NotReplayable("its inputs were not recorded")
        indptr = integers(found["kv_indptr"])
        last, lengths, ids = (
            integers(found[name]) if name in found else None
            for name in ("kv_last_page_len", "kv_lens", "page_ids")
        )
        table = indptr if ids is None else Pages(indptr, integers(found["kv_indices"]), last, lengths, ids)
        return Dumped(
            q={name: found[name] for name in _QUERIES if name in found},
            k={name: found[name] for name in _KEYS if name in found},
            v=found.get("v"),
            qo_indptr=integers(found["qo_indptr"]),
            table=table,
            settings=self.settings
            | {n.removeprefix(ARGUMENT): x for n, x in found.items() if n.startswith(ARGUMENT)},
            out=found.get("out"),
            lse=found.get("lse"),
            lse_base=self.lse_base,
            lse_sinks=self.lse_sinks,
            sinks=found.get("sinks"),
        )


def add(dump: Dump, manifest: str, files: list[str]) -> list[str]:
    """Adds what one manifest lists, and gives those of `files` that are not the recorder's."""
    folder = manifest.removesuffix(MANIFEST)
    header, records = _read_manifest(dump, manifest)
    prefix = re.sub(r"(^|/)rank\d+/$", r"\1", folder)  # of a recording inside the dump
    if isinstance(header.get("world_size"), int):
        dump.world_size = header["world_size"]
    dump.followed |= header.get("followed") is True
    calls: dict[int, tuple[_Call, Site]] = {}
    label = f"{dump.label} {folder}".strip()
    for record in records:
        if "note" in record:
            dump.notes.append(f"{label}: {record['note']}")
        elif "file" in record:
            key, file = None, folder + os.path.basename(str(record["file"]))
            try:
                key = _key(record, prefix, header.get("rank"))
                _add_file(dump, key, file, record, calls)
            except DAMAGE as error:
                dump.problems.append(DumpProblem(dump.side, file, cause_of(error), key))
    if header and not (records and records[-1].get("end")):
        dump.notes.append(f"{label}: the recording was cut short")
    return [f for f in files if not (f.startswith(folder) and DATA_FILE.fullmatch(f[len(folder) :]))]


def _read_manifest(dump: Dump, manifest: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return a manifest's header and records. A last line that a killed process cut short is ignored."""
    try:
        with open(os.path.join(dump.root, manifest), encoding="utf-8-sig") as file:
            lines = [line for line in file if line.strip()]
        records = []
        for number, line in enumerate(lines, start=1):
            try:
                records.append(dict(json.loads(line)))
            except DAMAGE:
                if line.endswith("\n"):
                    dump.problems.append(DumpProblem(dump.side, manifest, f"line {number} is damaged"))
        if not records or "format" not in records[0]:
            raise Unreadable("it has no header")
    except DAMAGE as error:
        dump.problems.append(DumpProblem(dump.side, manifest, cause_of(error)))
        return {}, []
    if (version := records[0]["format"]) != FORMAT:
        path = os.path.join(dump.root, manifest)
        raise ChecksameError(f"{path} has format {version!r}; this checksame reads format {FORMAT}")
    return records[0], records[1:]


def _key(record: dict[str, Any], prefix: str, rank: Any) -> Key:
    step, layer, rank = (n if n is None else int(n) for n in (record["step"], record["layer"], rank))
    return Key(step, layer, f"{prefix}{record['name']}", rank)


def _add_file(
    dump: Dump, key: Key, file: str, record: dict[str, Any], calls: dict[int, tuple[_Call, Site]]
) -> None:
    stored = read_file(os.path.join(dump.root, file))
    tensors = {str(name): stored[name] for name in record["tensors"]}
    if unreadable := [value for value in tensors.values() if not isinstance(value, Lazy)]:
        raise Unreadable(str(unreadable[0]))

    def entry(name: str, value: Lazy, **fields: Any) -> None:
        inner = key._replace(name=key.name if name == "." else f"{key.name}.{name}")
        dump.entries.append(Entry(inner, value, file, sequence=len(dump.entries), **fields))

    if "call" not in record:
        for name, value in tensors.items():
            entry(name, value, dims=str(record["dims"]) if record.get("dims") else None)
        return
    if record["call"] not in calls:
        call = _Call(dict(record.get("settings", {})))
        calls[record["call"]] = call, Site(key, file, call.load)
        dump.sites.append(calls[record["call"]][1])
    call, site = calls[record["call"]]
    call.tensors |= tensors
    call.lse_base = str(record.get("lse_base", call.lse_base))
    call.lse_sinks = bool(record.get("lse_sinks", call.lse_sinks))
    for name, (value, paged) in _comparable(call, list(tensors)).items():
        entry(name, value, paged=paged, sites=(site,), part=name if name in ("out", "lse") else "input")


def _comparable(call: _Call, names: list[str]) -> dict[str, tuple[Lazy, Paged | None]]:
    """Return the tensors of a call that two right runs agree on: lengths and live values, but no page ids."""
    tensors, found = call.tensors, {}
    if "qo_indptr" in names:
        found["qo_lens"] = Lazy.of(np.diff(integers(tensors["qo_indptr"].load()))), None
        if "kv_indices" not in names:
            found["kv_lens"] = Lazy.of(np.diff(integers(tensors["kv_indptr"].load()))), None
    values: dict[str, tuple[Lazy, Paged | None]] = {}
    for name in (name for name in names if name in (*_QUERIES, *_KEYS, "v", "sinks", "out", "lse")):
        values[name] = tensors[name], None
        if name in (*_KEYS, "v") and "kv_indices" in names and (live := _live(tensors, name)):
            values[name], found["kv_lens"] = live[:2], (Lazy.of(live[2]), None)
    if "lse" in values and call.lse_base == "2":
        values["lse"] = _in_base_e(tensors["lse"]), None
    return {**found, **values}


def _in_base_e(lse: Lazy) -> Lazy:
    return Lazy(lse.shape, "float32", lambda: (lse.load().numbers() * np.log(2)).astype(np.float32))


def _live(tensors: dict[str, Lazy], name: str) -> tuple[Lazy, Paged, np.ndarray] | None:
    """Gather the live tokens of a recorded cache, as `paging.logical` does.

    Return None for a faulty page table, which `replay` reports. The recorded pages are then compared in their
    stored order.
    """
    ids, indices = (integers(tensors[part].load()) for part in ("page_ids", "kv_indices"))
    fields = {field: tensor for part, tensor in tensors.items() if (field := field_of(part))}
    kept = np.where(np.isin(indices, ids), np.searchsorted(ids, indices), -1)
    try:
        table = Pages.of({**fields, "indices": kept})
        if table is None:
            return None
        value, paged, counts = paging.logical(tensors[name], table, "NHD")
    except TableError:
        return None

    def locate(token: int) -> dict[str, int]:
        place = paged.locate(token)
        return {**place, "page": int(ids[place["page"]])}

    return value, replace(paged, locate=locate), counts
