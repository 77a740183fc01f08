"""What fields are usually called in home-made files, and what that makes of them."""

from __future__ import annotations

import re
from collections.abc import Iterable

OBSERVATIONS = ("observations", "observation", "obs", "obses", "states", "state")
NEXT_OBSERVATIONS = (*(f"next_{name}" for name in OBSERVATIONS), "new_obs", "obs_next")
ACTIONS = ("actions", "action", "acts", "act", "acs")
REWARDS = ("rewards", "reward", "rews", "rew")
TERMINATED = ("terminated", "terminateds", "terminations", "terminals", "terminal", "is_terminal")
TRUNCATED = ("truncated", "truncateds", "truncations", "timeouts", "timeout")
DONE = ("dones", "done", "is_last", "episode_end")  # These do not say whether the task or the time ended.
PER_STEP = {"reward": REWARDS, "terminated": TERMINATED, "truncated": TRUNCATED}
ENDS = (*TERMINATED, *TRUNCATED, *DONE)
STARTS = ("episode_starts", "episode_start", "is_first", "first", "firsts")
IDS = ("episode_index", "episode_id", "episode_ids", "episode", "episode_idx", "traj_id", "traj_ids", "eps_id")
OFFSETS = ("episode_ends", "episode_offsets", "offsets", "traj_ends")
LENGTHS = ("episode_lengths", "traj_lengths", "ep_lens", "lengths")
INSTRUCTIONS = ("instruction", "language_instruction", "task", "task_description", "prompt", "language", "goal_text")
SUCCESSES = ("success", "is_success", "successful", "succeeded")

_TIME = re.compile(r"(^t|(^|_)(time|times|ts|stamps?|timestamps?))(_(s|sec|ms|us|ns))?$")
_ACTION_WORD = re.compile(r"(^|[/_.])(actions?|acts?|acs|cmd|commands?)(\d*$|[/_.])")
_INFO = re.compile(r"^(infos?|next)[/_]|^(steps?|index|frame|frame_index|idx|0|discounts?|log_?probs?)$")


def last_part(path: str) -> str:
    return re.split("[/@]", path)[-1].lower()


def first_named(paths: Iterable[str], usual: Iterable[str]) -> str | None:
    """The field with the first of the usual names that any has."""
    by_name = {last_part(path): path for path in reversed(list(paths))}
    return next((by_name[name] for name in usual if name in by_name), None)


def is_time(path: str) -> bool:
    return bool(_TIME.search(last_part(path)))


def is_action(path: str) -> bool:
    return bool(_ACTION_WORD.search(path.lower())) and not is_time(path)


def column_for(path: str) -> str:
    """The column that a field's name suggests."""
    path = path.removeprefix("data/").removeprefix("steps/")
    path = re.sub(r"^(observation|action|next)\.", r"\1/", path)  # As LeRobot names them.
    lowered = path.lower()
    head, _, rest = path.partition("/")
    for column, usual in PER_STEP.items():
        if lowered in usual:
            return column
    for column, usual in (("observation", OBSERVATIONS), ("action", ACTIONS), ("info", ("infos", "info"))):
        if head.lower() in usual and not is_time(path):
            return f"{column}/{rest}".rstrip("/")
    if is_time(path) or _INFO.search(lowered) or lowered in (*DONE, *STARTS, *IDS, *SUCCESSES, *INSTRUCTIONS):
        return f"info/{path}"
    if is_action(path):
        return f"action/{path}"
    return f"observation/{path}"
