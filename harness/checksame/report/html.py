"""Renders a report as one page that needs nothing else. Every value is escaped."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from checksame.errors import ChecksameError
from checksame.report.files import Verdict, remove_stale, write_text
from checksame.report.text import printable


def write_page(path: Path, template: str, verdict: Verdict, headline: str, **values: Any) -> None:
    import jinja2  # a run without --html does not pay for it

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    page = environment.get_template(template).render(verdict=verdict, headline=printable(headline), **values)
    write_text(path, page)


@contextmanager
def page_on_error(path: Path | None) -> Iterator[None]:
    """Remove an earlier run's page. If the job then cannot be done, write a page with the error."""
    remove_stale(path)
    try:
        yield
    except (ChecksameError, KeyboardInterrupt) as error:
        if path is not None:
            with suppress(ChecksameError):
                write_page(path, "page.html", "error", str(error) or "interrupted")
        raise
