"""The conversions of `convert --rotation`, for turning a policy's output back."""

from .operators.transforms.rotations import convert

__all__ = ["convert"]
