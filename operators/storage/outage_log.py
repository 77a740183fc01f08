"""Logging failed attempts without letting a long outage flood the log."""

import logging
import math
import time

_LINES_AT_FIRST = 10
_SECONDS_BETWEEN_LINES = 60


class OutageLog:
    """Logs the first failures of an outage, and then one a minute with the number left out."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._failures = 0
        self._left_out = 0
        self._failed_at = -math.inf
        self._logged_at = -math.inf

    def failed(self, message: str) -> None:
        if not self._log.isEnabledFor(logging.INFO):
            return
        now = time.monotonic()
        if now - self._failed_at >= _SECONDS_BETWEEN_LINES:
            self._failures = 0
        self._failed_at = now
        self._failures += 1
        if self._failures > _LINES_AT_FIRST and now - self._logged_at < _SECONDS_BETWEEN_LINES:
            self._left_out += 1
            return
        if self._failures == _LINES_AT_FIRST:
            message += " (from here on, one such line a minute)"
        if self._left_out:
            message += f" ({self._left_out:,} more since the last line)"
        self._log.info("%s", message)
        self._logged_at = now
        self._left_out = 0

    def ended(self) -> None:
        """Say that an attempt has succeeded after a failure."""
        if self._left_out:
            self._log.info("An attempt has succeeded, after %s more failed ones.", f"{self._left_out:,}")
        self._failures = 0
        self._left_out = 0
