"""Lets `[tool.checksame]` supply a command's defaults."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from checksame.cli.exits import errors_reported
from checksame.cli.options import RUNNING, option
from checksame.report.html import page_on_error
from checksame.settings import find_settings

_NoSettings = Annotated[
    bool, option(None, "Ignore the table tool.checksame of pyproject.toml.", RUNNING, "--no-settings")
]
_KEY_OF = {"backend": "backends", "set_": "set"}  # other parameters have their key's name
_LENGTH = {"time", "examples"}


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command its defaults from the settings. A flag replaces its setting, even a list."""

    @wraps(command)
    def run(context: typer.Context, no_settings: bool, **arguments: Any) -> None:
        with (
            errors_reported(arguments["json_path"], {"findings": []}, arguments["junit_path"]),
            page_on_error(arguments["html"]),
        ):
            if not no_settings:
                settings = find_settings(Path.cwd())
                for name in arguments.keys() - _given(context, arguments):
                    arguments[name] = settings.get(_KEY_OF.get(name, name), arguments[name])
        command(**arguments)

    keyword = inspect.Parameter.KEYWORD_ONLY
    more = [
        inspect.Parameter("context", keyword, annotation=typer.Context),
        inspect.Parameter("no_settings", keyword, default=False, annotation=_NoSettings),
    ]
    run.__signature__ = inspect.Signature([*inspect.signature(command).parameters.values(), *more])  # type: ignore[attr-defined]
    run.__annotations__ = {**command.__annotations__, **{each.name: each.annotation for each in more}}
    return run


def _given(context: typer.Context, arguments: dict[str, Any]) -> set[str]:
    """Return the parameters given on the command line. Either of --time and --examples counts as both."""
    sources = {name: context.get_parameter_source(name) for name in arguments}
    given = {name for name, source in sources.items() if source and source.name == "COMMANDLINE"}
    given -= {name for name in given if arguments[name] is None or arguments[name] == []}
    if "model" in given:  # it brings its own cases
        given.add("cases")
    return given | _LENGTH if given & _LENGTH else given
