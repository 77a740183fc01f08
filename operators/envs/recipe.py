"""Making an environment, and describing it for a dataset."""

from __future__ import annotations

import contextlib
import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from ..errors import EpisodeError, RollmillError, UsageError, UserCodeError, describe
from ..model.json_values import to_plain
from ..model.spaces import AnySpace, space_to_plain
from ..options import UserCode
from ..user_code import loading
from .adapters.parallel import factory_name, is_parallel
from .adapters.single import adapted, how_to_adapt

AnyEnv = gym.Env[Any, Any]
AnyVectorEnv: TypeAlias = "gym.vector.VectorEnv[Any, Any, Any]"

_TAKEN_BY_MAKE = ("max_episode_steps", "disable_env_checker")  # `gymnasium.make` does not pass these on.
_SUBCLASS = (
    "Return a subclass that has observation_space and action_space, whose reset(seed=, options=) returns "
    "(observation, info), and whose step returns (observation, reward, terminated, truncated, info)."
)


def describe_environment(
    spaces: tuple[AnySpace, AnySpace], spec: dict[str, Any] | None, env_metadata: Mapping[str, Any]
) -> dict[str, Any]:
    """A dataset's metadata."""
    fps = env_metadata.get("render_fps")
    if not (isinstance(fps, int | float | np.number) and 0 < fps < 1e9):
        fps = None
    metadata = {
        "observation_space": space_to_plain(spaces[0]),
        "action_space": space_to_plain(spaces[1]),
        "env_spec": spec,
        "fps": fps,
    }
    return {key: to_plain(value) for key, value in metadata.items() if value is not None}


def describe_spec(spec: EnvSpec | None) -> dict[str, Any] | None:
    """A spec as plain values. `EnvSpec.to_json` would refuse it whole for one argument that is not JSON."""
    if not isinstance(spec, EnvSpec):  # EnvPool has a kind of its own, and shimmy shows that of the old gym.
        return None
    return {
        "id": spec.id,
        "entry_point": spec.entry_point and loading.name_of(spec.entry_point),
        "reward_threshold": spec.reward_threshold,
        "nondeterministic": spec.nondeterministic,
        "max_episode_steps": spec.max_episode_steps,
        **plain_arguments(spec.kwargs),
        "additional_wrappers": [
            {"name": wrapper.name, "entry_point": wrapper.entry_point, **plain_arguments(wrapper.kwargs or {})}
            for wrapper in spec.additional_wrappers
        ],
    }


def plain_arguments(kwargs: Mapping[str, object]) -> dict[str, Any]:
    """The arguments that are JSON and hold no secret, and the names of the others."""
    stored = {}
    for key, value in kwargs.items():
        with contextlib.suppress(EpisodeError):
            plain = loading.hide_secrets(to_plain(value), key)
            if not holds_hidden(plain):
                stored[key] = plain
    left_out = [key for key in kwargs if key not in stored]
    if left_out:
        return {"kwargs": stored, "kwargs_left_out": left_out}
    return {"kwargs": stored}


def holds_hidden(plain: object) -> bool:
    return loading.HIDDEN in json.dumps(plain)


@dataclass(frozen=True)
class EnvRecipe:
    """How to make an environment, in this process or another."""

    env: UserCode  # A Gymnasium id, `module:Id`, `module:factory` or a callable.
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: Sequence[UserCode] = ()  # Each `module:attribute`, that with `=JSON` arguments, or a callable.
    max_steps: int | None = None
    spec: EnvSpec | None = None  # Travels with the recipe, as workers lack what was registered in this process.
    num_envs: int | None = None  # For a vector environment.

    @property
    def name(self) -> str:
        if self.spec:
            return self.spec.id
        factory = getattr(self.env, "func", self.env)  # That of a `partial`.
        module, _, attribute = loading.name_of(factory_name(factory) or factory).rpartition(":")
        if attribute == "parallel_env":  # PettingZoo names environments by their modules.
            attribute = module
        return attribute.rpartition(".")[2]

    @property
    def has_step_limit(self) -> bool:
        """Whether its episodes are cut off, as far as is known without making it."""
        registered = self.spec and self.spec.max_episode_steps
        return bool(self.max_steps or self.kwargs.get("max_episode_steps", registered))

    def checked(self) -> EnvRecipe:
        """Find everything that it names, without making the environment."""
        if not isinstance(self.env, str) and (not callable(self.env) or isinstance(self.env, gym.Env)):
            raise UsageError(f"Expected an environment's id or a function that makes one, found {self.env!r:.80}.")
        if self.max_steps is not None and self.max_steps < 1:
            raise UsageError(f"Expected --max-steps of 1 or more, found {self.max_steps}.")
        for wrapper in self.wrappers:
            _load_wrapper(wrapper)
        found = self._find()
        if isinstance(found, EnvSpec):
            return replace(self, spec=found)
        name = factory_name(self.env)
        if name:
            return replace(self, env=name)
        return self

    def check_arguments(self) -> None:
        """Refuse arguments that the signature of its class or factory rules out, without making the environment."""
        maker: Any = self._find()
        kwargs = dict(self.kwargs)
        if self.num_envs:
            if self.spec:  # Gymnasium chooses among several ways to make it.
                return
            kwargs["num_envs"] = self.num_envs
        try:
            if isinstance(maker, EnvSpec):
                kwargs = {key: value for key, value in (maker.kwargs | kwargs).items() if key not in _TAKEN_BY_MAKE}
                maker = maker.entry_point
            if isinstance(maker, str):
                maker = load_env_creator(maker)
            signature = inspect.signature(maker, follow_wrapped=False)  # A decorator may add or fill in arguments.
        except (Exception, SystemExit):  # Only the workers need to have the simulator.
            return
        try:
            signature.bind_partial(**kwargs)  # First, as a mistyped argument is also a missing one.
            signature.bind(**kwargs)
        except TypeError as error:
            raise UserCodeError(
                f"Cannot make the environment {self.name!r}: {error}. It takes "
                f"{', '.join(signature.parameters) or 'no arguments'}. Nothing was changed. Mend its `env_kwargs`."
            ) from None

    def _find(self) -> EnvSpec | Callable[..., Any]:
        if callable(self.env):
            return self.env
        module, _, id = self.env.rpartition(":")
        if module and id.replace(".", "_").isidentifier() and id not in gym.registry:
            try:
                factory = loading.load(self.env, "environment")
                if id not in gym.registry:  # Importing the module may have registered that very name.
                    return factory
            except UserCodeError:
                if _newest_version(id) not in gym.registry:
                    raise
        if module:
            loading.import_module(module)
        try:
            return self.spec or gym.spec(_newest_version(id))
        except gym.error.Error as error:
            raise UserCodeError(
                f"Unknown environment {self.env!r}: {error} If a package registers it, name that first, as in "
                "ale_py:ALE/Pong-v5. For your own, give module:factory."
            ) from error

    def make(self) -> AnyEnv:
        found = self._find()
        with self._blamed():
            if isinstance(found, EnvSpec):
                kwargs = dict(self.kwargs)
                if self.max_steps:
                    kwargs["max_episode_steps"] = -1  # Our limit takes the place of its own.
                env = gym.make(found, **kwargs)
            else:
                env = found(**self.kwargs)
            for wrapper in self.wrappers:
                wrap = _load_wrapper(wrapper)
                if _wraps_one(wrap):
                    env = adapted(env)
                env = wrap(env)
            if is_parallel(env) and not getattr(env, "possible_agents", None):
                raise UserCodeError(
                    f"{self.name!r} has no `possible_agents`, so a policy cannot be given its spaces. List them, or "
                    "play it in a loop of your own with a Recorder."
                )
            env = adapted(env)
        if not isinstance(env, gym.Env) or isinstance(env, gym.vector.VectorEnv):
            advice = how_to_adapt(env) or _SUBCLASS
            if hasattr(env, "num_envs"):
                advice = "For a vector environment, give --vectorized and --envs-per-worker."
            raise UserCodeError(
                f"Expected {self.name!r} and its wrappers to give one gymnasium.Env, "
                f"found a {type(env).__name__}. {advice}"
            )
        if self.max_steps:
            return gym.wrappers.TimeLimit(env, self.max_steps)
        return env

    def make_vector(self) -> Any:
        """It is for the caller to check the result, and to truncate at `max_steps`."""
        found, wrappers = self._find(), list(map(_load_wrapper, self.wrappers))
        with self._blamed():
            if isinstance(found, EnvSpec):
                env = self._vector_of(found, wrappers)
            else:
                env = found(num_envs=self.num_envs, **self.kwargs)
            for wrapper in wrappers:
                env = wrapper(env)
        return env

    def _vector_of(self, spec: EnvSpec, wrappers: list[Callable[..., Any]]) -> Any:
        """Takes the first of `wrappers` out of that list, as far as they are for single environments."""
        assert self.num_envs is not None
        kwargs = dict(self.kwargs)
        if self.max_steps and spec.max_episode_steps:
            kwargs["max_episode_steps"] = self.max_steps
        if _is_batched_itself(spec):
            return gym.make(spec, num_envs=self.num_envs, **kwargs)
        inner = []
        while wrappers and _wraps_one(wrappers[0]):
            inner.append(wrappers.pop(0))
        if inner:
            kwargs = {"vectorization_mode": "sync", "wrappers": inner} | kwargs
        return gym.make_vec(spec, self.num_envs, **kwargs)

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except RollmillError:
            raise
        except (Exception, SystemExit) as error:
            advice = "Check its arguments and wrappers"
            if self.num_envs and not self.spec:
                advice = "With --vectorized it is called with num_envs=. Check that, its other arguments and wrappers"
            raise UserCodeError(
                f"Making the environment {self.name!r} raised {describe(error)}. {advice}; --debug shows the traceback."
            ) from error


def _is_batched_itself(spec: EnvSpec) -> bool:
    """ManiSkill registers its simulators as single environments."""
    entry_point = getattr(spec.entry_point, "func", spec.entry_point)
    return loading.name_of(entry_point or "").startswith("mani_skill.")


def _wraps_one(wrapper: Callable[..., Any]) -> bool:
    kind = getattr(wrapper, "func", wrapper)
    return isinstance(kind, type) and issubclass(kind, gym.Wrapper)


def _newest_version(id: str) -> str:
    versions = [spec for spec in gym.registry.values() if spec.id.rpartition("-v")[0] == id]
    if not versions or id in gym.registry:
        return id
    return max(versions, key=lambda spec: spec.version or 0).id


def _load_wrapper(wrapper: UserCode) -> Callable[..., Any]:
    if callable(wrapper):
        return wrapper
    name, _, arguments = wrapper.partition("=")
    try:
        return partial(loading.load(name, "wrapper"), **json.loads(arguments or "{}"))
    except (ValueError, TypeError) as error:
        raise UsageError(
            f'Expected a wrapper as module:Name or module:Name={{"argument": 1}}, found {wrapper!r}.'
        ) from error
