"""How a module declares a command."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ...operators.options import OptionGroup

AnyReport: TypeAlias = Mapping[str, Any]
Report = TypeVar("Report", bound=AnyReport)
Render: TypeAlias = Callable[[Report], Iterable[str]]


class Command(NamedTuple):
    """What the command line needs to know about a job."""

    options: type[OptionGroup]
    render: Render[Any]  # Turns the report into lines for people.
    example: str
    call: Callable[..., AnyReport] | None  # Takes `as_json` and the keywords, if it does more than call the job.


COMMANDS: dict[str, Command] = {}


def add_command(
    name: str,
    options: type[OptionGroup],
    render: Render[Report],
    example: str,
    call: Callable[..., Report] | None = None,
) -> None:
    """Make the job of this name a command."""
    COMMANDS[name] = Command(options, render, example, call)
