"""The formats that `export` knows: those built in, and those of the `rollmill.exports` entry points."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..plugins import Registry

if TYPE_CHECKING:  # The command line lists the names, and must start without NumPy.
    from .target import Target

_BUILT_IN = {
    "minari": ".minari:MinariTarget",
    "robomimic": ".robomimic:RobomimicTarget",
    "replay-buffer": ".replay_buffer:ReplayBufferTarget",
    "preference": ".preference:PreferenceTarget",
    "lerobot": ".lerobot:LeRobotV3Target",
    "lerobot-v2.1": ".lerobot:LeRobotV2Target",
    "groot": ".lerobot:GrootTarget",
    "rlds": ".rlds:RldsTarget",
}

EXPORTS: Registry[Target] = Registry("rollmill.exports", __package__, _BUILT_IN)
