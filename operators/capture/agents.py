"""Steps whose end flags are dicts by agent, as PettingZoo's and RLlib's are."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

_EVERYONE = "__all__"  # RLlib's key for the whole episode.


class AgentFlags(dict[Any, Any]):
    """A step's `terminated`, which also says whose actions counted. Wrappers hand it on as they would a dict."""

    def __init__(self, flags: Mapping[Any, Any], acted: Collection[Any]) -> None:
        super().__init__(flags)
        self.acted = acted


def is_by_agent(terminated: object, truncated: object) -> bool:
    return isinstance(terminated, dict) or isinstance(truncated, dict)


def flags_by_agent(terminated: Any, truncated: Any) -> tuple[dict[Any, bool], dict[Any, bool]]:
    """Both flags of each agent that has either. A single flag, such as `TimeLimit` sets, holds for all."""
    agents = [agent for flags in (terminated, truncated) if isinstance(flags, dict) for agent in flags]

    def for_each(flags: Any) -> dict[Any, bool]:
        if isinstance(flags, dict):
            return {agent: bool(flags.get(agent)) for agent in agents}
        return dict.fromkeys(agents, bool(flags))

    return for_each(terminated), for_each(truncated)


def ends_episode(terminated: Any, truncated: Any) -> bool:
    """With several agents, the episode goes on while any of them does."""
    if not is_by_agent(terminated, truncated):
        return bool(terminated or truncated)
    if any(flags for flags in (terminated, truncated) if not isinstance(flags, dict)):
        return True
    terminated, truncated = flags_by_agent(terminated, truncated)
    ended = {agent: terminated[agent] or truncated[agent] for agent in terminated}
    return bool(ended.get(_EVERYONE, ended and all(ended.values())))


def actions_played(actions: Any, terminated: object) -> Any:
    """Without those given for agents that had left, or had yet to join."""
    if isinstance(terminated, AgentFlags) and isinstance(actions, dict):
        return {agent: action for agent, action in actions.items() if agent in terminated.acted}
    return actions
