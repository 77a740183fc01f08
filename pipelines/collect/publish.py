"""The driver's side of a run: taking outcomes, holding the failure budget, and committing."""

from __future__ import annotations

import socket
import time
from collections import Counter
from typing import Any

from ...operators.corpus.commits.chain import Chain
from ...operators.corpus.commits.draft import Draft
from ...operators.corpus.index.datasets import DatasetEntry, DatasetRecord
from ...operators.corpus.index.schemas import EPISODES, FAILED, live
from ...operators.corpus.writing.append import KNOWN, append
from ...operators.corpus.writing.batch import Batch
from ...operators.corpus.writing.replacement import curation_of
from ...operators.envs.seeds import Seeds
from ...operators.errors import UserCodeError
from ...operators.logs import logger_for
from ...operators.units import counted
from ..runtime import status_of
from .backlog import Backlog
from .piece import CollectOutcome, CollectPiece
from .recipe import CollectRecipe

_OPERATION = "collect"
_MAX_REASON_LENGTH = 500

_log = logger_for(__name__)


class CollectPublisher:
    """Commits the episodes that workers have played.

    An overwrite replaces the dataset in the commit of its first kept episode, so one that has none changes nothing.
    """

    def __init__(
        self,
        chain: Chain,
        recipe: CollectRecipe,
        backlog: Backlog,
        *,
        episodes: int,
        max_failures: int,
        overwrite: bool,
    ) -> None:
        self.outcomes: Counter[str] = Counter()  # As the commits decided them.
        self.warnings: dict[str, str] = {}
        self.dataset: DatasetEntry | None = None
        self.lost: Counter[str] = Counter()  # The curation that went with an overwritten dataset.
        self.received = 0
        self._chain, self._recipe, self._backlog = chain, recipe, backlog
        self._episodes, self._max_failures, self._overwrite = episodes, max_failures, overwrite
        self._todo = backlog.size
        self._failures = 0
        self._waiting: list[Batch] = []
        self._description: dict[str, Any] = {}
        self._is_described = False  # Not while only crashes have been committed.
        self._started = time.time()
        self._last_status: str | None = None
        backlog.failures_allowed = max_failures

    def receive(self, piece: CollectPiece, outcome: CollectOutcome) -> int:
        rows = outcome.batch.rows
        self._backlog.note(piece, rows["position"].to_numpy(), outcome.seconds)
        self._description = outcome.description
        self.warnings |= outcome.warnings
        self._take(outcome.batch, outcome.failures, outcome.trace)
        return len(rows)

    def take_back(self, piece: CollectPiece, why: str) -> None:
        """Narrow down a piece that keeps killing its worker, until one episode is to blame."""
        if len(piece.numbers) > 1 or not piece.is_suspect:
            self._backlog.split(piece)
            return
        number = piece.numbers[0]
        reason = f"Its worker crashed, or hung past --step-timeout, four times ({why})"
        row = {"key": str(number), "position": number, "state": FAILED, "reason": reason, "seed": self._seed(number)}
        self._take(Batch(EPISODES.rows([row]), [], {}), {number: reason}, None)

    def _seed(self, number: int) -> int:
        return Seeds(self._recipe.seed, "environment")[number]

    def _take(self, batch: Batch, failures: dict[int, str], trace: str | None) -> None:
        if len(batch.rows):
            self._waiting.append(batch)
        self.received += len(batch.rows)
        for number, reason in failures.items():
            _log.warning("Episode %d of %r failed: %s", number, self._recipe.name, reason[:_MAX_REASON_LENGTH])
        self._failures += len(failures)
        self._backlog.failures_allowed = self._max_failures - self._failures
        if not failures or self._failures <= self._max_failures:
            return
        number, reason = next(iter(failures.items()))
        budget = ""
        if self._max_failures:
            budget = f" That makes {counted(self._failures, 'failure')}, and {self._max_failures} allowed."
        error = UserCodeError(
            f"Episode {number} (seed {self._seed(number)}) of {self._recipe.name!r} failed. "
            f"{reason[:_MAX_REASON_LENGTH]}.{budget}\nWhat was finished is committed. "
            "Mend it and run again (--debug shows the traceback), or allow failed episodes with --max-failures N."
        )
        if trace:
            error.add_note(trace)
        raise error

    def commit(self) -> None:
        if not self._waiting or self._holds_back():
            return
        if self.received < self._todo:
            self._commit("running")
        else:
            self._commit(status_of(skipped=self._failures))

    def _holds_back(self) -> bool:
        if not self._overwrite or self.dataset or any(len(live(batch.rows)) for batch in self._waiting):
            return False
        return self._chain.index.dataset_named(self._recipe.name) is not None

    def give_up_overwrite(self) -> bool:
        """At the end, count the outcomes that were held back for want of an episode. Says whether there are any."""
        if not self._waiting or not self._holds_back():
            return False
        for batch in self._waiting:
            self.outcomes.update(batch.rows["state"].to_pylist())
        self.warnings["overwrite"] = "The overwrite had no episode to store, so the dataset is as it was."
        return True

    def end(self, status: str) -> None:
        if self._last_status not in (None, status):
            self._commit(status)

    def _commit(self, status: str) -> None:
        def add(draft: Draft) -> tuple[DatasetEntry, Counter[str]]:
            if self.dataset and self._is_described:
                dataset = draft.still_there(self.dataset)
            else:
                dataset = self._claim(draft)
            settled = self.outcomes.copy()
            if waiting:
                settled += append(draft, dataset, waiting)
            seconds = time.time() - self._started
            progress = {
                "job": _OPERATION,
                "status": status,
                "episodes": self._episodes,
                "host": socket.gethostname(),
                "started_at": self._started,
                "updated_at": self._started + seconds,
                "rate": (settled.total() - settled[KNOWN]) / seconds,
            }
            draft.put_runs({dataset.id: progress})
            return dataset, settled

        waiting, self._waiting = self._waiting, []
        self.dataset, self.outcomes = self._chain.commit(_OPERATION, add)
        self._last_status, self._is_described = status, bool(self._description)

    def _claim(self, draft: Draft) -> DatasetEntry:
        recipe, metadata = self._recipe, dict(self._description)
        metadata |= recipe.layout.roles.as_metadata()
        if recipe.checkpoint:
            metadata["checkpoint"] = str(recipe.checkpoint.location)
        overwrite = self._overwrite and self.dataset is None
        entry = draft.dataset_named(recipe.name)
        if entry and overwrite:
            self.lost = curation_of(draft, entry.id)
        elif entry and "versions" in metadata:
            before = entry.record(draft.store).metadata.get("versions")
            if before:
                self._warn_of_other_versions(before, metadata["versions"])
                metadata["versions"] = before
        entry = draft.claim_dataset(recipe.name, DatasetRecord(metadata, recipe.settings), overwrite=overwrite)
        draft.put_datasets([entry])
        return entry

    def _warn_of_other_versions(self, before: dict[str, str], now: dict[str, str]) -> None:
        changed = [f"{name} {before[name]} to {now[name]}" for name in now if before.get(name, now[name]) != now[name]]
        if changed:
            self.warnings["versions"] = f"Packages have changed since this run began: {', '.join(changed)}."
