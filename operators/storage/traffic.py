"""A tally of this process's dealings with stores, for a job's metrics."""

from collections import Counter

_tally: Counter[str] = Counter()


def add(name: str, amount: int = 1) -> None:
    _tally[name] += amount


def take() -> Counter[str]:
    """What was added since the last call."""
    return Counter({name: _tally.pop(name) for name in list(_tally)})
