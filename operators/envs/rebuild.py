"""Making a dataset's environment again, without importing anything on the dataset's word."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym

from ..errors import UserCodeError
from ..options import UserCode
from .recipe import AnyEnv, EnvRecipe, holds_hidden, plain_arguments


def rebuild(
    metadata: Mapping[str, Any],
    settings: Mapping[str, Any],
    env: UserCode | None = None,
    wrappers: Sequence[UserCode] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> AnyEnv:
    """The environment of a dataset. A corpus is data, so no name in it is ever imported.

    The stored id must be registered, and a stored wrapper must be a Wrapper class of a module that is imported
    already. `env` and `wrappers` name others.
    """
    kwargs = dict(kwargs or {})
    max_steps = settings.get("max_steps")
    stored = metadata.get("env_spec")
    if not isinstance(stored, dict):
        stored = {}
    missing_wrappers = [partial(_with_missing_wrappers, stored.get("additional_wrappers", []))]
    if env is None and settings.get("env") in gym.registry and stored.get("id", settings["env"]) != settings["env"]:
        env = settings["env"]  # Its entry point makes another id, whose spec the environment then shows.
        wrappers = wrappers or missing_wrappers
    if env is None and stored.get("id") not in gym.registry:
        found, hint = "it has no environment spec", ""
        if "id" in stored:
            found = f"Gymnasium has no {stored['id']!r} registered"
        if "env" in settings:
            hint = f" It was collected from {settings['env']!r}."
        raise UserCodeError(
            f"Cannot make the dataset's environment: {found}, and no code is imported on a dataset's word.{hint} "
            "Import the module that registers it (--import MODULE), or name it (--env module:factory)."
        )
    recipe = EnvRecipe(env or stored["id"], max_steps=max_steps).checked()
    if recipe.spec is None or recipe.spec.id != stored.get("id"):
        used = settings.get("env_kwargs", {})
        _require(recipe, {key for key, value in used.items() if holds_hidden(value)} - set(kwargs))
        return replace(recipe, kwargs=used | kwargs, wrappers=wrappers or ()).make()

    _require(recipe, set(stored.get("kwargs_left_out", ())) - set(kwargs) - set(recipe.spec.kwargs))
    registered = plain_arguments(recipe.spec.kwargs)["kwargs"]
    # Where JSON has not changed a registered argument's value, it may still have changed its type.
    changed = {k: v for k, v in stored.get("kwargs", {}).items() if k not in registered or registered[k] != v}
    if changed.get("render_mode") == "human":
        del changed["render_mode"]
    if wrappers is None:
        wrappers = missing_wrappers
    spec = replace(recipe.spec, max_episode_steps=stored.get("max_episode_steps"))
    return replace(recipe, kwargs=changed | kwargs, wrappers=wrappers, spec=spec).make()


def _require(recipe: EnvRecipe, missing: set[str]) -> None:
    if missing:
        raise UserCodeError(
            f"The arguments {sorted(missing)} of {recipe.name!r} were not stored, being secret or not JSON. Give them "
            "(--env-kwargs), or name a function that makes the environment (--env module:factory)."
        )


def _with_missing_wrappers(stored: Sequence[Mapping[str, Any]], env: AnyEnv) -> AnyEnv:
    """The innermost are there already: those that the id registers, and those that its entry point applies."""
    assert env.spec is not None
    for wrapper in stored[len(env.spec.additional_wrappers) :]:
        env = _stored_wrapper(wrapper)(env)
    return env


def _stored_wrapper(stored: Mapping[str, Any]) -> Callable[..., Any]:
    module, _, name = str(stored.get("entry_point")).partition(":")
    wrapper = None
    if module in sys.modules:
        wrapper = vars(sys.modules[module]).get(name)
    if not (isinstance(wrapper, type) and issubclass(wrapper, gym.Wrapper)) or stored.get("kwargs_left_out"):
        raise UserCodeError(
            f"Cannot rebuild the wrapper {stored.get('entry_point')!r}: its module is not imported, or its arguments "
            "could not be stored. Import it (--import MODULE), or name all the wrappers (--wrapper module:Name)."
        )
    return partial(wrapper, **(stored.get("kwargs") or {}))
