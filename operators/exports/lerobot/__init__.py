"""A LeRobot dataset, v3.0 or v2.1."""

from .groot import GrootTarget
from .v2 import LeRobotV2Target
from .v3 import LeRobotV3Target

__all__ = ["GrootTarget", "LeRobotV2Target", "LeRobotV3Target"]
