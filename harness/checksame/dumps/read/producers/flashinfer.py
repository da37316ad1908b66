"""flashinfer's own logging: a folder for each call, with its inputs, its outputs and a line of metadata."""

import ast
import json
import os
import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from checksame.dumps import names
from checksame.dumps.entries import Call, Dump, DumpProblem, Entry, Key
from checksame.dumps.read.formats import DAMAGE, Unreadable, cause_of
from checksame.dumps.read.producers.general import leaves
from checksame.dumps.tensors import Lazy

BOOKKEEPING = ("metadata.jsonl", "session.jsonl")
_FILE = re.compile(r"((.*/)?\d[\d_]*_pid(\d+)_([^/]+)_call(\d+))/(inputs|outputs|metadata)\.\w+")
_PRINTED_INTEGERS = re.compile(r"(\w+)=tensor\((\[[\d\s,-]*\])")
_ARGUMENT = re.compile(r"(?:arg_(\d+)|kwarg_(.+?))((?:__\d+)*)")
# Buffers that a call is given to write into hold anything beforehand.
_UNWRITTEN = re.compile(r".*workspace.*|.*_buffer|out|lse")
_PAGED_PLAN = ("indptr", "indices", "last_page_len", "num_qo_heads", "num_kv_heads", "head_dim", "page_size")
# For metadata that lacks the signature: the end of a function's name, and its first parameters.
_PARAMETERS = {
    "PagedKVCacheWrapper.__init__": ("self", "float_workspace_buffer", "kv_layout"),
    "PrefillWithPagedKVCacheWrapper.plan": ("self", "qo_indptr", *_PAGED_PLAN),
    "DecodeWithPagedKVCacheWrapper.plan": ("self", *_PAGED_PLAN),
    "PagedKVCacheWrapper.run": ("self", "q", "paged_kv_cache"),
    "MLAPagedAttentionWrapper.plan": (
        *("self", "qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr", "num_heads", "head_dim_ckv"),
        *("head_dim_kpe", "page_size", "causal", "sm_scale", "q_data_type", "kv_data_type"),
    ),
    "MLAPagedAttentionWrapper.run": ("self", "q_nope", "q_pe", "ckv_cache", "kpe_cache"),
}


@dataclass
class _Folder:
    match: re.Match[str]
    files: dict[str, Any] = field(default_factory=dict)


class Log:
    """Gathers the calls' files as they are read, in order of time, and links each run to its plan."""

    def __init__(self, dump: Dump, bookkeeping: list[str]) -> None:
        """Find the calls' folders from `bookkeeping`, the list of metadata files.

        A call without tensor arguments has no other file.
        """
        self._dump = dump
        self._folders = {match[1]: _Folder(match) for file in bookkeeping if (match := _FILE.fullmatch(file))}
        self._latest: dict[tuple[str, str, str], Call] = {}  # by process, wrapper and method

    def add(self, file: str, tree: Any) -> bool:
        if not isinstance(tree, dict) or not (match := _FILE.fullmatch(file)):
            return False
        self._folders.setdefault(match[1], _Folder(match)).files[file] = tree
        return True

    def finish(self) -> None:
        processes = sorted({int(folder.match[3]) for folder in self._folders.values()})
        for folder in (self._folders[path] for path in sorted(self._folders, key=names.natural)):
            _, parent, process, function, number, _ = folder.match.groups()
            key = names.key_of(f"{parent or ''}/")._replace(name=f"{function}_call{number}")
            if key.rank is None and len(processes) > 1:
                key = key._replace(rank=processes.index(int(process)))
            call, parameters = self._call(folder, key)
            for file, tree in folder.files.items():
                self._add_tensors(call, parameters, key, file, tree)

    def _call(self, folder: _Folder, key: Key) -> tuple[Call, tuple[str, ...]]:
        call = Call(key.name, folder.match[4])
        metadata = self._metadata(folder.match[1], key)
        call.captured = bool(metadata.get("graph_capture"))
        known = next((found for end, found in _PARAMETERS.items() if call.function.endswith(end)), ())
        parameters = _parameters(str(metadata.get("function_signature"))) or known
        if default := re.search(r"kv_layout[^,=]*= ?'(\w+)'", str(metadata.get("function_signature"))):
            call.arguments["kv_layout"] = default[1]
        for name, value in metadata.get("input_metadata", {}).items():
            plain = value.get("value") if isinstance(value, dict) else value
            if isinstance(plain, str | int | float):
                call.arguments[_parameter_name(name, parameters)] = plain
            elif isinstance(value, dict):
                _add_printed_tensors(call, str(value.get("repr", "")))
        wrapper, _, method = call.function.rpartition(".")
        owner = (folder.match[3], f"{wrapper} {metadata.get('self_id')}")
        self._latest[(*owner, "plan" if method == "begin_forward" else method)] = call
        call.constructor, call.plan = (
            self._latest.get((*owner, "__init__")),
            self._latest.get((*owner, "plan")),
        )
        self._dump.calls.append(call)
        return call, parameters

    def _add_tensors(self, call: Call, parameters: tuple[str, ...], key: Key, file: str, tree: Any) -> None:
        dump = self._dump
        for path, leaf in sorted(leaves(tree), key=lambda item: names.natural(item[0])):
            name = _parameter_name(path, parameters)
            if isinstance(leaf, Unreadable):
                dump.problems.append(DumpProblem(dump.side, file, f"{path}: {leaf}", key))
            elif isinstance(leaf, Lazy) and call is not call.constructor and not _UNWRITTEN.fullmatch(name):
                call.tensors[name] = leaf
                inner = key._replace(name=f"{call.name}.{name}")
                dump.entries.append(Entry(inner, leaf, file, sequence=len(dump.entries), call=call))

    def _metadata(self, folder: str, key: Key) -> dict[str, Any]:
        """Read a call's metadata from its file's last complete line. A crash may have cut a later one."""
        file = f"{folder}/metadata.jsonl"
        try:
            with open(os.path.join(self._dump.root, file), encoding="utf-8-sig") as stream:
                lines = [line for line in stream if line.rstrip().endswith("}")]
            metadata = json.loads(lines[-1] if lines else "")
            return {**metadata, "input_metadata": dict(metadata.get("input_metadata", {}))}
        except DAMAGE as error:
            self._dump.problems.append(DumpProblem(self._dump.side, file, cause_of(error), key))
            return {}


def _add_printed_tensors(call: Call, text: str) -> None:
    """Read tensors from an argument that was logged as its repr, as MLA's plan metadata is."""
    whole = _PRINTED_INTEGERS.findall(text)
    call.cut_short |= len(whole) < text.count("tensor(") or (bool(whole) and not text.endswith(")"))
    for name, numbers in [] if call.cut_short else whole:
        call.tensors[name] = Lazy.of(np.array(re.findall(r"-?\d{1,18}", numbers), np.int64))


@lru_cache(maxsize=256)
def _parameters(signature: str) -> tuple[str, ...]:
    """The positional parameters' names. Defaults may print as <...>, which is not Python."""
    try:
        definition = ast.parse(f"def f{re.sub(r'<[^<>]*>', '0', signature)}: pass").body[0]
    except DAMAGE:
        return ()
    if not isinstance(definition, ast.FunctionDef):
        return ()
    return tuple(argument.arg for argument in (*definition.args.posonlyargs, *definition.args.args))


def _parameter_name(logged: str, parameters: tuple[str, ...]) -> str:
    """Turn a logged argument's name, positional or keyword, into its parameter's name.

    For example, "arg_2__0" becomes "paged_kv_cache.0".
    """
    match = _ARGUMENT.fullmatch(logged)
    if not match or (match[1] and int(match[1]) >= len(parameters)):
        return logged
    return (match[2] or parameters[int(match[1])]) + match[3].replace("__", ".")
