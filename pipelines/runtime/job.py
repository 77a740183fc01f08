"""What makes a function a job: its options become its arguments, and its start and end are logged."""

import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar, cast

from ...operators.errors import describe
from ...operators.logs import logger_for
from ...operators.options import CorpusView, OptionGroup, takes
from ...operators.storage.failures import without_secrets

Keywords = ParamSpec("Keywords")
Options = TypeVar("Options", bound=OptionGroup)
Report = TypeVar("Report", bound=Mapping[str, object])

_log = logger_for(__name__)


def job(group: Callable[Keywords, Options]) -> Callable[[Callable[[Options], Report]], Callable[Keywords, Report]]:
    """Declare a job from a function that takes its group of options and returns its report."""

    def decorate(function: Callable[[Options], Report]) -> Callable[Keywords, Report]:
        @functools.wraps(function)
        def logged(options: Options) -> Report:
            options = _with_view_as_condition(options)
            name, started = function.__name__, time.monotonic()
            _log.info("%s began%s", name, _place(options))
            try:
                report = function(options)
            except (Exception, KeyboardInterrupt) as error:
                reason = without_secrets(describe(error))
                _log.error("%s ended after %.1f s with an error: %s", name, time.monotonic() - started, reason)
                raise
            _log.info("%s ended after %.1f s: %s", name, time.monotonic() - started, _summary(report))
            return report

        return takes(group)(logged)

    return decorate


def _with_view_as_condition(options: Options) -> Options:
    """A job that takes `where` may be given a view in place of its corpus."""
    given: Any = options
    if not hasattr(given, "where") or not isinstance(getattr(given, "url", None), CorpusView):
        return options
    from ...operators.query.conditions import select

    selection = select(given.url._selection, given.where)
    return cast(Options, replace(given, url=selection.index.store.root, where=SimpleNamespace(_selection=selection)))


def _place(options: OptionGroup) -> str:
    if not hasattr(options, "url"):
        return ""
    return f" on {without_secrets(str(options.url))}"


def _summary(report: Mapping[str, object]) -> str:
    counts = [f"{name} {value}" for name, value in report.items() if type(value) is int and value]
    return ", ".join([str(report.get("status", "done")), *counts])
