"""The `checksame` command: gathers the subcommands."""

import io
import pkgutil
import sys
from importlib import import_module

import typer

from checksame.cli import commands

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _describe() -> None:
    """Check paged-attention and MLA kernels, and find where two runs part ways.

    Exit status: 0 all agreed and something was compared, 1 a difference, 2 the job could not be done.
    """


for _module in pkgutil.iter_modules(commands.__path__):
    import_module(f"{commands.__name__}.{_module.name}").register(app)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # an ASCII locale must not cost the report
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="checksame")
