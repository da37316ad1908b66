"""Compiles kernels and host libraries at their first use.

The cache's key is the source and the flags, not the compiler. So what was built ahead loads without one.
"""

import os
import platform
import re
import shlex
import subprocess
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from checksame_kernels.errors import BuildError
from checksame_kernels.runtime.cache import cache_folder, is_intact, path_for, store
from checksame_kernels.runtime.toolchain import Compiler, Version, cuda_compiler, host_compiler

__all__ = ["HOST", "SOURCES", "Build", "Specialisation", "build_kernel", "cache_folder", "using_sources"]

HOST = "host"  # the architecture of emulated kernels
SOURCES = Path(__file__).parents[1] / "csrc"
sources_in_use: ContextVar[str] = ContextVar("sources_in_use", default=str(SOURCES))

_HOST_FLAGS = "-std=c++17 -O2 -shared -fPIC -fvisibility=hidden -fno-strict-aliasing -ffp-contract=off"
_SMALLEST_PROGRAM = "#include <stdint.h>\n#include <vector>\nstatic_assert(__cplusplus >= 201703L);\n"

Loaded = TypeVar("Loaded")


@dataclass(frozen=True)
class Specialisation:
    """One build of a kernel: its source file, launch shape and macros. The kernel has its file's name."""

    source: str
    threads: int
    shared_bytes: int = 0
    defines: tuple[tuple[str, int | str], ...] = ()

    @property
    def name(self) -> str:
        return Path(self.source).stem


@contextmanager
def using_sources(folder: Path) -> Iterator[None]:
    """Builds kernels from an edited copy of `SOURCES`, as mutants do. A process reads each folder once."""
    token = sources_in_use.set(str(folder))
    try:
        yield
    finally:
        sources_in_use.reset(token)


class Build:
    """One file of the cache, and how to compile it."""

    def __init__(
        self, name: str, program: str, flags: list[str], root: Path, compiler: Callable[[], Compiler]
    ) -> None:
        """`program` is C++ text, which includes files under `root`."""
        self._program, self._flags, self._root, self._compiler = program, flags, root, compiler
        self._suffix = ".cu" if "-cubin" in flags else ".cpp"
        included = _included_files(root, program, skip_emulator=self._suffix == ".cu")
        self.path = path_for(name, (program, flags, included))

    @classmethod
    def of_library(cls, name: str, program: Iterable[str], flags: list[str], root: Path = SOURCES) -> "Build":
        """A shared library for this machine's processor. `program` is its lines."""
        flags = [*_HOST_FLAGS.split(), *flags, *shlex.split(os.environ.get("CHECKSAME_HOST_FLAGS", ""))]
        return cls(f"{name}-{platform.machine()}.so", "\n".join(program), flags, root, host_compiler)

    @classmethod
    def of_kernel(cls, kernel: Specialisation, arch: str, driver: Version | None = None) -> "Build":
        """A cubin for an `arch` such as "sm_80", or for HOST a library that emulates the kernel."""
        root, program = Path(sources_in_use.get()), f'#include "{kernel.source}"'
        defines = [*kernel.defines, ("THREADS", kernel.threads), ("SHARED_BYTES", kernel.shared_bytes)]
        flags = [f"-D{name}={value}" for name, value in defines]
        if arch == HOST:
            flags.append(f"-DKERNEL_NAME={kernel.name}")
            return cls.of_library(kernel.name, [program, '#include "host/launch.h"'], flags, root)
        flags += [*_cubin_flags(arch), "--resource-usage"]
        return cls(f"{kernel.name}-{arch}.cubin", program, flags, root, partial(cuda_compiler, arch, driver))

    def built(self, *, again: bool = False) -> Path:
        """Returns the file's path. Compiles it first if it is absent or damaged."""
        if again or not is_intact(self.path):
            store(self.path, partial(self._compile, self._compiler()), replace=again)
        return self.path

    def load(self, loader: Callable[[Path], Loaded]) -> Loaded:
        """Returns `loader(path)`. A file that it refuses with OSError is built anew for this machine."""
        try:
            return loader(self.built())
        except OSError as refusal:
            try:
                return loader(self.built(again=True))
            except (OSError, BuildError) as error:
                raise BuildError(
                    f"{self.path} does not load ({refusal}), nor when built again: {error}"
                ) from error

    def _compile(self, compiler: Compiler, output: Path) -> str:
        succeeded, log = _run(
            compiler, self._program, self._suffix, [*self._flags, f"-I{self._root}"], output
        )
        if not succeeded:
            check_works(compiler, tuple(flag for flag in self._flags if not flag.startswith("-D")))
            raise BuildError(f"the compiler failed; unless the sources were edited, {compiler.cure}:\n{log}")
        return log


def build_kernel(kernel: Specialisation, arch: str) -> Path:
    """Returns the path of the kernel's cubin or, for HOST, of the library that emulates it."""
    return Build.of_kernel(kernel, arch).built()


def check_compiler(arch: str, driver: Version | None = None) -> None:
    """Raises BuildError unless there is a compiler for `arch` that works."""
    if arch == HOST:
        check_works(host_compiler(), tuple(_HOST_FLAGS.split()))
    else:
        check_works(cuda_compiler(arch, driver), _cubin_flags(arch))


@cache
def check_works(compiler: Compiler, flags: tuple[str, ...]) -> None:
    """Compiles an almost empty program, which tells a broken compiler from a fault in our sources."""
    with TemporaryDirectory() as scratch:
        suffix = ".cu" if "-cubin" in flags else ".cpp"
        succeeded, log = _run(compiler, _SMALLEST_PROGRAM, suffix, flags, Path(scratch, "empty"))
    if not succeeded:
        said = " ".join(log.splitlines()[1:4]) or "it wrote no output"
        raise BuildError(
            f"the compiler `{shlex.join(compiler.command)}` cannot build even an empty C++17 program "
            f"({said}): {compiler.cure}"
        )


def _cubin_flags(arch: str) -> tuple[str, ...]:
    return "-std=c++17", "-cubin", f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}"


def _run(
    compiler: Compiler, program: str, suffix: str, flags: Iterable[str], output: Path
) -> tuple[bool, str]:
    """Returns whether the compiler wrote `output`, and a log whose first line is the command."""
    source = output.with_name(f"program{suffix}")
    source.write_text(program + "\n", encoding="utf-8")
    command = [*compiler.command, *flags, str(source), "-o", str(output)]
    # A sanitizer preloaded for the emulator must not watch the compiler.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    try:
        result = subprocess.run(command, capture_output=True, errors="replace", env=environment, check=False)
    except OSError as error:
        return False, f"{shlex.join(command)}\n{error}"
    succeeded = not result.returncode and output.is_file() and output.stat().st_size > 0
    return succeeded, f"{shlex.join(command)}\n{result.stdout}{result.stderr}"


def _included_files(root: Path, program: str, *, skip_emulator: bool) -> list[tuple[str, str]]:
    """Returns the name and text of each file that `program` includes, directly or not."""
    texts: dict[str, str] = {}
    pending = [program]
    while pending:
        for name in re.findall(r'^#include "(.+)"', pending.pop(), re.MULTILINE):
            if name not in texts and not (skip_emulator and name.startswith("host/")):
                texts[name] = (root / name).read_text(encoding="utf-8")
                pending.append(texts[name])
    return sorted(texts.items())
