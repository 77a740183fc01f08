"""What the server keeps between requests: the snapshot, what was worked out from it, and lint's findings."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import pyarrow as pa
from cachetools import LRUCache

from ..operators.corpus.index import history
from ..operators.corpus.index.index import Index
from ..operators.corpus.reading.selection import Selection
from ..operators.errors import UsageError, describe
from ..operators.lint.finding import Finding, choose_rules, load_findings
from ..operators.options import Place, StorageOptions
from ..pipelines.lint import lint_selection
from ..pipelines.runtime import RunOptions

T = TypeVar("T")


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


class View:
    """One snapshot, with the few results that are slow to work out from a large index."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self.selection = Selection.all(index)
        self._lock = threading.RLock()
        self._results: LRUCache[Hashable, Any] = LRUCache(12)

    def remember(self, key: Hashable, compute: Callable[[], T]) -> T:
        with self._lock:
            if key not in self._results:
                self._results[key] = compute()
            result: T = self._results[key]
            return result

    @property
    def table(self) -> pa.Table:
        return self.remember("table", self.selection.table)


class LintFindings:
    """One scan's findings, also by episode."""

    def __init__(self, findings: list[Finding]) -> None:
        self.all = findings
        self.by_episode: dict[str, list[Finding]] = defaultdict(list)
        for finding in findings:
            if finding.episode:
                self.by_episode[finding.episode].append(finding)


class ViewerSession:
    """What all requests to one viewer share."""

    def __init__(self, url: Place, editable: bool, findings: Place | None, options: StorageOptions | None) -> None:
        if editable:
            history.store_for_writing(url, options)  # Refuses a snapshot.
        self.url, self.options, self.editable = url, options, editable
        self.is_pinned = history.parse_address(url, options)[1] is not None
        self.view = View(Selection.open(url, options=options).index)
        self._root = self.view.index.store.root
        self.findings: LintFindings | None = None
        if findings is not None:
            self.findings = LintFindings(load_findings(findings, self._root))
        self.is_linting = False
        self.lint_error: str | None = None
        self.edit_lock = threading.Lock()
        self._lock = threading.Lock()

    def latest(self) -> View:
        """The newest snapshot, unless the address names one. Pages ask for it, and frames keep to `view`."""
        if self.is_pinned:
            return self.view
        with self._lock:
            index = self.view.index
            snapshot = history.latest(index.store, index.snapshot)
            if snapshot is not index.snapshot:
                self.view = View(Index(history.pin(index.store, snapshot.version), snapshot))
            return self.view

    def start_lint(self) -> dict[str, object]:
        selection = self.latest().selection

        def scan() -> None:
            try:
                report = lint_selection(selection, choose_rules(), RunOptions(workers=0, progress=False))
                self.findings = LintFindings(load_findings(report, self._root))
            except Exception as error:
                self.lint_error = describe(error)
            self.is_linting = False

        with self._lock:
            if not self.is_linting:
                self.is_linting, self.lint_error = True, None
                threading.Thread(target=scan, daemon=True).start()
        return {}
