"""Copying what an environment returns, before it can change."""

from __future__ import annotations

import enum
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..model.columns import Array
from ..model.schema import MAX_NESTING

NUMBERS = frozenset([bool, int, float, complex, *(np.dtype(code).type for code in "?bhilqBHILQefdgFDG")])
IMMUTABLE = NUMBERS | {str, np.str_, type(None)}
_BYTES_PER_ITEM = 64  # Roughly what Python spends on a member of a dict or list.


@dataclass(frozen=True)
class Unstorable:
    """Stands in for a value that no column can hold."""

    what: str


def is_tensor(value: object) -> bool:
    """An array of another library, such as torch, JAX or CuPy."""
    return not isinstance(value, np.ndarray | np.generic) and any(
        hasattr(value, name) for name in ("detach", "__array__", "__cuda_array_interface__", "__dlpack__")
    )


def to_numpy(tensor: Any) -> Array:
    """A tensor's values, from any device. The result may share its memory."""
    if hasattr(tensor, "detach"):
        tensor = tensor.detach()
    if hasattr(tensor, "cpu"):
        tensor = tensor.cpu()
    elif hasattr(tensor, "__cuda_array_interface__") and hasattr(tensor, "get"):
        tensor = tensor.get()
    is_bfloat16 = "bfloat16" in str(getattr(tensor, "dtype", ""))  # NumPy has none, and float32 holds it exactly.
    if is_bfloat16 and hasattr(tensor, "float"):
        tensor = tensor.float()
    elif is_bfloat16:
        tensor = tensor.astype("float32")
    if hasattr(tensor, "numpy"):
        return np.asarray(tensor.numpy())
    if hasattr(tensor, "__array__"):
        return np.asarray(tensor)
    return np.from_dlpack(tensor)


class Copier:
    """Makes deep copies of dicts, tuples, lists, arrays and scalars, and counts roughly what they take."""

    __slots__ = ("bytes",)

    def __init__(self) -> None:
        self.bytes = 0

    def copy(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind is np.ndarray and not value.dtype.hasobject:
            self.bytes += value.nbytes + 2 * _BYTES_PER_ITEM
            return value.copy()
        if kind in IMMUTABLE:
            return value
        if kind is bytes:
            self.bytes += len(value)
            return value
        if depth >= MAX_NESTING - 1:
            return Unstorable(f"value nested more than {MAX_NESTING} levels deep")
        if kind is dict or isinstance(value, Mapping):
            self.bytes += _BYTES_PER_ITEM * len(value)
            members = {}
            for key, member in value.items():
                if type(member) in IMMUTABLE:
                    members[key] = member
                else:
                    members[key] = self.copy(member, depth + 1)
            return members
        if isinstance(value, list | tuple):
            fields = getattr(value, "_fields", None)
            if fields:
                return self.copy(dict(zip(fields, value, strict=True)), depth)
            self.bytes += _BYTES_PER_ITEM * len(value)
            if IMMUTABLE.issuperset(map(type, value)):
                items = list(value)
            else:
                items = [self.copy(item, depth + 1) for item in value]
            if isinstance(value, list):
                return items
            return tuple(items)
        simpler = _simplified(value)
        if type(simpler) is Unstorable:
            return simpler
        return self.copy(simpler, depth + 1)


def _simplified(value: object) -> object:
    if type(value) is Unstorable:
        return value
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            return value.tolist()
        return np.asarray(value)
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, bytearray):
        return bytes(value)
    for kind in (int, float, str, bytes):
        if isinstance(value, kind):
            return kind(value)  # type: ignore[arg-type]
    if is_tensor(value):
        try:
            return to_numpy(value)
        except (TypeError, ValueError, RuntimeError, AttributeError, BufferError):
            pass
    return Unstorable(type(value).__name__)
