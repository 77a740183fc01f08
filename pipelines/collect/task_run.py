"""One task's part of a run, on the driver: which episodes it still needs, and its dataset."""

from __future__ import annotations

import socket
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...operators.corpus.commits.draft import Draft
from ...operators.corpus.index import code_settings
from ...operators.corpus.index.datasets import DatasetEntry, DatasetRecord
from ...operators.corpus.index.index import Index, is_unsettled
from ...operators.corpus.index.schemas import live
from ...operators.corpus.writing.append import KNOWN, append
from ...operators.corpus.writing.batch import Batch
from ...operators.corpus.writing.replacement import curation_of
from .backlog import numbered, unsettled_ranges
from .budget import Budget
from .recipe import CollectRecipe

OPERATION = "collect"


@dataclass(frozen=True)
class Played:
    """A piece's episodes, with the reasons of those that failed."""

    batch: Batch
    failures: dict[int, str]
    trace: str | None = None

    def below(self, limit: int) -> Played:
        rows = self.batch.rows.filter(pc.less(self.batch.rows["position"], limit))
        if len(rows) == len(self.batch.rows):
            return self
        used = set(pc.unique(rows["shard"]).to_pylist())
        batch = replace(self.batch, rows=rows, shards=[shard for shard in self.batch.shards if shard.id in used])
        return Played(batch, {number: why for number, why in self.failures.items() if number < limit}, self.trace)


class TaskRun:
    """Holds a task's episodes until its budget is known to want them, and adds them to drafts.

    An overwrite replaces the dataset in the commit of its first kept episode, so one that has none changes nothing.
    """

    def __init__(
        self, recipe: CollectRecipe, budget: Budget, index: Index | None, dataset: DatasetEntry | None, overwrite: bool
    ) -> None:
        self.recipe, self.budget, self.dataset = recipe, budget, dataset
        self.description: dict[str, Any] = {}
        self.outcomes: Counter[str] = Counter()  # As the commits decided them.
        self.lost: Counter[str] = Counter()  # The curation that went with an overwritten dataset.
        self.warnings: dict[str, str] = {}
        self.waiting: list[Batch] = []  # For the next commit.
        self.accepted = self.failures = 0
        self.status: str | None = None  # As it was last committed.
        self.lets_code_change = False
        self._overwrite = overwrite
        self._undecided: list[Played] = []
        self._has_claimed = self._is_described = False  # Not described while only crashes have been committed.
        self._started = time.time()
        self._end = self._count_stored(index)  # Of the numbers that are stored or planned.
        self.planned = list(unsettled_ranges(self.ledger(index), self._end))

    def ledger(self, index: Index | None) -> Iterable[pa.Table]:
        if index is None or self.dataset is None:
            return ()
        return index.ledger(self.dataset.id)

    def _count_stored(self, index: Index | None) -> int:
        budget, end = self.budget, 0
        if budget.is_fixed:
            return budget.limit
        for rows in self.ledger(index):
            rows = numbered(rows, budget.limit)
            budget.add(rows.filter(pc.invert(is_unsettled(rows))))
            if len(rows):
                end = rows["position"][-1].as_py() + 1
        return min(budget.limit, max(end, budget.estimate()))

    @property
    def episodes(self) -> int:
        """How many it is to have: an estimate, until a budget of steps or kept episodes is reached."""
        return min(self._end, self.budget.limit)

    @property
    def todo(self) -> int:
        """How many of them this run was to play."""
        return sum(len(range(numbers.start, min(numbers.stop, self.episodes))) for numbers in self.planned)

    def plan_more(self, at_least: int) -> range:
        """The further numbers that the budget now seems to need. If there are any, enough to fill the workers."""
        estimate = self.budget.estimate()
        if estimate <= self._end:
            return range(0)
        return self.plan_up_to(max(estimate, self._end + at_least))

    def plan_up_to(self, end: int) -> range:
        numbers = range(self._end, min(end, self.budget.limit))
        if numbers:
            self._end = numbers.stop
            self.planned.append(numbers)
        return numbers

    def take(self, played: Played) -> list[Played]:
        """Count a piece's episodes, and accept those that the budget is now known to want."""
        if len(played.batch.rows):
            self.budget.add(played.batch.rows)
            self._undecided.append(played)
        decided, undecided = self.budget.decided(), self._undecided
        # A batch goes whole, since its shards can be committed only once.
        self._undecided = [each for each in undecided if pc.max(each.batch.rows["position"]).as_py() >= decided]
        held = set(map(id, self._undecided))
        return self._accept([each for each in undecided if id(each) not in held])

    def take_rest(self) -> None:
        """When a run stops early, accept what is known to be wanted. The next run plays the others again."""
        undecided, self._undecided = self._undecided, []
        self._accept([each.below(self.budget.decided()) for each in undecided])

    def _accept(self, pieces: list[Played]) -> list[Played]:
        pieces = [each.below(self.budget.limit) for each in pieces]
        for each in pieces:
            if len(each.batch.rows):
                self.waiting.append(each.batch)
            self.accepted += len(each.batch.rows)
            self.failures += len(each.failures)
        return pieces

    def holds_back(self, index: Index) -> bool:
        if not self._overwrite or self._has_claimed or any(len(live(batch.rows)) for batch in self.waiting):
            return False
        return index.dataset_named(self.recipe.name) is not None

    def add_to(self, draft: Draft, batches: list[Batch], status: str) -> tuple[DatasetEntry, Counter[str]]:
        """Returns what `note_commit` needs, once the draft has landed."""
        if self.dataset and self._is_described:
            dataset = draft.still_there(self.dataset)
        else:
            dataset = self._claim(draft)
        settled = self.outcomes.copy()
        if batches:
            settled += append(draft, dataset, batches)
        seconds = time.time() - self._started
        progress = {
            "job": OPERATION,
            "status": status,
            "episodes": self.episodes,
            "host": socket.gethostname(),
            "started_at": self._started,
            "updated_at": self._started + seconds,
            "rate": (settled.total() - settled[KNOWN]) / seconds,
        }
        if self.lets_code_change:
            progress[code_settings.FAILED] = True
        draft.put_runs({dataset.id: progress})
        return dataset, settled

    def note_commit(self, dataset: DatasetEntry, outcomes: Counter[str], status: str) -> None:
        self.dataset, self.outcomes, self.status = dataset, outcomes, status
        self._has_claimed, self._is_described = True, bool(self.description)

    def _claim(self, draft: Draft) -> DatasetEntry:
        recipe, metadata = self.recipe, dict(self.description)
        metadata |= recipe.layout.roles.as_metadata()
        if recipe.policy.checkpoint:
            metadata["checkpoint"] = str(recipe.policy.checkpoint.location)
        overwrite = self._overwrite and not self._has_claimed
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
