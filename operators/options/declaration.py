"""Groups of options. A field gives an option's keyword, type and default, and its annotation the command-line form."""

import functools
import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import (
    Annotated,
    Any,
    Concatenate,
    ParamSpec,
    Self,
    TypeAlias,
    TypeVar,
    dataclass_transform,
    get_args,
    get_origin,
)

Keywords = ParamSpec("Keywords")
Group = TypeVar("Group", bound="OptionGroup")
Owner = TypeVar("Owner")
Result = TypeVar("Result")

_making = threading.Lock()


@dataclass(frozen=True)
class Argument:
    """An option that the command line takes by its place."""

    metavar: str
    help: str
    name: str | None = None  # If it is not the keyword.
    repeated: bool = False


@dataclass(frozen=True)
class Switch:
    """A flag without a value."""

    help: str
    names: str | None = None  # If they are not the keyword with dashes.


@dataclass(frozen=True)
class Flag:
    """A flag with a value, which is read as a number if the option takes nothing else."""

    metavar: str
    help: str
    names: str | None = None
    repeated: bool = False
    least: int | None = None
    most: int | None = None
    default: object = None  # If the command's is not the keyword's.
    choices: Callable[[], list[str]] | None = None  # For a shell to complete.


@dataclass(frozen=True)
class KeyValues:
    """A repeated flag whose `K=V` values make a dict."""

    help: str
    names: str | None = None
    takes_json: bool = False  # A value may also be a whole JSON object.


CommandLineForm: TypeAlias = Argument | Switch | Flag | KeyValues


@dataclass_transform(frozen_default=True)
class OptionGroup:
    """Options that go together. A job inherits the groups that it takes, and declares the rest itself."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        _make_dataclass(cls)
        return super().__new__(cls)

    def narrowed(self, group: type[Group]) -> Group:
        """Those of these options that another group has too."""
        return group(**self.values_of(group))

    def values_of(self, group: type["OptionGroup"]) -> dict[str, Any]:
        """Those of these options that another group has too, by keyword."""
        return {option.name: getattr(self, option.name) for option in declared(group) if hasattr(self, option.name)}


def _make_dataclass(group: type) -> None:
    """Done on first use, since doing it for every group would slow the start of each command."""
    with _making:
        for kind in reversed(group.__mro__):
            if issubclass(kind, OptionGroup) and kind is not OptionGroup and "__dataclass_fields__" not in vars(kind):
                dataclass(frozen=True, repr=False)(kind)  # A repr would show credentials.


@dataclass(frozen=True)
class Declared:
    """One option of a group."""

    parameter: inspect.Parameter
    form: CommandLineForm | None  # None if only Python and job files have it.

    @property
    def name(self) -> str:
        return self.parameter.name


def declared(group: type[OptionGroup]) -> list[Declared]:
    """A group's options: those taken by place, its other own ones, and then the inherited ones."""
    _make_dataclass(group)
    parameters = dict(inspect.signature(group.__init__).parameters)
    del parameters["self"]
    names = [name for name, parameter in parameters.items() if parameter.kind is not parameter.KEYWORD_ONLY]
    for kind in group.__mro__:
        names += [name for name in inspect.get_annotations(kind) if name in parameters]
    return [_describe(parameters[name]) for name in dict.fromkeys(names)]


def _describe(parameter: inspect.Parameter) -> Declared:
    if get_origin(parameter.annotation) is not Annotated:
        return Declared(parameter, None)
    hint, form = get_args(parameter.annotation)
    return Declared(parameter.replace(annotation=hint), form)


def takes(group: Callable[Keywords, Group]) -> Callable[[Callable[[Group], Result]], Callable[Keywords, Result]]:
    """Turn a function of one group into one that takes the group's options as its arguments."""

    def decorate(function: Callable[[Group], Result]) -> Callable[Keywords, Result]:
        @functools.wraps(function)
        def call(*arguments: Keywords.args, **keywords: Keywords.kwargs) -> Result:
            return function(group(*arguments, **keywords))

        _show_options(call, group)
        return call

    return decorate


def method_takes(
    group: Callable[Keywords, Group],
) -> Callable[[Callable[[Owner, Group], Result]], Callable[Concatenate[Owner, Keywords], Result]]:
    """`takes` for a method, such as a constructor."""

    def decorate(method: Callable[[Owner, Group], Result]) -> Callable[Concatenate[Owner, Keywords], Result]:
        @functools.wraps(method)
        def call(self: Owner, /, *arguments: Keywords.args, **keywords: Keywords.kwargs) -> Result:
            return method(self, group(*arguments, **keywords))

        _show_options(call, group)
        return call

    return decorate


def _show_options(function: Callable[..., object], group: Callable[..., OptionGroup]) -> None:
    """Let `help` and `inspect` see the group's options in place of the function's last parameter."""
    assert isinstance(group, type)
    signature = inspect.signature(function)
    leading = list(signature.parameters.values())[:-1]
    options = [option.parameter for option in declared(group)]
    function.__signature__ = signature.replace(parameters=leading + options)  # type: ignore[attr-defined]
    function.__annotations__ = {option.name: option.annotation for option in options}
