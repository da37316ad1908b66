"""Finds a dump's files and turns them into entries. Each producer's layout is recognised file by file."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from checksame.dumps import names
from checksame.dumps.entries import Dump, DumpProblem, Key, Side
from checksame.dumps.read.formats import SUFFIXES, Unreadable, cause_of, read_file
from checksame.dumps.read.formats.storage import MAX_DEPTH
from checksame.dumps.read.producers import flashinfer, general, recording, sglang
from checksame.errors import ChecksameError

MAX_DUMP_ENTRIES = 1_000_000
Progress = Callable[[str, int, int], None]  # stage, done, total


def read_dump(
    root: str,
    side: Side = "a",
    patterns: Sequence[str] = (),
    progress: Progress | None = None,
    file_key: Key | None = None,
) -> Dump:
    """Reads headers only. `root` is a folder or one file; `file_key` then stands for what its name says."""
    dump = Dump(root, side)
    if not os.path.exists(root):
        raise ChecksameError(f"{root} does not exist")
    compiled = [names.compile_pattern(pattern) for pattern in patterns]
    is_folder = os.path.isdir(root)
    files, bookkeeping = _tensor_files(dump) if is_folder else ([os.path.basename(root)], [])
    for manifest in (file for file in bookkeeping if file.endswith(recording.MANIFEST)):
        files = recording.add(dump, manifest, files)
        _check_size(root, len(dump.entries))
    log = flashinfer.Log(dump, bookkeeping)
    for done, file in enumerate(files):
        if progress:
            progress(f"reading {dump.label}", done, len(files))
        key = file_key or key_of_file(file, compiled)
        path = os.path.join(root, file) if is_folder else root
        try:
            if os.path.exists(path) and not os.path.isfile(path):
                raise Unreadable("not a regular file")
            tree = read_file(path)
        except Unreadable as error:
            dump.problems.append(DumpProblem(side, file, str(error), key))
            continue
        if not (log.add(file, tree) or sglang.add(dump, file, key, tree)):
            general.add(dump, file, key, tree)
        _check_size(root, len(dump.entries))
    log.finish()
    if compiled and is_folder and (strangers := [f for f in files if not names.key_by_pattern(f, compiled)]):
        dump.notes.append(
            f"--pattern does not fit {len(strangers)} of {dump.label}'s files, such as {strangers[0]}"
        )
    return dump


def key_of_file(file: str, patterns: list[re.Pattern[str]]) -> Key:
    stem = os.path.splitext(file)[0]
    return names.key_by_pattern(file, patterns) or sglang.key_of(stem) or names.key_of(stem)


def number_occurrences(dump: Dump) -> None:
    """Makes keys unique: entries that share one pair up in the order in which they were written."""
    seen: Counter[Key] = Counter()
    for entry in sorted(dump.entries, key=lambda entry: entry.sequence or 0):
        key = entry.key._replace(occurrence=0) if entry.key.occurrence else entry.key
        entry.key = key._replace(occurrence=seen[key]) if key in seen else key
        seen[key] += 1


def _tensor_files(dump: Dump) -> tuple[list[str], list[str]]:
    """Return the tensor files, and the files that describe them: manifests and flashinfer's metadata."""
    files: list[str] = []
    bookkeeping: list[str] = []
    strays: list[str] = []
    for count, file in enumerate(_walk(dump, "", ())):
        _check_size(dump.root, count)
        if not os.path.basename(file).startswith("._") and file.lower().endswith(SUFFIXES):
            files.append(file)
        elif os.path.basename(file) in (recording.MANIFEST, *flashinfer.BOOKKEEPING):
            bookkeeping.append(file)
        else:
            strays.append(file)
    if strays:
        examples = ", ".join(sorted(strays)[:3])
        dump.notes.append(f"ignored in {dump.label}, as not tensor files: {len(strays)}, such as {examples}")
    return sorted(files, key=names.natural), sorted(bookkeeping, key=names.natural)


def _walk(dump: Dump, folder: str, ancestors: tuple[tuple[int, int], ...]) -> Iterator[str]:
    """Follows links, but not back to a folder that it is in."""
    if len(ancestors) > MAX_DEPTH:
        raise ChecksameError(f"{dump.root} has folders nested more than {MAX_DEPTH} deep, the limit")
    path = os.path.join(dump.root, folder)
    try:
        status = os.stat(path)
        if (identity := (status.st_dev, status.st_ino)) in ancestors:
            return
        with os.scandir(path) as children:
            for child in children:
                if not os.path.isdir(child.path) if child.is_symlink() else not child.is_dir():
                    yield folder + child.name
                elif child.name not in (".git", "__MACOSX", ".ipynb_checkpoints"):
                    yield from _walk(dump, f"{folder}{child.name}/", (*ancestors, identity))
    except OSError as error:
        dump.problems.append(DumpProblem(dump.side, folder or ".", cause_of(error)))


def _check_size(root: str, count: int) -> None:
    if count > MAX_DUMP_ENTRIES:
        raise ChecksameError(f"{root} holds more than {MAX_DUMP_ENTRIES:,} files or tensors, the limit")
