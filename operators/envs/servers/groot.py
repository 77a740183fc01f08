"""A client of GR00T's server: batches of observations over ZeroMQ, in the keys that its configuration names."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import zmq
from zmq.utils.monitor import recv_monitor_message

from ...capture.vector_rows import row_of
from ...model.columns import Array
from ...model.spaces import AnySpace
from ...model.subscripts import Subscript
from ..policies.actions import unroll
from ..policy import PolicyError
from . import wire
from .address import ServerAddress
from .connection import ServerConnection, ServerRaised
from .key_map import INSTRUCTION, as_actions, columns_of, joined
from .wire import ProtocolMismatch

_HANDSHAKE_MILLISECONDS = 5000
_LONGEST_HISTORY = 1000


class GrootModality(NamedTuple):
    keys: list[str]
    offsets: list[int]  # Of the steps that the model sees, from the present one.


class GrootConnection(ServerConnection):
    _socket: Any = None

    def __init__(self, address: ServerAddress) -> None:
        super().__init__(address)
        self.modalities: dict[str, GrootModality] = {}
        self._pack_array: Callable[[Array], object] = wire.as_msgpack_numpy

    def greet(self, seconds: float) -> None:
        self._context: Any = zmq.Context()
        socket = self._socket = self._context.socket(zmq.REQ)
        socket.ipv6, socket.maxmsgsize = self.address.host.startswith("["), wire.MAX_MESSAGE_BYTES
        socket.handshake_ivl = socket.connect_timeout = _HANDSHAKE_MILLISECONDS
        # ZeroMQ itself would reconnect in silence, and leave a request unanswered for ever.
        self._monitor = socket.get_monitor_socket(zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_DISCONNECTED)
        try:
            socket.connect(f"tcp://{self.address.host}:{self.address.port}")
        except zmq.ZMQError as error:
            raise ConnectionError(str(error)) from None
        self._read_config(self._exchange({"endpoint": "get_modality_config"}, seconds))

    def _read_config(self, config: Any) -> None:
        try:
            self.modalities = {name: _modality(config[name]) for name in config}
            is_older = "__ModalityConfig_class__" in config["action"]
        except (TypeError, KeyError, ValueError):
            raise ProtocolMismatch(f"sent {config!r:.120} where GR00T's modality configuration was due") from None
        self._pack_array = wire.as_msgpack_numpy
        if is_older:  # The tag of the configuration changed together with the packing of arrays.
            self._pack_array = wire.as_npy

    def open(self) -> None:
        if self._socket is None:
            self.greet(self.address.timeout)

    def get_action(self, observation: Mapping[str, Any]) -> Mapping[str, Any]:
        self.open()
        request = {"endpoint": "get_action", "data": {"observation": observation, "options": None}}
        reply = self._exchange(request, self.address.timeout)
        if not (isinstance(reply, list) and reply and isinstance(reply[0], dict)):
            raise ProtocolMismatch(f"sent {reply!r:.80} where actions and their info were due")
        return reply[0]

    def _exchange(self, request: dict[str, Any], seconds: float) -> Any:
        if self.address.api_key:
            request["api_token"] = self.address.api_key
        try:
            self._socket.send(wire.pack(request, self._pack_array), zmq.DONTWAIT)
        except zmq.Again:
            raise ConnectionError("it closed the connection") from None
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._monitor, zmq.POLLIN)
        ready = dict(poller.poll(int(seconds * 1000)))
        if not ready:
            raise self.silence(seconds)
        if self._socket not in ready:
            if recv_monitor_message(self._monitor)["event"] == zmq.EVENT_DISCONNECTED:
                raise ConnectionError("what answers there speaks no ZeroMQ, or closed the connection")
            raise ConnectionError("nothing answers there")
        reply = wire.unpack(self._socket.recv_multipart()[0])
        if isinstance(reply, dict) and "error" in reply:
            raise ServerRaised.saying(reply["error"], self.address)
        return reply

    def close(self) -> None:
        if self._socket is not None:
            self._socket.disable_monitor()
            self._context.destroy(linger=0)
        self._socket = None


def _modality(tagged: Any) -> GrootModality:
    config = tagged["as_json"]
    if isinstance(config, str):
        config = json.loads(config)
    offsets = [int(offset) for offset in config["delta_indices"]]
    if min(offsets) < -_LONGEST_HISTORY:
        raise ValueError("too long a history")
    return GrootModality([str(key) for key in config["modality_keys"]], offsets)


class GrootPolicy:
    """A key that `keys` does not give takes the column whose name ends as it does, or else the only one of its kind.

    A model that sees earlier steps needs every observation, so its chunks are held here and handed out step by step.
    """

    def __init__(self, address: ServerAddress, observation_space: AnySpace, action_space: AnySpace, steps: int) -> None:
        self._connection, self._action_space, self._steps = GrootConnection(address), action_space, steps
        self._connection.persist(self._connection.open)
        self._modalities = dict(self._connection.modalities)
        self._outputs = _outputs(address, self._modalities.pop("action").keys, action_space)
        self._inputs = _inputs(address, self._modalities, observation_space)
        self._history = 1 - min([0, *(min(modality.offsets) for modality in self._modalities.values())])
        self.steps_at_once = steps
        if self._history > 1:
            self.steps_at_once = 1
        self._instructions: dict[int, str | None] = {}
        self._seen: dict[int, deque[dict[str, Any]]] = {}
        self._planned: dict[int, list[Any]] = {}

    def reset(self, slots: list[int], seeds: list[int], tasks: list[dict[str, Any]]) -> None:
        for slot, task in zip(slots, tasks, strict=True):
            self._instructions[slot] = task["instruction"]
            self._seen[slot], self._planned[slot] = deque(maxlen=self._history), []

    def act(self, observations: Any, slots: list[int]) -> list[Any]:
        columns = columns_of(observations, "observation")
        for row, slot in enumerate(slots):
            values = {name: column[row] for name, column in columns.items()} | {INSTRUCTION: self._instructions[slot]}
            self._seen[slot].append({key: joined(parts, values, 0) for key, parts in self._inputs.items()})
        unplanned = [slot for slot in slots if not self._planned[slot]]
        if unplanned:
            chunks = self._connection.persist(partial(self._chunks, self._observation(unplanned), len(unplanned)))
            for row, slot in enumerate(unplanned):
                chunk = row_of(chunks, row, self._action_space)
                self._planned[slot] = list(unroll(chunk, self._action_space, self._steps))
        return [[self._planned[slot].pop(0) for _ in range(self.steps_at_once)] for slot in slots]

    def _observation(self, slots: list[int]) -> dict[str, dict[str, Any]]:
        observation: dict[str, dict[str, Any]] = {kind: {} for kind in self._modalities}
        for kind, modality in self._modalities.items():
            for key in modality.keys:
                rows = [[self._earlier(slot, step)[f"{kind}.{key}"] for step in modality.offsets] for slot in slots]
                observation[kind][key] = _as_modality(kind, key, rows)
        return observation

    def _earlier(self, slot: int, offset: int) -> dict[str, Any]:
        """Before an episode's start, its first observation stands in."""
        seen = self._seen[slot]
        return seen[max(0, len(seen) - 1 + min(0, offset))]

    def _chunks(self, observation: Mapping[str, Any], rows: int) -> Any:
        reply = self._connection.get_action(observation)
        arrays = {part.name: wire.numbers_in(reply, part.name) for parts in self._outputs.values() for part in parts}
        shapes = {name: array.shape for name, array in arrays.items()}
        if {shape[:1] for shape in shapes.values()} != {(rows,)} or len({shape[:2] for shape in shapes.values()}) > 1:
            raise ProtocolMismatch(f"sent actions of the shapes {shapes}, where ({rows}, horizon, width) was due")
        return as_actions(self._outputs, arrays, 2)

    def close(self) -> None:
        self._connection.close()


def _as_modality(kind: str, key: str, rows: list[list[Any]]) -> Any:
    if kind == "language":
        if any(text is None for row in rows for text in row):
            raise PolicyError(f"GR00T's server needs text for {key!r}. Give --instruction, or one in each task.")
        return rows
    if kind == "video":
        return np.array(rows)
    return np.array(rows, np.float32).reshape(len(rows), len(rows[0]), -1)


def _inputs(
    address: ServerAddress, modalities: Mapping[str, GrootModality], space: AnySpace
) -> dict[str, list[Subscript]]:
    """Our columns for each of the server's keys, as `video.NAME`."""
    columns, given = columns_of(space, "observation"), address.keys.inputs
    wanted = [f"{kind}.{key}" for kind, modality in modalities.items() for key in modality.keys]
    for key in given.keys() - set(wanted):
        raise PolicyError(f"The policy's `keys` has {key!r}, but the server at {address} takes {', '.join(wanted)}.")
    inputs = dict(given)
    for name in wanted:
        kind, _, key = name.partition(".")
        if name in given:
            continue
        found = [INSTRUCTION]
        if kind != "language":
            of_kind = [each for each in columns if (len(columns[each].shape or ()) == 3) == (kind == "video")]
            found = [each for each in of_kind if each.rpartition("/")[2] == key]
            if not found and len(modalities[kind].keys) == 1:
                found = [each for each in of_kind if each not in address.keys.named]
        if len(found) != 1:
            raise PolicyError(
                f"The server at {address} takes {name!r}, and the columns are {', '.join(columns)}. Say which is "
                f'meant: --policy-kwargs \'{{"keys": {{"COLUMN": "{name}"}}}}\'.'
            )
        inputs[name] = [Subscript(found[0])]
    return inputs


def _outputs(address: ServerAddress, keys: list[str], space: AnySpace) -> dict[str, list[Subscript]]:
    """The server's keys for each column of the action. One array takes them all, in the configuration's order."""
    outputs = {}
    for name in columns_of(space, "action"):
        parts = address.keys.outputs.get(name, [Subscript(name.rpartition("/")[2])])
        if name == "action" and not address.keys.outputs:
            parts = list(map(Subscript, keys))
        outputs[name] = [Subscript(part.name.removeprefix("action."), part.ranges) for part in parts]
        if not all(part.name in keys for part in outputs[name]):
            raise PolicyError(
                f"The server at {address} sends the actions {', '.join(keys)}. Say in the policy's `keys` which "
                f'{name!r} takes, as in {{"{name}": "action.{keys[0]}"}}.'
            )
    return outputs
