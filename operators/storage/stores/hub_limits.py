"""Keeping within the Hub's rate limits, which all the workers of a job share."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Mapping

from .. import waits

_LONGEST_WAIT_SECONDS = 600  # The Hub counts in five minutes.
_RESERVE = 0.05  # Of a quota, for the requests that other workers have under way.


class RateLimit:
    """One quota. Each reply says what is left of it for everyone, so workers need not talk to each other."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._left: int | None = None
        self._renews_at = 0.0

    def take(self) -> None:
        """Wait until another request may be made."""
        while True:
            with self._lock:
                seconds = self.seconds_to_wait()
                if not seconds:
                    if self._left:
                        self._left -= 1
                    return
            time.sleep(seconds)

    def seconds_to_wait(self) -> float:
        """If there are any, the user is told."""
        seconds = self._renews_at - time.monotonic()
        if self._left != 0 or seconds <= 0:
            return 0
        waits.begin("the Hub's rate limit", seconds)
        return seconds

    def note(self, headers: Mapping[str, str], *, is_refusal: bool) -> bool:
        """Take in a reply. Returns whether it said when the quota renews."""
        state = _numbers(headers.get("RateLimit", ""))
        if is_refusal and headers.get("Retry-After", "").isdigit():
            state = {"t": int(headers["Retry-After"])}
        if "t" not in state:
            return False
        reserve = int(_RESERVE * _numbers(headers.get("RateLimit-Policy", "")).get("q", 0))
        left = max(0, state.get("r", 0) - reserve)
        if is_refusal:
            left = 0
        with self._lock:
            now = time.monotonic()
            if self._left is not None and now < self._renews_at:
                left = min(left, self._left)  # Replies arrive in any order.
            if is_refusal or now >= self._renews_at:
                self._renews_at = now + min(max(state["t"], 1), _LONGEST_WAIT_SECONDS)
            self._left = left
        return True


def _numbers(header: str) -> dict[str, int]:
    """From `"resolvers";r=2990;t=120`."""
    return {name: int(value) for name, value in re.findall(r";\s*(\w)=(\d{1,12})", header)}
