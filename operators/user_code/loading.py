"""The user's own code, named as `module:attribute` or given directly."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import itertools
import os
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..errors import UserCodeError, describe
from ..model.json_values import to_json, to_plain
from ..options import UserCode
from ..storage.failures import without_secrets

HIDDEN = "<hidden>"
_SECRET_NAME = re.compile(
    r"(password|passwd|secret|authorization|(api|access|secret|private)[-_]?key"
    r"|(^|(api|access|auth|hf|hub|session)[-_]?)token)$",
    re.IGNORECASE,
)


def import_module(name: str, folder: str | None = None) -> ModuleType:
    """Import an installed module, else one from `folder` (by default the current one).

    The folder goes last on the path, so that a stray `types.py` or `ray/` there shadows nothing.
    """
    name, folder = _module_name(name), folder or os.getcwd()
    if folder not in sys.path:
        sys.path.append(folder)
    if name not in sys.modules:
        importlib.invalidate_caches()
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise UserCodeError(
                f"No module named {name!r} is installed or in {folder}. Run from the folder that holds it, "
                "or install it (on a cluster, on every node)."
            ) from error
        raise UserCodeError(f"Importing {name!r} raised {describe(error)}. Add --debug for the traceback.") from error


def _module_name(typed: str) -> str:
    """A shell completes a module's name to its file's."""
    return typed.removeprefix("./").removesuffix(".py").replace("/", ".")


def load(code: UserCode, role: str, folder: str | None = None) -> Callable[..., Any]:
    """The callable that `module:attribute` names. `role` says what it is for, as in "policy" or "transform"."""
    if callable(code):
        return code
    module_name, _, attribute = str(code).partition(":")
    module_name = _module_name(module_name)
    if not attribute or not all(module_name.split(".")):
        raise UserCodeError(f"Expected the {role} as module:attribute, such as my_code:my_{role}; found {code!r}.")
    found = module = import_module(module_name, folder)
    for part in attribute.split("."):
        if not hasattr(found, part):
            origin = getattr(module, "__file__", None) or "built in"
            defined = [name for name, item in vars(module).items() if getattr(item, "__module__", "") == module_name]
            listed = ""
            if defined:
                listed = f" It defines {', '.join(defined[:10])}."
            raise UserCodeError(f"Module {module_name!r} ({origin}) has no {attribute!r} to use as the {role}.{listed}")
        found = getattr(found, part)
    if not callable(found):
        raise UserCodeError(f"Expected the {role} {code!r} to be callable, found a {type(found).__name__}.")
    function: Callable[..., Any] = found
    return function


def name_of(code: UserCode) -> str:
    """A name for stored settings that is the same in every process: it never holds an address in memory."""
    if isinstance(code, str):
        return code
    if isinstance(code, functools.partial):
        arguments = [_argument(value, key) for key, value in named_arguments(code)]
        arguments += [f"{key}={_argument(value, key)}" for key, value in sorted(code.keywords.items())]
        return f"{name_of(code.func)}({', '.join(arguments)})"
    named: Any = code
    if not hasattr(code, "__qualname__"):
        named = type(code)
    return f"{getattr(named, '__module__', None) or 'builtins'}:{named.__qualname__}"


def named_arguments(code: functools.partial[object]) -> list[tuple[str, object]]:
    """A partial's positional arguments, each with its parameter's name where that is known."""
    names: list[str] = []
    with contextlib.suppress(ValueError, TypeError):
        parameters = inspect.signature(code.func).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.VAR_POSITIONAL]
    return list(zip(itertools.chain(names, itertools.repeat("")), code.args, strict=False))


def _argument(value: object, name: str) -> str:
    try:
        if callable(value):
            return name_of(value)
        return to_json(hide_secrets(to_plain(value), name), sort_keys=True)
    except ValueError:
        return f"<{type(value).__name__}>"


def hide_secrets(plain: object, name: str) -> Any:
    """An argument of the user's code as it may be stored: a robot's password or a model server's key is not."""
    if isinstance(plain, dict):
        return {key: hide_secrets(value, key) for key, value in plain.items()}
    if isinstance(plain, list):
        return [hide_secrets(value, name) for value in plain]
    if not isinstance(plain, str) or not plain:
        return plain
    if _SECRET_NAME.search(name):
        return HIDDEN
    public = without_secrets(plain)
    if public == plain:
        return plain
    return f"{public} {HIDDEN}"
