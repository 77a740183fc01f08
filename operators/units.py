"""Sizes, durations and text as people type and read them."""

import re
from numbers import Real

from .errors import UsageError

_BYTES = {"": 1} | {
    prefix + infix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for infix, base in (("", 1000), ("i", 1024))
}
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_QUANTITY = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*([a-z]*)\s*")
# Control characters, direction overrides and lone surrogates: text from data must not steer the terminal.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def parse_size(size: int | str) -> int:
    """Bytes in `4096`, `256MB` (powers of 1000) or `2MiB` (powers of 1024)."""
    match = _QUANTITY.fullmatch(str(size).lower())
    if match:
        number = float(match[1]) * _BYTES.get(match[2].removesuffix("b"), 0)
        if number >= 1:
            return int(number)
    raise UsageError(f"Expected a size above zero such as 256MB or 2MiB, found {size!r}.")


def parse_duration(duration: float | str) -> float:
    """Seconds in `90`, `30s`, `15m`, `2h`, `7d` or `1h30m`."""
    if isinstance(duration, Real) and float(duration) >= 0:
        return float(duration)
    text = str(duration).lower()
    terms = _QUANTITY.findall(text)
    if not terms or _QUANTITY.sub("", text) or any(unit not in _SECONDS for _, unit in terms):
        raise UsageError(f"Expected a duration such as 30s, 15m, 2h or 7d, found {duration!r}.")
    return sum(float(number) * _SECONDS[unit] for number, unit in terms)


def format_size(size: float) -> str:
    if size < 999.5:
        return f"{size:.0f} B"
    for unit in ("kB", "MB", "GB"):
        size /= 1000
        if size < 999.5:
            return f"{size:.3g} {unit}"
    return f"{size / 1000:,.1f} TB"


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {seconds} s"
    return f"{minutes // 60} h {minutes % 60} min"


def counted(number: int, noun: str) -> str:
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}s"


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
