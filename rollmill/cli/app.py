"""What all commands share: `--json`, `--debug`, `--verbose`, errors and the exit status."""

import contextlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Container
from typing import Annotated, Any, NoReturn

import typer

from .. import __version__
from ..operators.errors import RollmillError, describe
from ..operators.options import OptionGroup, Switch
from ..pipelines.jobs import function_of
from .commands.declaration import COMMANDS, AnyReport, Command, Render
from .commands.output import logging_to_stderr, print_json, print_lines
from .help import PlainCommand, SectionedGroup
from .options import keywords_of, parameters_of

# By a report's `status`. Any other, such as `done` or `stopped` at the time limit, gives 0.
_EXIT_STATUSES = {"fault": 1, "partial": 3}
_USAGE_STATUS = 2

app: typer.Typer  # With every command, for tests and the reference. It is made when first asked for.


class _EveryCommand(OptionGroup):
    as_json: Annotated[bool, Switch("Print the report as one JSON object.", "--json")] = False
    debug: Annotated[bool, Switch("Show a traceback on errors.")] = False
    verbose: Annotated[bool, Switch("Log commits, retries and lost workers on stderr.", "--verbose -v")] = False


def _show_version(asked: bool) -> None:
    if asked:
        print(f"rollmill {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Collect, convert and maintain robot-learning and offline-RL data."""


def make_app(runnable: Container[str] = COMMANDS) -> typer.Typer:
    """The application. Commands that are not `runnable` are only listed, as building their options takes time."""
    app = typer.Typer(
        cls=SectionedGroup,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback(epilog="Example: rollmill collect CartPole-v1 my-corpus --episodes 1000")(_root)
    for name, command in COMMANDS.items():
        epilog = f"\b\nExample:\n  rollmill {command.example}"
        declare = app.command(name, cls=PlainCommand, help=inspect.getdoc(command.options), epilog=epilog)
        declare(_function_for(name, command) if name in runnable else lambda: None)
    return app


def _function_for(name: str, command: Command) -> Callable[..., None]:
    options, render, _, call = command

    def run(*, as_json: bool, debug: bool, verbose: bool, **typed: Any) -> None:
        try:
            # Users' environments and policies print too.
            with contextlib.redirect_stdout(sys.stderr), logging_to_stderr(verbose):
                keywords = keywords_of(options, typed)
                if call:
                    report = call(as_json=as_json, **keywords)
                else:
                    report = function_of(name)(**keywords)
        except (Exception, KeyboardInterrupt) as error:
            _fail(error, render, as_json, debug)
        if as_json:
            print_json(report)
        else:
            print_lines(render(report))
        raise typer.Exit(_EXIT_STATUSES.get(report["status"], 0))

    parameters = [*parameters_of(options), *parameters_of(_EveryCommand)]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def __getattr__(name: str) -> typer.Typer:
    if name != "app":
        raise AttributeError(name)
    return make_app()


def _fail(error: BaseException, render: Render[Any], as_json: bool, debug: bool) -> NoReturn:
    if debug:
        print_lines("".join(traceback.format_exception(error)).rstrip("\n").split("\n"), sys.stderr)
    if isinstance(error, RollmillError):
        code, message, status = error.code, str(error), error.exit_status
    elif isinstance(error, KeyboardInterrupt):
        code, message, status = "interrupted", str(error) or "Interrupted. What was committed is kept.", 1
    else:
        code, message, status = "unexpected", f"{describe(error)}\nRun with --debug to see where it happened.", 1
    report = getattr(error, "report", None)
    if report and not as_json:
        print_lines(render(report))
    _print_error(code, message, report, as_json, error)
    raise typer.Exit(status)


def _print_error(code: str, message: str, report: AnyReport | None, as_json: bool, error: BaseException) -> None:
    if as_json:
        fields: dict[str, str | None] = {"code": code, "message": message, "file": None, "reason": None}
        if isinstance(error, RollmillError):
            fields.update(file=error.file, reason=error.reason)
        print_json({"status": "failed", **(report or {}), "error": fields})
    print_lines(f"error[{code}]: {message}".split("\n"), sys.stderr)


def _exit(status: int) -> NoReturn:
    if "ray" in sys.modules:
        from ..pipelines.runtime.ray import head_calls

        if head_calls.is_stuck():
            sys.stdout.flush()
            os._exit(status)
    sys.exit(status)


def main() -> NoReturn:
    is_completing = "_ROLLMILL_COMPLETE" in os.environ  # A shell then gives the words in variables.
    app = make_app(COMMANDS if is_completing else sys.argv[1:])
    try:
        _exit(app(prog_name="rollmill", standalone_mode=False) or 0)
    except typer.TyperException as error:
        if len(sys.argv) > 1:
            command = getattr(getattr(error, "ctx", None), "command_path", "rollmill")
            message = f"{error.format_message()} See `{command} --help`."
            _print_error("usage", message, None, "--json" in sys.argv, error)
        else:
            print(error.format_message(), file=sys.stderr)  # The help.
        sys.exit(_USAGE_STATUS)
