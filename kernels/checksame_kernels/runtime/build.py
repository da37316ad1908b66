"""Compiles kernels at first use, into a cache keyed by source, flags and compiler."""

import hashlib
import os
import platform
import re
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from checksame_kernels.errors import BuildError
from checksame_kernels.runtime.toolchain import Compiler, cuda_compiler, host_compiler

HOST = "host"  # the architecture of emulated kernels
SOURCES = Path(__file__).parents[1] / "csrc"
sources_in_use: ContextVar[Path] = ContextVar("sources_in_use", default=SOURCES)

_HOST_FLAGS = "-std=c++17 -O2 -shared -fPIC -fvisibility=hidden -fno-strict-aliasing -ffp-contract=off"


@dataclass(frozen=True)
class Specialisation:
    """One build of a kernel. The kernel has its source file's name."""

    source: str
    threads: int
    shared_bytes: int = 0
    defines: tuple[tuple[str, int | str], ...] = ()

    @property
    def name(self) -> str:
        return Path(self.source).stem


@contextmanager
def using_sources(folder: Path) -> Iterator[None]:
    """Builds kernels from an edited copy of `SOURCES`. Each folder is read once in a process."""
    token = sources_in_use.set(folder)
    try:
        yield
    finally:
        sources_in_use.reset(token)


def cache_folder() -> Path:
    if named := os.environ.get("CHECKSAME_CACHE"):
        return Path(named)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "checksame")


def build_kernel(kernel: Specialisation, arch: str) -> Path:
    """Gives a cubin for an `arch` such as "sm_80", or for HOST a library that emulates the kernel."""
    root = sources_in_use.get()
    defines = [*kernel.defines, ("THREADS", kernel.threads), ("SHARED_BYTES", kernel.shared_bytes)]
    flags = [f"-D{name}={value}" for name, value in defines]
    if arch == HOST:
        flags += [f'-DKERNEL_SOURCE="{kernel.source}"', f"-DKERNEL_NAME={kernel.name}"]
        return _build_library(kernel.name, root, ["host/launch.cpp", kernel.source], flags)
    target = f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}"
    flags += ["-std=c++17", "-cubin", target, "--resource-usage"]
    return _build(f"{kernel.name}-{arch}.cubin", cuda_compiler(), root, [kernel.source], flags)


def build_planner() -> Path:
    return _build_library("planner", SOURCES, ["planner/planner.cpp"], ["-O3"])


def _build_library(name: str, root: Path, sources: list[str], flags: list[str]) -> Path:
    flags = [*_HOST_FLAGS.split(), *flags, *shlex.split(os.environ.get("CHECKSAME_HOST_FLAGS", ""))]
    return _build(f"{name}-{platform.machine()}.so", host_compiler(), root, sources, flags)


def _build(name: str, compiler: Compiler, root: Path, sources: list[str], flags: list[str]) -> Path:
    """Compiles the first of `sources`; the others are included through a macro."""
    texts = _with_includes(root, sources)
    if "-cubin" in flags:
        texts = {path: text for path, text in texts.items() if not path.startswith("host/")}
    recipe = (compiler.version, flags, sorted(texts.items()))
    target = cache_folder() / f"{hashlib.sha256(repr(recipe).encode()).hexdigest()[:20]}-{name}"
    if target.exists():
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # The lock only spares repeated work: the rename is what keeps half a file from being loaded.
        with FileLock(target.with_suffix(".lock")):
            if not target.exists():
                _compile([*compiler.command, *flags, f"-I{root}", str(root / sources[0])], target)
    except OSError as error:
        raise BuildError(f"cannot build in {target.parent}: {error}; set CHECKSAME_CACHE") from error
    return target


def _compile(command: list[str], target: Path) -> None:
    partial = target.with_name(f".{os.getpid()}-{target.name}")
    # A sanitizer preloaded for the emulator must not watch the compiler.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    try:
        result = subprocess.run(
            [*command, "-o", str(partial)], capture_output=True, text=True, env=environment, check=False
        )
        log = f"{shlex.join(command)}\n{result.stdout}{result.stderr}"
        if result.returncode:
            raise BuildError(f"the compiler failed:\n{log}")
        target.with_suffix(".log").write_text(log, encoding="utf-8")
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _with_includes(root: Path, sources: list[str]) -> dict[str, str]:
    texts: dict[str, str] = {}
    pending = list(sources)
    while pending:
        if (name := pending.pop()) not in texts:
            texts[name] = (root / name).read_text(encoding="utf-8")
            pending += re.findall(r'^#include "(.+)"', texts[name], re.MULTILINE)
    return texts
