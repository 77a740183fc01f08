"""Messages in msgpack, with the three ways in which servers pack arrays. Nothing is ever unpickled."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping
from typing import Any

import msgpack  # type: ignore[import-untyped]
import numpy as np

from ...model.columns import Array

MAX_MESSAGE_BYTES = 256 * 2**20


class ProtocolMismatch(Exception):
    """A message is not what the protocol says. Its text completes "The server …"."""


def pack(message: object, pack_array: Callable[[Array], object]) -> bytes:
    def default(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return pack_array(value)
        raise TypeError(f"a server cannot be sent {value!r:.80}; leave its column out with `keys`")

    packed: bytes = msgpack.packb(message, default=default)
    return packed


def as_openpi(array: Array) -> object:
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def as_msgpack_numpy(array: Array) -> object:
    return {b"nd": True, b"type": array.dtype.str, b"kind": b"", b"shape": array.shape, b"data": array.tobytes()}


def as_npy(array: Array) -> object:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return {"__ndarray_class__": True, "as_npy": file.getvalue()}


def unpack(message: bytes) -> Any:
    """Plain values, with every key as text. Arrays stay packed until `numbers_in` is asked for one."""
    try:
        return msgpack.unpackb(message, object_hook=_with_text_keys, strict_map_key=False)
    except (ValueError, TypeError, msgpack.UnpackException):
        raise ProtocolMismatch(f"sent {message[:40]!r}, which is not msgpack") from None


def _with_text_keys(members: dict[Any, Any]) -> dict[Any, Any]:
    return {key.decode() if isinstance(key, bytes) else key: value for key, value in members.items()}


def numbers_in(reply: Mapping[str, Any], key: str) -> Array:
    """The array of numbers that a reply has under `key`."""
    if key not in reply:
        raise ProtocolMismatch(f"sent no {key!r}, but {list(reply)!r:.200}. Name the action's keys in `keys`")
    try:
        array = _array(reply[key])
    except (ValueError, TypeError, KeyError, EOFError, MemoryError, SyntaxError) as error:
        raise ProtocolMismatch(f"sent {key!r} as no array of numbers ({error!s:.120})") from None
    if array.dtype.kind not in "biuf":
        raise ProtocolMismatch(f"sent {key!r} as no array of numbers, but as {array.dtype}")
    return array


def _array(packed: Any) -> Array:
    if not isinstance(packed, dict):
        return np.asarray(packed)
    if "as_npy" in packed:
        return np.lib.format.read_array(io.BytesIO(packed["as_npy"]), allow_pickle=False)
    if packed.get("kind") == b"O":
        raise ValueError("it is pickled")
    return np.frombuffer(packed["data"], np.dtype(packed.get("dtype") or packed["type"])).reshape(packed["shape"])
