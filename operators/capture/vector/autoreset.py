"""Telling how a vector environment resets, from what it does."""

from __future__ import annotations

import numpy as np
from gymnasium.vector import AutoresetMode

from ...errors import UsageError
from ...model.columns import Array
from ..rules import Warn
from .block import Leaves

_ADVICE = "Give autoreset_mode='NextStep', 'SameStep' or 'Disabled', or declare it in the environment's metadata."


def parse_mode(mode: AutoresetMode | str) -> AutoresetMode:
    try:
        return AutoresetMode(mode)
    except ValueError:
        names = ", ".join(repr(known.value) for known in AutoresetMode)
        raise UsageError(f"Expected an autoreset mode of {names}; found {mode!r}.") from None


def equal_rows(first: Leaves, second: Leaves, size: int) -> Array:
    """Which rows of two batches are known to be the same."""
    equal = np.full(size, bool(first))
    for name, ours in first.items():
        theirs = second.get(name)
        if not isinstance(ours, np.ndarray) or not isinstance(theirs, np.ndarray) or ours.shape != theirs.shape:
            return np.zeros(size, bool)
        equal &= (ours == theirs).reshape(size, -1).all(axis=1)
    return equal


class AutoresetJudge:
    """Holds an environment's mode, which is None until its first episodes have ended and the next call was seen.

    What the user gives is final. What the environment declares holds until it does otherwise.
    """

    def __init__(self, given: AutoresetMode | None, declared: AutoresetMode | None, warn: Warn) -> None:
        self.mode = given or declared
        self.is_watching = self.mode is None  # Whether it still needs `see_…`.
        self._is_given, self._warn = given is not None, warn
        self._starts: Leaves = {}
        self._always_rewards = True

    def see_final_observation(self) -> None:
        """Only an environment that has reset already hands the last observation over in its infos."""
        if self.mode is AutoresetMode.SAME_STEP:
            return
        if self.mode is not None:
            outcome = "It is recorded as 'SameStep'."
            if self._is_given:
                outcome = "It is recorded as you asked; if that is wrong, leave autoreset_mode out."
            self._warn(
                "mode",
                f"This environment was taken to be in mode {self.mode.value!r}, but its infos hold an episode's last "
                f"observation or info, so it resets in the same step. {outcome}",
            )
        if not self._is_given:
            self._settle(AutoresetMode.SAME_STEP)

    def see_reset(self, observations: Leaves) -> None:
        self._starts = observations

    def see_rewards(self, rewards: Array) -> None:
        """Those of steps that were real in any mode."""
        self._always_rewards = self._always_rewards and bool(rewards.all())

    def see_reset_by_hand(self, ended: Array, last: Leaves, is_reset: Array) -> None:
        """The caller reset right after episodes ended. Until a step follows an end, the mode stays open."""
        if is_reset.all() or not is_reset[ended].all() or self._is_start(last, ended):
            self._warn(
                "mode",
                "This environment declares no autoreset mode, and was not stepped right after an episode ended. The "
                f"observation that came with the end was taken as that episode's last. {_ADVICE}",
            )

    def see_step_after_end(self, ended: Array, last: Leaves, seen: Leaves, rewards: Array, done: Array) -> None:
        """`ended` marks the slots whose episodes ended in the step before, which gave the observations `last`."""
        was_real = rewards[ended].any() or done[ended].any()
        if self.mode is not None:
            if was_real:
                self._warn(
                    "wrong mode",
                    "This environment was assumed to reset in the step after an episode's end, but such a step gave a "
                    f"reward or an end flag. The episodes recorded so far are misaligned: delete them. {_ADVICE}",
                )
                self._settle(AutoresetMode.SAME_STEP)
        elif done[ended].all() and not self._is_start(last, ended):
            self._settle(AutoresetMode.DISABLED)
        elif was_real:
            self._settle(AutoresetMode.SAME_STEP)
        elif self._always_rewards or (self._is_start(seen, ended) and not self._is_start(last, ended)):
            self._settle(AutoresetMode.NEXT_STEP)
        elif self._is_start(last, ended) and not self._is_start(seen, ended):
            self._settle(AutoresetMode.SAME_STEP)
        else:
            self.mode = AutoresetMode.NEXT_STEP
            self._warn(
                "mode",
                "This environment declares no autoreset mode, and its steps do not show it. It is assumed to reset in "
                f"the step after an episode's end, as Gymnasium does by default. {_ADVICE}",
            )

    def _is_start(self, observations: Leaves, slots: Array) -> bool:
        return bool(equal_rows(observations, self._starts, len(slots))[slots].all())

    def _settle(self, mode: AutoresetMode) -> None:
        self.mode, self.is_watching, self._starts = mode, False, {}
