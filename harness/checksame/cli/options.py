"""The options that several commands share, so that each is spelt and described alike everywhere."""

from pathlib import Path
from typing import Annotated, Any

import typer

TIMEOUT = 20.0
# The groups of --help.
WHAT, JUDGING, RUNNING, REPORTS = "What to run", "Judging", "How to run", "Reports"
Texts = list[str] | None


def option(metavar: str | None, text: str, panel: str | None, *flags: str, **limits: Any) -> Any:
    """Declare an option. `metavar` names its value, and is None for a switch. `text` says any default."""
    return typer.Option(
        *flags, metavar=metavar or "", help=text, rich_help_panel=panel, show_default=False, **limits
    )


def backend_option(default: str, panel: str | None = WHAT) -> Any:
    text = "A name from `checksame backends`, module:function or file.py:function. Repeat it for several."
    return option("NAME", f"{text} {default}", panel, "--backend", "-b")


def cases_argument() -> Any:
    text = "Named cases or groups, case files, or folders of them. By default, all named cases."
    return typer.Argument(metavar="CASE", help=text, show_default=False)


Backends = Annotated[Texts, backend_option("By default, all that can run here.")]
Device = Annotated[
    str | None, option("NAME", "cpu, cuda or cuda:N. By default, the GPU where there is one.", RUNNING)
]
Timeout = Annotated[
    float,
    option("SECONDS", f"A kernel call that takes longer, compiling aside, is a hang ({TIMEOUT:g}).", RUNNING),
]
InProcess = Annotated[
    bool,
    option(
        None,
        "Use no worker process, for debuggers and sanitizers. Crashes and hangs are not caught.",
        RUNNING,
        "--in-process",
    ),
]
Strict = Annotated[
    bool,
    option(
        None, "Also fail what is otherwise a note, such as undeclared 16-bit scores.", JUDGING, "--strict"
    ),
]
Against = Annotated[
    str | None, option("NAME", "Another version of the kernel, whose bits the backends must give.", JUDGING)
]
Known = Annotated[list[Path] | None, option("FILE", "More known faults, beside the built-in list.", JUDGING)]
NoKnown = Annotated[bool, option(None, "Leave out the built-in list of known faults.", JUDGING, "--no-known")]
Verbose = Annotated[bool, option(None, "Print the whole report.", REPORTS, "--verbose", "-v")]
Json = Annotated[Path | None, option("FILE", "Also write the report as JSON.", REPORTS, "--json")]
Junit = Annotated[Path | None, option("FILE", "Also write the report as JUnit XML.", REPORTS, "--junit")]
Html = Annotated[Path | None, option("FILE", "Also write the report as one web page.", REPORTS, "--html")]
