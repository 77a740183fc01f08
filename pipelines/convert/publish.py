"""The driver's commits for a conversion."""

from __future__ import annotations

import contextlib
import time

from ...operators.corpus.commits.chain import Chain
from ...operators.corpus.commits.draft import Draft
from ...operators.corpus.files.store import CorpusFiles
from ...operators.corpus.index import code_settings
from ...operators.corpus.index.datasets import DatasetEntry, settings_conflict
from ...operators.corpus.index.schemas import SOURCE_PAIRS, STANDSTILL
from ...operators.corpus.writing.append import KNOWN
from ...operators.errors import RollmillError, SourceError
from ...operators.sources.blame import with_advice
from ...operators.storage.location import in_parallel
from .pairs import sync_pairs
from .piece import ConvertOutcome, ConvertPiece
from .receipt import Effect, Receipt
from .recipe import ConvertRecipe
from .survey import needs_overwrite
from .sync import Sync

_OPERATION = "convert"
_WORK_PER_LOOK = 10  # Commits are spaced so that checking the sources takes a tenth of the time at most.


def allow_mending(store: CorpusFiles, recipes: list[ConvertRecipe]) -> None:
    """Note that the user's code has failed, so that the next run may bring it mended."""

    def note(draft: Draft) -> None:
        for recipe in recipes:
            dataset = draft.dataset_named(recipe.name)
            if dataset is None or not code_settings.has_named_code(recipe.settings):
                continue
            run = draft.run(dataset.id) or {}
            is_its_code = settings_conflict(recipe.name, dataset.record(store).settings, recipe.settings) is None
            if is_its_code and code_settings.FAILED not in run:
                draft.put_runs({dataset.id: run | {code_settings.FAILED: True}})

    with contextlib.suppress(RollmillError):  # The code's own error is the one to show.
        Chain(store).commit(_OPERATION, note)


class ConvertPublisher:
    """Takes the tasks' outcomes, and commits those of all datasets together."""

    def __init__(self, chain: Chain, receipts: dict[str, Receipt], *, skip_errors: bool) -> None:
        self.error: SourceError | None = None  # That a commit found, and that is to end the job.
        self._chain, self._skip_errors = chain, skip_errors
        self._syncs = {name: Sync(each) for name, each in receipts.items() if not each.survey.is_left_out}
        self._receipts = list(receipts.values())
        self._next_look = 0.0

    def begin(self) -> None:
        """Enter every dataset, which fixes their order. One that is overwritten waits for its first new episode."""
        syncs = [sync for sync in self._syncs.values() if not (sync.awaits_start and sync.survey.episodes_before)]

        def claim(draft: Draft) -> list[DatasetEntry]:
            datasets = [sync.enter(draft) for sync in syncs]
            draft.put_datasets(datasets)
            return datasets

        for sync, dataset in zip(syncs, self._chain.commit(_OPERATION, claim), strict=True):
            sync.dataset, sync.awaits_start = dataset, False

    def receive(self, piece: ConvertPiece, outcome: ConvertOutcome) -> int:
        if piece.only_confirms and outcome.others:
            raise needs_overwrite(piece.recipe)
        sync = self._syncs[piece.recipe.name]
        sync.waiting.append(outcome)
        sync.receipt.note(outcome)
        if outcome.failures and not self._skip_errors:
            raise with_advice(next(iter(outcome.failures.values())))
        if self.error:
            raise self.error
        return len(outcome.keys)

    def commit_if_due(self) -> None:
        if time.monotonic() >= self._next_look:
            self.commit()

    def commit(self) -> None:
        syncs = [sync for sync in self._syncs.values() if sync.waiting and sync.can_land]
        if syncs:
            self._look_at_sources(syncs)
            self._land(syncs)

    def end(self) -> None:
        """After a complete pass, remove what may go and bring the pairs. Keep the receipt of each changed dataset."""
        unstarted = [sync for sync in self._syncs.values() if sync.awaits_start]
        for sync in unstarted:
            effect = sync.tally()
            if sync.survey.terms.prune and sync.receipt.is_complete(effect):
                sync.may_start_empty = True
                self._land([sync])
            else:
                sync.receipt.effect = effect
                sync.survey.account.warn("The overwrite had no episode to store, so the dataset is as it was.")
        syncs = [sync for sync in self._syncs.values() if sync.dataset and not sync.awaits_start]
        self._look_at_sources([sync for sync in syncs if sync.survey.vanished or sync.left_out])

        def close(draft: Draft) -> list[Effect]:
            effects, reports = [], {}
            for sync in syncs:
                before = draft.snapshot
                dataset = sync.present(draft)
                stored = draft.run(dataset.id)
                effect = sync.receipt.effect + sync.close(draft)
                known_marks = marks = (stored or {}).get(SOURCE_PAIRS, "")
                if sync.survey.pairs and not sync.receipt.remaining(effect):
                    members = self._members(sync)
                    pairs = sync_pairs(draft, dataset.id, sync.survey.pairs, members, marks, sync.survey.terms.prune)
                    effect.pairs_brought, effect.pairs_disputed, marks = pairs.brought, pairs.disputed, pairs.marks
                did_work = effect.outcomes.total() > effect.outcomes[KNOWN]
                found = sync.survey.recipe.found
                lacks_address = found.recorded_as and (stored or {}).get("source") != found.address
                if did_work or draft.snapshot != before or stored is None or lacks_address:
                    reports[dataset.id] = {**sync.receipt.to_plain(effect), SOURCE_PAIRS: marks}
                elif marks != known_marks:
                    reports[dataset.id] = stored | {SOURCE_PAIRS: marks}
                effects.append(effect)
            for sync, effect in zip(syncs, effects, strict=True):  # Now that all pairs are there.
                note, id = sync.standstill(draft, effect), sync.present(draft).id
                if note and self._has_all_partners(sync):
                    report = reports.get(id) or draft.run(id) or {}
                    if note != report.get(STANDSTILL):
                        reports[id] = report | {STANDSTILL: note}
            draft.put_runs(reports)
            return effects

        for sync, effect in zip(syncs, self._chain.commit(_OPERATION, close), strict=True):
            sync.receipt.effect = effect
        for sync in self._syncs.values():
            sync.receipt.log_departures()

    def _look_at_sources(self, syncs: list[Sync]) -> None:
        start, index = time.monotonic(), self._chain.index
        in_parallel(lambda sync: sync.look_at_source(index), syncs)
        self._next_look = start + _WORK_PER_LOOK * (time.monotonic() - start)

    def _land(self, syncs: list[Sync]) -> None:
        try:
            landings = self._chain.commit(_OPERATION, lambda draft: [sync.land(draft) for sync in syncs])
        except BaseException:
            for sync in syncs:
                sync.waiting = []
            raise
        for sync, landing in zip(syncs, landings, strict=True):
            sync.adopt(landing)
            if landing.errors and not self._skip_errors:
                self.error = next(iter(landing.errors.values()))

    def _has_all_partners(self, sync: Sync) -> bool:
        """Whether the other datasets that its pairs name have nothing more to come."""
        awaited = {pair.other_member for pair in sync.survey.pairs} - {None}
        if not awaited:
            return True
        for other in self._receipts:
            found = other.survey.recipe.found
            if found.location == sync.survey.recipe.found.location and other.is_complete(other.effect):
                awaited.discard(found.member)
        return not awaited

    def _members(self, sync: Sync) -> dict[str | None, int]:
        """The ids of the datasets that come from the same place."""
        return {
            other.survey.recipe.found.member: other.dataset.id
            for other in self._syncs.values()
            if other.dataset and other.survey.recipe.found.location == sync.survey.recipe.found.location
        }
