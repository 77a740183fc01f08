"""The three outcomes of a check."""

from ...operators.units import format_duration
from ..reports.checking import MachineCheck

_DOUBTFUL_SKEW_SECONDS = 10
_HARMFUL_SKEW_SECONDS = 600  # Stores refuse requests that are signed 15 minutes off.


def ok(check: str, found: str, value: float | None = None) -> MachineCheck:
    return {"check": check, "outcome": "ok", "message": found, "value": value}


def warning(check: str, message: str, value: float | None = None) -> MachineCheck:
    return {"check": check, "outcome": "warning", "message": message, "value": value}


def fault(check: str, message: str, value: float | None = None) -> MachineCheck:
    return {"check": check, "outcome": "fault", "message": message, "value": value}


def compare_clock(check: str, ahead: float, other: str) -> MachineCheck:
    """`ahead` is by how many seconds a machine's clock leads that of `other`."""
    if abs(ahead) < _DOUBTFUL_SKEW_SECONDS:
        return ok(check, f"within {_DOUBTFUL_SKEW_SECONDS} s of {other}", ahead)
    side = "ahead of"
    if ahead < 0:
        side = "behind"
    message = (
        f"The clock is {format_duration(abs(ahead))} {side} {other}. Time limits and signed requests depend on it: "
        "turn on time synchronisation (NTP)."
    )
    if abs(ahead) < _HARMFUL_SKEW_SECONDS:
        return warning(check, message, ahead)
    return fault(check, message, ahead)
