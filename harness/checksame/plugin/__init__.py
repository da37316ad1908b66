"""The pytest plugin. Every pytest run loads it, so torch and Hypothesis are imported only on demand."""

from collections.abc import Generator

import pytest

from checksame.plugin.choices import CHOICES, Choices, add_options, as_usage_error
from checksame.plugin.fixtures import (
    checksame_batch,
    checksame_check,
    checksame_device,
    meet_needs,
    parametrize_cases,
)
from checksame.plugin.summary import RECORD, Summary
from checksame.plugin.workers import Workers, pytest_xdist_auto_num_workers

__all__ = ["checksame_batch", "checksame_check", "checksame_device", "pytest_xdist_auto_num_workers"]

_MARKERS = (
    "checksame: a named case or fuzzed property that checksame collected",
    "checksame_needs(*names): needs 'gpu' or these backends; else skipped, or failed by --checksame-require",
    "checksame_cases(*names): the named cases, groups or files for the argument checksame_case",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser.getgroup("checksame", "checks of attention kernels"))


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    with as_usage_error():
        config.stash[CHOICES] = choices = Choices(config)
    choices.load_hypothesis_profile()
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Workers(choices), "checksame-workers")
        if choices.collects_suite:
            config.pluginmanager.register(Summary(choices), "checksame-summary")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """Add the suite to what the session collected, since it lies in no test file."""
    report = yield
    if isinstance(collector, pytest.Session) and collector.config.stash[CHOICES].collects_suite:
        from checksame.plugin.suite import Suite

        report.result.append(Suite.from_parent(collector, name="checksame", nodeid="checksame"))
    return report


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "checksame_case" in metafunc.fixturenames:
        parametrize_cases(metafunc)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    __tracebackhide__ = True
    if needs := [name for marker in item.iter_markers("checksame_needs") for name in marker.args]:
        meet_needs(needs, item.config.stash[CHOICES])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Attach the test's record to its report, which carries it back from an xdist worker."""
    report = yield
    if call.when == "call" and RECORD in item.stash:
        report.checksame = item.stash[RECORD]  # type: ignore[attr-defined]
    return report
