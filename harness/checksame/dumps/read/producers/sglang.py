"""SGLang's dumper (tags in the file name) and its forward hook (one dict for each pass)."""

import re
from itertools import groupby, pairwise
from typing import Any

from checksame.dumps import names
from checksame.dumps.entries import Dump, Key
from checksame.dumps.read.producers import general
from checksame.dumps.tensors import Lazy

_HOOK_FILE = re.compile(r"(.*/)?TP\d+_PP\d+_Rank(\d+)_pid\d+/Pass(\d+)(?:\.\w+)?")
_STEP_TAGS = ("step", "forward_pass_id")
_KNOWN_TAGS = {*_STEP_TAGS, "rank", "dump_index", "name", "layer_id"}


def key_of(stem: str) -> Key | None:
    if hook := _HOOK_FILE.fullmatch(stem):
        return names.key_of(hook[1] or "")._replace(step=int(hook[3]), rank=int(hook[2]))
    if not (tags := _tags(stem)):
        return None
    folder = names.key_of(stem.rpartition("/")[0])
    step = next((tags[tag] for tag in _STEP_TAGS if tag in tags), None)
    others = [
        f"{tag}={value}"
        for tag, value in sorted(tags.items())
        if (tag not in _KNOWN_TAGS and (tag, value) != ("recompute_status", "disabled"))
    ]
    name = tags["name"] + (f" ({', '.join(others)})" if others else "")
    layer = _number(tags.get("layer_id"))
    return Key(
        _number(step),
        names.key_of(tags["name"]).layer if layer is None else layer,
        name if folder.name == names.UNNAMED else f"{folder.name}/{name}",
        _number(tags.get("rank")),
    )


def add(dump: Dump, file: str, key: Key, tree: Any) -> bool:
    """Adds the file if SGLang wrote it."""
    if isinstance(tree, dict) and _HOOK_FILE.fullmatch(file):
        _add_pass(dump, file, key, tree)
        return True
    tags = _tags(file.rpartition(".")[0])
    wrapped = isinstance(tree, dict) and tree.keys() == {"value", "meta"} and isinstance(tree["meta"], dict)
    if not tags and not (wrapped and "name" in tree["meta"]):
        return False
    meta = tree["meta"] if wrapped else {}
    if "forward_pass_id" in tags and "step" not in tags:
        dump.first_step = 1
    if isinstance(meta.get("world_size"), int):
        dump.world_size = meta["world_size"]
    for entry in general.add(dump, file, key, tree["value"] if wrapped else tree):
        entry.sequence = _number(tags.get("dump_index"))
        entry.dims = meta["dims"] if isinstance(meta.get("dims"), str) else None
    return True


def _add_pass(dump: Dump, file: str, key: Key, tree: dict[str, Any]) -> None:
    """Add the tensors of one file of SGLang's forward hook, each to the step that computed it.

    The file is written as the top module returns, so it opens with the end of the pass before. The top
    module's inputs, such as the token ids, come last in the file although they came first in the pass.
    """
    paths = list(tree)
    late = 0
    if key.step and paths:
        late = next((at for at, path in enumerate(paths) if path.startswith(f"{paths[0]}.")), 0)
    inputs = [path for path in paths[late:] if ".forward_batch_info." in path]
    overwritten = _of_shared_modules(paths)
    for at, path in enumerate(paths):
        if path in overwritten:
            continue
        step = key.step - 1 if key.step and at < late else key.step
        value = tree[path]
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], Lazy):
            value = value[0]
        for entry in general.add(dump, file, names.key_of(path, key._replace(step=step)), value):
            entry.sequence = -1 if path in inputs else len(dump.entries)


def _of_shared_modules(paths: list[str]) -> set[str]:
    """Return the paths of modules that all layers share, such as a rotary embedding.

    The hook stores each call's result under all of them at once, so all hold the last layer's.
    """
    runs = [list(run) for _, run in groupby(paths, lambda path: re.sub(r"\.\d+\.", ".", path, count=1))]
    # Such a run lies inside the first layer, whose other modules follow it.
    return {
        path
        for run, following in pairwise(runs)
        if run[1:] and names.key_of(run[0]).layer == names.key_of(following[0]).layer is not None
        for path in run
    }


def _tags(stem: str) -> dict[str, str]:
    """Parse the `key=value` tags of a dumper file's name, which `___` separates.

    A value may itself end in underscores or hold three, so a tag starts only where `word=` does.
    """
    file = stem.rpartition("/")[2]
    if "name=" not in file or "___" not in file:
        return {}
    tags = dict(part.partition("=")[::2] for part in re.split(r"___(?=[A-Za-z]\w*=)", file))
    return tags if "name" in tags else {}


def _number(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"-?\d{1,18}", text) else None
