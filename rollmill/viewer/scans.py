"""Lint's scans, and what their findings still say about a later snapshot."""

from __future__ import annotations

import contextlib
import json
import threading
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..operators.corpus.index import history
from ..operators.corpus.index.index import Index
from ..operators.corpus.reading.selection import Selection
from ..operators.errors import ExpiredError, NotFoundError, RollmillError, describe
from ..operators.lint.finding import Finding, choose_rules, live_findings, load_findings
from ..operators.options import Place
from ..operators.storage import Location
from ..pipelines.lint import lint_selection
from ..pipelines.runtime import RunOptions
from .view import View


class ScanResult:
    """One scan's findings, and the episodes as it saw them."""

    def __init__(self, findings: list[Finding], selection: Selection, scanned: int) -> None:
        self.findings = findings
        self.names = selection.table().select(["id", "dataset"])
        self.stamps = _stamps(selection)
        self.left_out = max(0, len(selection) - scanned)  # A report does not say which.

    @classmethod
    def load(cls, file: Place, view: View) -> ScanResult:
        store, selection = view.index.store.sharing_caches(), view.selection
        findings = load_findings(file, store.root)
        report = json.loads(Location.parse(file, store.root.options).read())
        with contextlib.suppress(ExpiredError, NotFoundError):  # Without its snapshot, only the ids are known.
            selection = Selection.all(Index(store, history.resolve(store, report.get("version"))))
        return cls(findings, selection, report.get("episodes", len(selection)))


class CurrentFindings:
    """The findings about steps that have not changed since a scan, under today's names."""

    def __init__(self, result: ScanResult, view: View) -> None:
        matches = (pc.index_in(old, new) for old, new in zip(result.stamps, _stamps(view.selection), strict=True))
        places = pc.coalesce(*matches)
        before = result.names.filter(places.is_valid())
        now = view.table.select(["id", "dataset"]).take(places.drop_null())
        self._scanned, self._is_partial = now["id"], result.left_out > 0
        self.unscanned = min(len(view.selection), len(view.selection) - len(now) + result.left_out)

        datasets = _renamed(before["dataset"], now["dataset"], {finding.dataset for finding in result.findings})
        named = {id for finding in result.findings for id in (finding.episode, finding.original)}
        ids = _renamed(before["id"], now["id"], named)
        self.all: list[Finding] = []
        self.by_episode: dict[str | None, list[Finding]] = defaultdict(list)
        for finding in live_findings(result.findings, before):
            if finding.dataset not in datasets:
                continue
            original = ids.get(finding.original)
            message = finding.message
            if original and finding.original:
                message = message.replace(finding.original, original)
            dataset, episode = datasets[finding.dataset], ids.get(finding.episode)
            self.all.append(replace(finding, dataset=dataset, episode=episode, original=original, message=message))
            self.by_episode[episode].append(self.all[-1])

    def covers(self, id: str) -> bool:
        return id in self.by_episode or (not self._is_partial and pc.index(self._scanned, id).as_py() >= 0)


def _renamed(before: pa.ChunkedArray, now: pa.ChunkedArray, names: set[str | None]) -> dict[str | None, str]:
    wanted = list(names)
    found = now.take(pc.index_in(pa.array(wanted, pa.string()), before.combine_chunks())).to_pylist()
    return {old: new for old, new in zip(wanted, found, strict=True) if new is not None}


def _stamps(selection: Selection) -> tuple[pa.Array, pa.Array]:
    """Two texts for each episode. Its steps are the same while either is: a move keeps one, and a label the other."""
    rows = selection.rows()
    overlays = rows["overlays"].combine_chunks()
    offsets = np.cumsum([0, *pc.list_value_length(overlays).fill_null(0).to_numpy()], dtype=np.int32)
    added = pc.binary_join(pa.ListArray.from_arrays(offsets, overlays.flatten().field("shard").cast(pa.string())), " ")
    revision = rows["dataset"], rows["added_at"].cast(pa.int64()), rows["revision"], rows["key"]
    return _joined(*revision), _joined(rows["shard"], rows["slot"], added)


def _joined(*columns: pa.ChunkedArray) -> pa.Array:
    texts = (column.cast(pa.string()).fill_null("") for column in columns)
    return pc.binary_join_element_wise(*texts, " ").combine_chunks()


class ScanRunner:
    """Runs one scan at a time on a thread, and holds the last result."""

    def __init__(self, result: ScanResult | None) -> None:
        self._result = result
        self.is_running = False
        self.error: str | None = None
        self.done = self.total = 0
        self._is_cancelled = False
        self._lock = threading.Lock()

    def findings(self, view: View) -> CurrentFindings | None:
        result = self._result
        if result is None:
            return None
        return view.remember(result, lambda: CurrentFindings(result, view))

    def start(self, selection: Selection) -> None:
        with self._lock:
            if not self.is_running:
                self.is_running, self._is_cancelled, self.error = True, False, None
                self.done, self.total = 0, len(selection)
                threading.Thread(target=self._scan, args=(selection,), daemon=True).start()

    def cancel(self) -> None:
        self._is_cancelled = True

    def _scan(self, selection: Selection) -> None:
        try:
            report = lint_selection(selection, choose_rules(), RunOptions(workers=0, progress=False), self._advance)
            self._result = ScanResult(load_findings(report, selection.index.store.root), selection, report["episodes"])
        except Exception as error:
            if not self._is_cancelled:
                self.error = describe(error)
        self.is_running = False

    def _advance(self) -> None:
        if self._is_cancelled:
            raise RollmillError("The scan was cancelled.")
        self.done += 1
