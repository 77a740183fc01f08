"""`collect`: play episodes of an environment with a policy, each from its own seed and exactly once."""

from .job import collect

__all__ = ["collect"]
