"""The folder of built libraries and cubins. Each file ends in its own SHA-256, which shows a damaged one."""

import os
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from checksame_kernels.errors import BuildError

_DIGEST_BYTES = 32  # loaders ignore what follows the sections of an ELF file


def cache_folder() -> Path:
    if named := os.environ.get("CHECKSAME_CACHE"):
        return Path(named)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "checksame")


def path_for(name: str, inputs: object) -> Path:
    """Returns where the file built from `inputs` belongs."""
    return cache_folder() / f"{sha256(repr(inputs).encode()).hexdigest()[:20]}-{name}"


def is_intact(path: Path) -> bool:
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


def store(path: Path, build: Callable[[Path], str], *, replace: bool = False) -> None:
    """Builds a cache file by calling `build(output)`, moves it to `path`, and saves the returned log.

    Unless `replace`, it does nothing if an intact file is there, as when another process has just built it.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # The lock only spares repeated work: the rename is what keeps half a file from being loaded.
        with FileLock(path.with_suffix(".lock")), TemporaryDirectory(prefix=".", dir=path.parent) as scratch:
            if replace or not is_intact(path):
                output = Path(scratch, path.name)
                path.with_suffix(".log").write_text(build(output), encoding="utf-8")
                content = output.read_bytes()
                output.write_bytes(content + sha256(content).digest())
                output.replace(path)
    except OSError as error:
        raise BuildError(
            f"cannot build in {path.parent}: {error}; set CHECKSAME_CACHE to a folder that can be written"
        ) from error
