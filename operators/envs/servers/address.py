"""Where a user's server is, and how to talk to it: `--policy SCHEME://HOST:PORT` and its `--policy-kwargs`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from ...errors import UsageError
from ...extras import require
from ...units import parse_duration
from .key_map import KeyMap

KEY_VARIABLE = "ROLLMILL_POLICY_KEY"
_PORTS = {"openpi": 8000, "gr00t": 5555}
_PACKAGES = {"openpi": "websockets", "gr00t": "zmq"}
_ARGUMENTS = ("keys", "api_key", "timeout")


def is_address(policy: object) -> bool:
    return isinstance(policy, str) and "://" in policy


@dataclass(frozen=True)
class ServerAddress:
    scheme: str
    host: str  # An IPv6 address is in brackets.
    port: int
    keys: KeyMap
    timeout: float  # For a reply. A model's first may take long, while it is compiled.
    api_key: str | None = field(repr=False)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}:{self.port}"

    @classmethod
    def parse(cls, url: str, arguments: Mapping[str, Any]) -> ServerAddress:
        scheme, host, port = _parts(url)
        require("msgpack", _PACKAGES[scheme], extra="serve", purpose=f"A policy at {scheme}://")
        for name in arguments:
            if name not in _ARGUMENTS:
                raise UsageError(
                    f"A policy at {scheme}:// takes the arguments {', '.join(_ARGUMENTS)}; found {name!r}."
                )
        api_key = str(arguments.get("api_key") or os.environ.get(KEY_VARIABLE, "")).strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise UsageError(f"Expected the policy's key to be one line of ASCII. Check api_key and {KEY_VARIABLE}.")
        timeout = parse_duration(arguments.get("timeout", "2m"))
        if not timeout:
            raise UsageError("Expected the policy's timeout to be more than 0, such as 2m.")
        return cls(scheme, host, port, KeyMap.parse(arguments.get("keys", {})), timeout, api_key or None)


def _parts(url: str) -> tuple[str, str, int]:
    # The URL is never shown, as it may hold a key.
    expected = "Expected --policy to be module:factory, openpi://HOST:PORT or gr00t://HOST:PORT"
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port
    except ValueError:
        raise UsageError(f"{expected}, found a URL with a malformed host or port.") from None
    if parts.scheme not in _PORTS:
        raise UsageError(f"{expected}, found a URL that begins with {parts.scheme!r:.20}.")
    if not host:
        raise UsageError(f"{expected}, found a URL without a host.")
    if "@" in parts.netloc or parts.path.strip("/") or parts.query or parts.fragment:
        raise UsageError(f"{expected}, with no login, path or query. A key goes in the variable {KEY_VARIABLE}.")
    if ":" in host:
        host = f"[{host}]"
    return parts.scheme, host, port or _PORTS[parts.scheme]
