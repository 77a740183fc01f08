"""What the clients share: asking again after trouble, and saying in one error what went wrong."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

from ...logs import logger_for
from ...storage.failures import pauses
from ...units import format_duration
from ...user_code.loading import HIDDEN
from ..policy import PolicyError
from .address import ServerAddress
from .wire import ProtocolMismatch

Result = TypeVar("Result")

GREETING_SECONDS = 10
RECONNECT_SECONDS = 30.0
_MOST_ATTEMPTS = 3

_log = logger_for(__name__)


class ServerRaised(Exception):
    """The server answered with an error, or not in time."""

    @classmethod
    def saying(cls, text: object, address: ServerAddress) -> ServerRaised:
        """Of a traceback, the last line says most."""
        lines = str(text).strip().splitlines() or [""]
        if address.api_key:
            lines[-1] = lines[-1].replace(address.api_key, HIDDEN)
        return cls(f"answered with the error {lines[-1]!r:.400}")


class ServerConnection(ABC):
    """A connection to a server that keeps no state, so that any request may be sent again."""

    def __init__(self, address: ServerAddress) -> None:
        self.address = address

    @abstractmethod
    def greet(self, seconds: float) -> None:
        """Connect, and see that the server speaks the protocol. Raises OSError if it is away."""

    @abstractmethod
    def close(self) -> None: ...

    def check(self) -> None:
        """Before any work. A server that is not there now is more likely mistyped than restarting."""
        try:
            self.greet(min(GREETING_SECONDS, self.address.timeout))
        except OSError as error:
            raise PolicyError(
                f"Cannot reach a policy server at {self.address}: {error}. Nothing was changed. Start the server, or "
                "correct the scheme, host and port."
            ) from error
        except (ProtocolMismatch, ServerRaised) as error:
            raise PolicyError(
                f"The server at {self.address} {error}. Nothing was changed. Check that it is {self.address.scheme}'s, "
                "on that port, and the key if it takes one."
            ) from error
        finally:
            self.close()

    def persist(self, request: Callable[[], Result]) -> Result:
        """The result of a request, which connects if it has to."""
        attempts, waits, away_since = 0, pauses(0.1, 2.0), None
        while True:
            try:
                return request()
            except ProtocolMismatch as error:
                raise PolicyError(f"The server at {self.address} {error}.") from error
            except ServerRaised as error:
                attempts += 1
                if attempts == _MOST_ATTEMPTS:
                    raise PolicyError(
                        f"The server at {self.address} {error}, at the last of {attempts} attempts. See its log, and "
                        "check the policy's `keys` and `timeout`."
                    ) from error
                _log.warning("The server at %s %s, and is asked again", self.address, error)
            except OSError as error:
                away_since = away_since or time.monotonic()
                if time.monotonic() - away_since >= RECONNECT_SECONDS:
                    raise PolicyError(
                        f"The server at {self.address} has been away for {format_duration(RECONNECT_SECONDS)}: "
                        f"{error}. Start it, and the same command does the rest."
                    ) from error
            self.close()
            time.sleep(next(waits))

    def silence(self, seconds: float) -> ServerRaised:
        return ServerRaised(f"did not answer within {format_duration(seconds)}")
