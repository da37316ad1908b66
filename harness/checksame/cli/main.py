"""The `checksame` command: gathers the subcommands."""

import pkgutil
import sys
from importlib import import_module

import typer

from checksame.cli import commands
from checksame.running.streams import tolerate_write_errors

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _describe() -> None:
    """Check paged-attention and MLA kernels, and find where two runs part ways.

    Exit status: 0 all agreed and something was compared, 1 a difference, 2 the job could not be done.
    """


for _module in pkgutil.iter_modules(commands.__path__):
    import_module(f"{commands.__name__}.{_module.name}").register(app)


def main() -> None:
    """Run the command. A reader that leaves early, as `head` does, does not change the exit status."""
    stdout = tolerate_write_errors()
    try:
        app(prog_name="checksame")
    except SystemExit as end:
        sys.stdout.flush()
        if stdout.error is None or isinstance(stdout.error, BrokenPipeError):
            raise
        print(f"checksame: cannot write to standard output: {stdout.error.strerror}", file=sys.stderr)
        sys.exit(end.code or 2)
