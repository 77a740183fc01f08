"""What to collect and how, as data that a worker can be sent."""

from __future__ import annotations

import json
import platform
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from ...operators.corpus.index.code_settings import setting_for
from ...operators.corpus.shards.layout import Layout
from ...operators.envs.playing.script import TaskScript
from ...operators.envs.policies.recipe import PolicyRecipe
from ...operators.envs.recipe import AnyEnv
from ...operators.errors import EpisodeError
from ...operators.model.json_values import to_json, to_plain
from ...operators.options import UserCode
from ...operators.user_code.loading import HIDDEN, hide_secrets, load, name_of

_PACKAGES = ("gymnasium", "numpy", "mujoco", "ale_py", "pymunk", "Box2D", "pybullet", "torch", "jax", "tensorflow")


@dataclass(frozen=True)
class CollectRecipe:
    """All that a worker needs to play and store any episode of one task, which has a dataset of its own."""

    name: str
    script: TaskScript
    policy: PolicyRecipe
    where: str | None
    layout: Layout
    fingerprints: dict[str, None] = field(default_factory=dict)  # Taken on the driver, before the code has run.

    def __post_init__(self) -> None:
        if not self.fingerprints:
            self.fingerprints.update(self._code_settings())

    @property
    def settings(self) -> dict[str, Any]:
        """Everything that decides the stored values, and so must be the same in every run."""
        script, policy = self.script, self.policy
        env, task = script.env, script.task
        settings = {
            "env": env.spec.id if env.spec else name_of(env.env),
            "env_kwargs": _plain(env.kwargs),
            "wrappers": [_wrapper_name(wrapper) for wrapper in env.wrappers],
            "max_steps": env.max_steps,
            "vectorized_envs_per_worker": env.num_envs,
            "policy": policy.factory and name_of(policy.factory),
            "policy_kwargs": _plain(policy.kwargs),
            "checkpoint_sha256": policy.checkpoint and policy.checkpoint.sha256,
            "execute_steps": policy.execute_steps,
            "task": task.name,
            "task_options": _plain(task.options),
            "task_metadata": _plain(task.metadata),
            "instruction": task.instruction,
            "render": script.render,
            "images": self.layout.image_settings(),
            "where": self.where,
        }
        return {"seed": script.seed} | {name: value for name, value in settings.items() if value} | self.fingerprints

    def _code_settings(self) -> dict[str, None]:
        """Fingerprints of the user's code, since a name does not say what it does, nor JSON hold every argument."""
        env, policy = self.script.env, self.policy
        settings: dict[str, None] = {}
        named: dict[str, object] = {f"wrapper #{number}": wrapper for number, wrapper in enumerate(env.wrappers, 1)}
        if policy.factory is not None and not policy.server:
            named["policy"] = policy.factory
        if env.spec is None:
            named["environment"] = env.env
        elif callable(env.spec.entry_point):
            settings |= setting_for("environment", env.spec.entry_point, is_named=True)
        for role, code in named.items():
            if isinstance(code, str):
                settings |= setting_for(role, load(code.partition("=")[0], role), is_named=True)
            else:
                settings |= setting_for(role, code)
        owners = {"environment": env.kwargs, "policy": policy.kwargs, "reset": self.script.task.options}
        for owner, arguments in owners.items():
            for key, value in arguments.items():
                try:
                    to_plain(value)
                except EpisodeError:
                    settings |= setting_for(f"{owner} argument {key}", value)
        return settings

    def versions(self, env: AnyEnv) -> dict[str, str]:
        """The versions of the packages in this process that may decide what an episode holds."""
        code = (type(env.unwrapped).__module__, name_of(self.policy.factory or ""))
        names = [*_PACKAGES, *(name.partition(":")[0].partition(".")[0] for name in code)]
        found = {name: getattr(sys.modules.get(name), "__version__", None) for name in names}
        own = {"python": platform.python_version(), "rollmill": metadata.version("rollmill")}
        return own | {name: str(version) for name, version in found.items() if version}


def _wrapper_name(wrapper: UserCode) -> str:
    if callable(wrapper) or "=" not in wrapper:
        return name_of(wrapper)
    name, _, arguments = wrapper.partition("=")
    return f"{name}={to_json(_plain(json.loads(arguments or '{}')), sort_keys=True)}"


def _plain(arguments: Mapping[str, Any]) -> dict[str, Any]:
    plain = {}
    for key, value in arguments.items():
        try:
            plain[key] = hide_secrets(to_plain(value), key)
        except EpisodeError:
            plain[key] = f"{name_of(value)} {HIDDEN}"
    return plain
