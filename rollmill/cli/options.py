"""Declared options as Typer's parameters, and what was typed as a job's keywords."""

import contextlib
import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from types import NoneType
from typing import Annotated, Any, get_args

import typer

from ..operators.errors import UsageError
from ..operators.options import Argument, Flag, KeyValues, OptionGroup, Switch, declared
from ..operators.options.declaration import Declared
from ..operators.options.kinds import TEXT_KEYS


def parameters_of(group: type[OptionGroup]) -> Iterator[inspect.Parameter]:
    """The signature from which Typer makes a command."""
    for option in declared(group):
        if option.form:
            annotation, default = _typer_form(option)
            yield inspect.Parameter(
                _name(option), inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default
            )


def keywords_of(group: type[OptionGroup], typed: Mapping[str, Any]) -> dict[str, object]:
    """The keywords for a job's function. What was not typed is left to its default."""
    keywords = {}
    for option in declared(group):
        value = typed.get(_name(option))
        if value is None:
            continue
        if isinstance(option.form, KeyValues):
            value = _read_key_values(value, option.form, _flags(option)[0])
        keywords[option.name] = value
    return keywords


def _name(option: Declared) -> str:
    if isinstance(option.form, Argument) and option.form.name:
        return option.form.name
    return option.name


def _flags(option: Declared) -> list[str]:
    assert isinstance(option.form, Switch | Flag | KeyValues)
    return (option.form.names or "--" + option.name.replace("_", "-")).split()


def _typer_form(option: Declared) -> tuple[object, object]:
    """The annotation and the default."""
    form, default = option.form, option.parameter.default
    kind: Any = _value_type(option.parameter.annotation)
    if isinstance(form, Argument):
        if form.repeated:
            kind = list[kind]
        return Annotated[kind, typer.Argument(metavar=form.metavar, help=form.help, show_default=False)], default
    if isinstance(form, Switch):
        return Annotated[option.parameter.annotation, typer.Option(*_flags(option), help=form.help)], default
    if isinstance(form, KeyValues):
        metavar = "JSON|K=V" if form.takes_json else "K=V"
        return Annotated[list[str], typer.Option(*_flags(option), metavar=metavar, help=form.help)], None
    assert form is not None
    if form.repeated:
        kind, default = list[kind], None
    elif form.default is not None:
        default = form.default
    limits: dict[str, Any] = {"min": form.least, "max": form.most, "autocompletion": form.choices}
    return Annotated[kind, typer.Option(*_flags(option), metavar=form.metavar, help=form.help, **limits)], default


def _value_type(hint: object) -> type:
    """A number where an option takes nothing else, and otherwise text for the job to read."""
    members = set(get_args(hint) or [hint]) - {NoneType}
    if members == {int}:
        return int
    if members in ({float}, {Sequence[float]}):
        return float
    return str


def _read_key_values(texts: list[str], form: KeyValues, flag: str) -> dict[str, Any]:
    """Values are JSON where they parse as it, and `a.b=V` nests."""
    values: dict[str, Any] = {}
    for text in texts:
        try:
            if form.takes_json and text.lstrip().startswith("{"):
                values |= json.loads(text)
            else:
                _set_value(values, text, flag)
        except (json.JSONDecodeError, RecursionError) as error:
            raise UsageError(f"""Expected {flag} as '{{"size": 3}}' or as size=3: {error}""") from error
    return values


def _set_value(values: dict[str, Any], pair: str, flag: str) -> None:
    path, separator, text = pair.partition("=")
    if not path or not separator:
        raise UsageError(f"Expected {flag} in the form KEY=VALUE; found one without '='.")  # It may be a secret.
    *groups, key = path.split(".")
    for group in groups:
        values = values.setdefault(group, {})
    values[key] = text
    if key in TEXT_KEYS:
        return
    if text.lower() in ("true", "false"):
        text = text.lower()
    with contextlib.suppress(ValueError):
        values[key] = json.loads(text)
