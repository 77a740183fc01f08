"""A client of openpi's server: one observation a message over a WebSocket, and a chunk of actions in return."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from functools import partial
from typing import Any

from websockets.exceptions import ConnectionClosed, InvalidHandshake, InvalidStatus
from websockets.sync.client import ClientConnection, connect

from ...model.spaces import AnySpace
from ...model.subscripts import Subscript
from ..policy import PolicyError
from . import wire
from .address import ServerAddress
from .connection import ServerConnection, ServerRaised
from .key_map import INSTRUCTION, as_actions, columns_of, joined
from .wire import ProtocolMismatch


class OpenPiConnection(ServerConnection):
    _socket: ClientConnection | None = None

    def greet(self, seconds: float) -> None:
        address, headers = self.address, {}
        if address.api_key:
            headers["Authorization"] = f"Api-Key {address.api_key}"
        self._opened = contextlib.ExitStack()
        try:
            # The server cannot answer a ping while its model runs.
            self._socket = self._opened.enter_context(
                connect(
                    f"ws://{address.host}:{address.port}",
                    additional_headers=headers,
                    compression=None,
                    max_size=wire.MAX_MESSAGE_BYTES,
                    open_timeout=seconds,
                    close_timeout=1,
                    ping_interval=None,
                    proxy=None,
                )
            )
        except InvalidStatus as error:
            if error.response.status_code >= 500:  # From a proxy whose server is down.
                raise ConnectionError(f"HTTP status {error.response.status_code}") from None
            raise ProtocolMismatch(f"refused the WebSocket with HTTP status {error.response.status_code}") from None
        except (InvalidHandshake, ConnectionClosed) as error:
            raise ConnectionError(f"what answers there opens no WebSocket ({error})") from None
        self._receive(seconds)  # It speaks first, with its metadata.

    def infer(self, message: bytes) -> Mapping[str, Any]:
        if self._socket is None:
            self.greet(self.address.timeout)
        assert self._socket is not None
        with contextlib.suppress(ConnectionClosed):  # Receiving tells why.
            self._socket.send(message)
        return self._receive(self.address.timeout)

    def _receive(self, seconds: float) -> Mapping[str, Any]:
        assert self._socket is not None
        try:
            message = self._socket.recv(seconds)
        except TimeoutError:
            raise self.silence(seconds) from None
        except ConnectionClosed as error:
            raise ConnectionError("it closed the connection") from error
        if isinstance(message, str):
            raise ServerRaised.saying(message, self.address)
        reply = wire.unpack(message)
        if not isinstance(reply, dict):
            raise ProtocolMismatch(f"sent {reply!r:.80} where a map was due")
        return reply

    def close(self) -> None:
        if self._socket:
            self._opened.close()
        self._socket = None


class OpenPiPolicy:
    """Columns that `keys` does not name are sent under their own names, and the instruction as `prompt`."""

    def __init__(self, address: ServerAddress, observation_space: AnySpace, action_space: AnySpace, steps: int) -> None:
        self.steps_at_once = steps
        self._connection, keys = OpenPiConnection(address), address.keys
        defaults = {name: name for name in columns_of(observation_space, "observation")} | {INSTRUCTION: "prompt"}
        if "observation" in defaults:
            defaults["observation"] = "observation/state"
            if len(observation_space.shape or ()) == 3:
                defaults["observation"] = "observation/image"
        self._inputs = {key: [Subscript(name)] for name, key in defaults.items() if name not in keys.named}
        self._inputs |= keys.inputs
        self._outputs = keys.outputs or {"action": [Subscript("actions")]}
        members = list(columns_of(action_space, "action"))
        if not keys.outputs and members != ["action"]:
            raise PolicyError(
                f"openpi sends one array, but the action has the columns {', '.join(members)}. Say in the policy's "
                f'`keys` which part each takes, as in {{"{members[0]}": "actions[:3]"}}.'
            )
        self._instructions: dict[int, str | None] = {}

    def reset(self, slots: list[int], seeds: list[int], tasks: list[dict[str, Any]]) -> None:
        self._instructions.update(zip(slots, (task["instruction"] for task in tasks), strict=True))

    def act(self, observations: Any, slots: list[int]) -> list[Any]:
        columns, chunks = columns_of(observations, "observation"), []
        for row, slot in enumerate(slots):
            values = {name: column[row] for name, column in columns.items()} | {INSTRUCTION: self._instructions[slot]}
            inputs = {key: joined(parts, values, 0) for key, parts in self._inputs.items()}
            message = wire.pack({key: value for key, value in inputs.items() if value is not None}, wire.as_openpi)
            chunks.append(self._connection.persist(partial(self._chunk, message)))
        return chunks

    def _chunk(self, message: bytes) -> Any:
        reply = self._connection.infer(message)
        arrays = {part.name: wire.numbers_in(reply, part.name) for parts in self._outputs.values() for part in parts}
        return as_actions(self._outputs, arrays, 1)

    def close(self) -> None:
        self._connection.close()
