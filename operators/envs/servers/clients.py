"""The client for each scheme, loaded once it is needed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..policies.recipe import Spaces
from .address import ServerAddress


@dataclass(frozen=True)
class ServerClients:
    """Makes connections and policies for one server."""

    address: ServerAddress

    def _classes(self) -> tuple[Any, Any]:
        if self.address.scheme == "openpi":
            from .openpi import OpenPiConnection, OpenPiPolicy

            return OpenPiConnection, OpenPiPolicy
        from .groot import GrootConnection, GrootPolicy

        return GrootConnection, GrootPolicy

    def check(self) -> None:
        connection, _ = self._classes()
        connection(self.address).check()

    def policy(self, spaces: Spaces, execute_steps: int) -> Any:
        self.address.keys.check(*spaces)
        _, policy = self._classes()
        return policy(self.address, *spaces, execute_steps)
