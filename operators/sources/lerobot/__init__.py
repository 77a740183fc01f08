"""LeRobot datasets, v2.0, v2.1 and v3.0."""

from .source import LeRobotSource

__all__ = ["LeRobotSource"]
