"""Stands in for `checksame.explain.script`, whose scripts were one file."""

from checksame.backends import Contract
from checksame.problem import Case
from checksame.report.script.write import LOAD_DATA, write_script


def script(case: Case, backend: str, message: str = "", contract: Contract | None = None) -> str | None:
    """Return a script with its data inside it."""
    written = write_script(case, backend, message, contract)
    return written.text.replace(LOAD_DATA, f'bytes.fromhex("{written.data.hex()}")') if written else None
