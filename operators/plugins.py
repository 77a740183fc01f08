"""Classes found by name: those built in, and those that installed packages announce as entry points."""

from collections.abc import Mapping
from functools import cached_property
from importlib import import_module
from typing import Generic, TypeVar

from .errors import UsageError, UserCodeError, describe

T = TypeVar("T")


class Registry(Generic[T]):
    """The formats of one kind. Each is named as `module:Class`, and imported only when it is used."""

    def __init__(self, group: str, package: str | None, built_in: Mapping[str, str]) -> None:
        """`group` is that of the entry points. The modules of `built_in` are relative to `package`."""
        self.group, self.built_in = group, built_in
        self._package = package

    @cached_property
    def _plugins(self) -> dict[str, str]:
        from importlib.metadata import entry_points  # Too slow to import for `--help`.

        return {entry.name: entry.value for entry in entry_points(group=self.group)}

    def names(self) -> list[str]:
        """Plug-ins come first, since one may refine a format that is built in."""
        return list({**self._plugins, **self.built_in})

    def load(self, name: str) -> type[T]:
        home = self._plugins.get(name) or self.built_in.get(name)
        if home is None:
            raise UsageError(f"Unknown format {name!r}. Expected one of {', '.join(self.names())}.")
        module, _, attribute = home.partition(":")
        try:
            found: type[T] = getattr(import_module(module, self._package), attribute)
        except Exception as error:
            raise UserCodeError(f"Cannot load format {name!r} from {home}: {describe(error)}. Reinstall it.") from error
        return found
