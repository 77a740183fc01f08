"""What becomes of one environment that is not Gymnasium's: it is adapted, or its user is told how to."""

from __future__ import annotations

import sys
from typing import Any

from .deepmind import DmEnvAdapter, is_dm_env
from .parallel import ParallelAdapter, is_parallel


def adapted(env: Any) -> Any:
    """Anything that has no adapter comes back as it is."""
    if is_parallel(env):
        return ParallelAdapter(env)
    if is_dm_env(env):
        return DmEnvAdapter(env)
    return env


def how_to_adapt(env: object) -> str | None:
    packages = {kind.__module__.partition(".")[0] for kind in type(env).__mro__}
    if "pettingzoo" in packages:
        return (
            "Its agents take turns. Use its module's parallel_env, or if that has none: "
            "env = pettingzoo.utils.turn_based_aec_to_parallel(env)"
        )
    if "gym" not in packages:
        return None
    adapter = "GymV26CompatibilityV0"
    if [int(part) for part in sys.modules["gym"].__version__.split(".")[:2]] < [0, 26]:
        adapter = "GymV21CompatibilityV0"
    return f"It is from the old gym package. After `pip install shimmy`, adapt it: env = shimmy.{adapter}(env=env)"


def own_name(env: Any) -> str:
    """What to call an unwrapped environment that has no id."""
    if isinstance(env, ParallelAdapter):
        return str(env.metadata.get("name") or type(env.agents_env.unwrapped).__name__)
    if isinstance(env, DmEnvAdapter):
        return type(env.dm_env).__name__
    return type(env).__name__
