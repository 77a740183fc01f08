"""A job's counters, which Ray exports to Prometheus as `ray_rollmill_NAME_total`, labelled `command`."""

from collections import Counter
from typing import Any

_DESCRIPTIONS = {
    "episodes": "Episodes handled.",
    "pieces": "Pieces of work finished.",
    "bytes": "Bytes that workers wrote to storage.",
    "retries": "Pieces started again, because their worker was lost or slow.",
    "storage_retries": "Requests that workers repeated, because the store throttled or did not answer.",
    "failures": "Episodes set aside, and jobs that ended with an error.",
}


class Metrics:
    def __init__(self, job: str) -> None:
        self.totals: Counter[str] = Counter()
        self._job = job
        self._exported: Counter[str] = Counter()
        self._counters: dict[str, Any] = {}

    def add(self, **amounts: int) -> None:
        self.totals.update(amounts)

    def export(self) -> None:
        """Hand Ray what is new. Only while connected to it."""
        from ray.util import metrics

        for name, amount in (self.totals - self._exported).items():
            if name not in self._counters:
                self._counters[name] = metrics.Counter(f"rollmill_{name}", _DESCRIPTIONS[name], ("command",))
            self._counters[name].inc(amount, {"command": self._job})
        self._exported = self.totals.copy()
