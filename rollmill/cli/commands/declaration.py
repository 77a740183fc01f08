"""How a module declares a command."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

from ...operators.options import OptionGroup

Report: TypeAlias = dict[str, Any]
Render: TypeAlias = Callable[[Report], Iterable[str]]


class Command(NamedTuple):
    options: type[OptionGroup]
    render: Render  # Turns the report into lines for people.
    example: str
    call: Callable[..., Report] | None  # Takes `as_json` and the keywords, if it does more than call the job.


COMMANDS: dict[str, Command] = {}


def add_command(
    name: str, options: type[OptionGroup], render: Render, example: str, call: Callable[..., Report] | None = None
) -> None:
    """Make the job of this name a command."""
    COMMANDS[name] = Command(options, render, example, call)


def was_stopped(report: Report) -> bool:
    """Whether a time limit left work undone. Skipped input is worse, and so takes the status."""
    if report["status"] == "partial":
        return bool(report["remaining"]) and not report["dry_run"]
    return bool(report["status"] == "stopped")
