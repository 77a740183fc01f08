"""What the server keeps between requests: the snapshot, what was worked out from it, and lint's findings."""

from __future__ import annotations

import threading
from typing import Any

from ..operators.corpus.index import history
from ..operators.corpus.reading.selection import Selection
from ..operators.errors import UsageError
from ..operators.options import Place, StorageOptions
from .scans import ScanResult, ScanRunner
from .view import View


class Query(dict[str, Any]):
    """A request's parameters."""

    def text(self, name: str, default: str | None = None) -> str:
        value = self.get(name, default)
        if not isinstance(value, str):
            raise UsageError(f"Expected text for {name!r}, found {value!r:.80}.")
        return value

    def number(self, name: str, default: int | None = None) -> int:
        text = str(self.get(name, default))
        if not (text.isdecimal() and len(text) < 16):
            raise UsageError(f"Expected a whole number for {name!r}, found {text!r:.80}.")
        return int(text)


class ViewerSession:
    """What all requests to one viewer share."""

    def __init__(self, url: Place, editable: bool, findings: Place | None, options: StorageOptions | None) -> None:
        if editable:
            history.store_for_writing(url, options)  # Refuses a snapshot.
        self.url, self.options, self.editable = url, options, editable
        self.is_pinned = history.parse_address(url, options)[1] is not None
        self.view = View(Selection.open(url, options=options).index)
        result = None
        if findings is not None:
            result = ScanResult.load(findings, self.view)
        self.scanner = ScanRunner(result)
        self.edit_lock = threading.Lock()
        self._lock = threading.Lock()

    def latest(self) -> View:
        """The newest snapshot, unless the address names one. Pages ask for it, and frames keep to `view`."""
        with self._lock:
            if not self.view.is_still_stored():
                self.view = View(Selection.open(self.url, options=self.options).index)
            elif not self.is_pinned:
                self.view = self.view.newest()
            return self.view
