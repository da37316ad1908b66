"""Finds the attention calls in a dump. Nothing is read until a call is loaded, and torch is not needed."""

from checksame.dumps.attention import Dumped
from checksame.dumps.entries import Dump, Site
from checksame.dumps.options import Options
from checksame.dumps.read.calls import flashinfer, ktransformers
from checksame.dumps.read.formats import DAMAGE, Unreadable, cause_of


def find_sites(dump: Dump, options: Options) -> None:
    """Adds to `dump.sites`, which already holds a recording's calls, and ties each to its entries."""
    flashinfer.add_sites(dump, options)
    ktransformers.add_sites(dump, options)


def read_call(site: Site) -> Dumped:
    """Load one attention call from a dump. Raises NotReplayable, InvalidCall or Unreadable."""
    try:
        return site.load()
    except DAMAGE as error:
        raise Unreadable(cause_of(error)) from error
