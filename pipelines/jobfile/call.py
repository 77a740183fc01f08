"""The step `call`, which runs a function of the user's in the job's own process."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from ...operators.errors import UsageError, UserCodeError, describe
from ...operators.options import Place, StorageOptions, Time, UserCode
from ...operators.strict_json import strict_value
from ...operators.user_code.loading import load, name_of
from ..runtime import status_of


def call(
    function: UserCode,
    url: Place | None = None,
    kwargs: Mapping[str, Any] | None = None,
    storage_options: StorageOptions | None = None,
    time_limit: Time | None = None,
    dry_run: bool = False,
    steps: Sequence[Mapping[str, Any]] = (),
) -> dict[str, Any]:
    """Call it with the corpus, `kwargs`, and those of the other arguments that it names. False is a fault."""
    offered = {"storage_options": storage_options, "time_limit": time_limit, "dry_run": dry_run, "steps": steps}
    arguments = bind(function, url, kwargs, offered)
    if dry_run and "dry_run" not in arguments.signature.parameters:
        return {"status": "not run"}
    name = name_of(function)
    try:
        result = load(function, "function")(*arguments.args, **arguments.kwargs)
    except (Exception, SystemExit) as error:
        raise UserCodeError(
            f"{name} raised {describe(error).rstrip('.')}. Mend it and run the job again; --debug shows the traceback."
        ) from error
    if getattr(result, "shape", None) == ():  # A comparison of NumPy numbers gives NumPy's own False.
        result = result.item()
    return {"status": status_of(faults=result is False), "function": name, "result": strict_value(result)}


def bind(
    function: UserCode, url: Place | None, kwargs: Mapping[str, Any] | None, offered: Mapping[str, Any] | None = None
) -> inspect.BoundArguments:
    """Load the function, and check that it takes what it will be given."""
    loaded = load(function, "function")
    if inspect.iscoroutinefunction(loaded) or inspect.isgeneratorfunction(loaded) or inspect.isasyncgenfunction(loaded):
        raise UsageError(
            f"{name_of(function)} is async or a generator, so calling it would run nothing. Name a plain function."
        )
    signature = inspect.signature(loaded)
    offered = offered or dict.fromkeys(("storage_options", "time_limit", "dry_run", "steps"))
    keywords = {name: copy.deepcopy(value) for name, value in offered.items() if name in signature.parameters}
    keywords |= kwargs or {}
    corpus = []
    if url is not None and next(iter(signature.parameters), None) not in (None, *keywords):
        corpus = [url]
    try:
        return signature.bind(*corpus, **keywords)
    except TypeError as error:
        raise UsageError(
            f"Cannot call {name_of(function)}: {error}. Its first argument gets the corpus; give the others under "
            "`kwargs`."
        ) from None
