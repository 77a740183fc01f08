"""What a conversion's commits do to one dataset."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from ...operators.corpus.commits.draft import Draft, conflict_with
from ...operators.corpus.index.datasets import DatasetEntry, DatasetRecord
from ...operators.corpus.index.index import Index
from ...operators.corpus.index.provenance import Provenance
from ...operators.corpus.index.schemas import EPISODES, FAILED, FILTERED, LIVE, live, with_values
from ...operators.corpus.writing.append import KNOWN, append
from ...operators.corpus.writing.batch import Batch
from ...operators.corpus.writing.replacement import Succession, outdated_rows, version_of
from ...operators.errors import SourceError
from ...operators.long_lists import in_batches
from ...operators.sources.discovery import files_at
from ...operators.sources.registry import load_format
from . import overwrite
from .departures import departures
from .piece import Confirmed, ConvertOutcome, LeftOut
from .planning import standstill
from .planning.standstill import Standstill
from .receipt import Effect, Receipt
from .split_entries import count_pieces, land_pieces

_MOVES_AT_ONCE = 2**17


@dataclass(frozen=True)
class Landing:
    """What one attempt to commit a dataset's waiting outcomes came to."""

    effect: Effect | None  # None if nothing was committed, since an overwrite has no episode left to start with.
    errors: dict[str, SourceError]  # The episodes that changed in the source after they were planned.


class Sync:
    """Brings one dataset in line with its source, commit by commit.

    A method that takes a draft may run again after a lost race, so the publisher adopts only the last result.
    """

    def __init__(self, receipt: Receipt) -> None:
        self.receipt, self.survey = receipt, receipt.survey
        self.dataset = self.survey.dataset
        self.waiting: list[ConvertOutcome] = []
        self.awaits_start = self.survey.starts_overwrite
        self.may_start_empty = False
        self.left_out: dict[str, LeftOut] = {}
        self._is_pinned = load_format(self.survey.recipe.found.format).reads_planned_version
        self._seen = self.survey.snapshot  # From before the last look at the source.

    @property
    def can_land(self) -> bool:
        """An overwrite starts only with the first episode that it has to show."""
        return not self.awaits_start or any(outcome.pieces or len(live(outcome.batch.rows)) for outcome in self.waiting)

    def look_at_source(self, index: Index) -> None:
        if not self._is_pinned:
            self._seen = index.snapshot
            self.survey.watch.look_again(self.survey.recipe.open)

    def enter(self, draft: Draft) -> DatasetEntry:
        survey, recipe = self.survey, self.survey.recipe
        if self.awaits_start and survey.dataset:
            dataset = overwrite.start(draft, survey.dataset, survey)
        else:
            record = DatasetRecord(survey.metadata, recipe.settings)
            dataset = draft.claim_dataset(recipe.name, record, source=recipe.found.identity)
        for moves in map(dict, in_batches(survey.moved, _MOVES_AT_ONCE)):
            rows = draft.find(dataset.id, list(moves))
            positions = pa.array([moves[key] for key in rows["key"].to_pylist()], pa.int64())
            draft.put(EPISODES, with_values(rows, position=positions), remove=rows)
        return dataset

    def land(self, draft: Draft) -> Landing:
        """Put the waiting outcomes into the draft."""
        changed = self._changed(draft, [key for outcome in self.waiting for key in outcome.keys])
        errors = {key: self._change_error(key) for key in changed}
        batches = [_failing(outcome.batch, errors) for outcome in self.waiting]
        has_episodes = any(len(live(batch.rows)) for batch in batches)
        has_episodes |= any(outcome.pieces.keys() - changed for outcome in self.waiting)
        if self.awaits_start and not (self.may_start_empty or has_episodes):
            return Landing(None, errors)
        dataset = self.present(draft)
        if self.awaits_start:
            dataset = self.enter(draft)

        others = {key for outcome in self.waiting for key in outcome.others}
        succession = Succession(
            draft, dataset.id, prune=self.survey.terms.prune, others=others, span=self.survey.recipe.transforms.span
        )
        outcomes: Counter[str] = Counter()
        if batches:
            outcomes = append(draft, dataset, batches, succession=succession)
        replaced = land_pieces(draft, dataset, self.survey, self.waiting, changed, succession)
        effect = Effect(outcomes, replaced, kept=succession.kept, lost=succession.lost, carried=succession.carried)
        same: dict[str, Confirmed] = {}
        left_out: dict[str, LeftOut] = {}
        for outcome in self.waiting:
            outcomes.update(_outcomes_without_rows(outcome, changed))
            count_pieces(effect, outcome, changed)
            effect.kept |= {key: why for key, why in outcome.kept.items() if key not in changed}
            same |= {key: seen for key, seen in outcome.same.items() if key not in changed}
            left_out |= {key: why for key, why in outcome.left_out.items() if key not in changed}
        self._confirm(draft, dataset, same)
        if self.survey.terms.other_settings:  # The new options are meant to filter them.
            rows = live(outdated_rows(draft.find(dataset.id, list(left_out))))
            filtered = Succession(draft, dataset.id)
            filtered.expect(rows["key"].to_pylist())
            for row in rows.drop_columns("added_at").to_pylist():
                filtered.give_up(row)
            effect += Effect(removed=self._filter(draft, rows, left_out), lost=filtered.lost)
        return Landing(effect, errors)

    def adopt(self, landing: Landing) -> None:
        """Take over what `land` gave in the attempt that was committed."""
        for key, error in landing.errors.items():
            self.receipt.fail(key, error)
        if landing.effect is None:
            return
        for outcome in self.waiting:
            self.left_out |= {key: why for key, why in outcome.left_out.items() if key not in landing.errors}
        self.receipt.effect += landing.effect
        self.waiting, self.awaits_start = [], False

    def tally(self) -> Effect:
        """The account of an overwrite that never had an episode to start with, and so has changed nothing."""
        effect = Effect(outdated=self.survey.episodes_before)
        changed = self.survey.watch.changed([key for outcome in self.waiting for key in outcome.keys])
        for outcome in self.waiting:
            states = Counter(outcome.batch.rows["state"].to_pylist())
            states[FAILED] += states.pop(LIVE, 0)  # They changed in the source, or they would have started it.
            effect.outcomes.update(states)
            effect.outcomes.update(_outcomes_without_rows(outcome, changed))
            effect.kept |= outcome.kept
        return effect

    def close(self, draft: Draft) -> Effect:
        """After a complete pass, remove what may go. End an overwrite, unless episodes of the old kind are left."""
        survey, dataset, effect = self.survey, self.present(draft), Effect()
        has_failures = self.receipt.effect.outcomes[FAILED] > 0
        is_complete = not self.receipt.remaining(self.receipt.effect)
        if is_complete:
            missing = {*survey.vanished, *self.left_out}
            missing -= self._changed(draft, list(missing))
            going, succession = departures(draft, dataset.id, survey, missing, has_failures=has_failures)
            gone = draft.find(dataset.id, [key for key in going if key not in self.left_out])
            draft.forget(gone)
            filtered = live(draft.find(dataset.id, [key for key in going if key in self.left_out]))
            removed = live(gone)["key"].to_pylist() + self._filter(draft, filtered, self.left_out)
            effect = Effect(removed=removed, kept=succession.kept, lost=succession.lost)
        if survey.overwrites:
            outdated = sum(len(live(outdated_rows(rows))) for rows in draft.ledger(dataset.id))
            if not is_complete or (outdated and (has_failures or survey.terms.mixes)):
                effect.outdated = outdated
            else:
                overwrite.finish(draft, dataset)
        return effect

    def standstill(self, index: Index, effect: Effect) -> Standstill | None:
        """What lets the next run see that a large source has nothing for it, if this one has left nothing to do."""
        assert self.dataset
        survey, files = self.survey, self.survey.watch.files_as_planned
        if survey.standstill:
            return {**survey.standstill, "place": files_at(survey.recipe.found.location)}
        loose_ends = survey.vanished, survey.hidden, survey.pieces, effect.kept, effect.outdated, effect.pairs_disputed
        is_dear = standstill.is_dear_to_plan(survey.recipe.found.location, survey.found + len(survey.pairs))
        if not is_dear or not files or any(loose_ends) or not self.receipt.is_complete(effect):
            return None
        rows = standstill.settled_rows(index, self.dataset.id, survey.found - survey.beyond_limit)
        if rows is None:
            return None
        warnings, guesses = survey.plan_messages
        return Standstill(
            inputs=survey.inputs(files),
            place=files_at(survey.recipe.found.location),
            digest=rows[0],
            pairs=standstill.pairs_of(index) if survey.pairs else None,
            found=survey.found,
            beyond_limit=survey.beyond_limit,
            warnings=warnings,
            guesses=guesses,
        )

    def present(self, draft: Draft) -> DatasetEntry:
        """The dataset's entry, unless another job has overwritten it with other settings."""
        assert self.dataset
        dataset, recipe = draft.still_there(self.dataset), self.survey.recipe
        conflict = conflict_with(draft, dataset, recipe.settings, recipe.found.identity)
        if conflict and not self.awaits_start:
            raise conflict
        return dataset

    def _changed(self, draft: Draft, keys: list[str]) -> set[str]:
        """The keys that the source no longer has as planned.

        A row that another job has committed since the last look may come from a newer read, so that takes another.
        """
        assert self.dataset
        contested = set()
        if draft.base.version != self._seen.version:
            before, now = (
                _versions(Index(draft.store, each), self.dataset.id, keys) for each in (self._seen, draft.base)
            )
            contested = {key for key, version in now.items() if before.get(key) != version}
        if contested:
            self.survey.watch.look_again(self.survey.recipe.open)
        if self._is_pinned:
            keys = list(contested)
        return self.survey.watch.changed(keys)

    def _change_error(self, key: str) -> SourceError:
        return SourceError(
            f"{self.survey.recipe.found.location}, episode {key}: it changed while this job ran, so what was read of "
            "it is not stored. Run the job again once the source is at rest."
        )

    def _confirm(self, draft: Draft, dataset: DatasetEntry, same: Mapping[str, Confirmed]) -> None:
        """Note the new source version of unchanged episodes, so that they are not read again."""
        rows = []
        for row in draft.find(dataset.id, list(same)).to_pylist():
            seen = same[row["key"]]
            if (version_of(row), row["revision"]) != (seen.version, seen.revision):
                continue
            if row["state"] == LIVE:
                row["reason"] = replace(Provenance.of(row), steps=False, absent=seen.absent).to_reason(seen.revision)
            rows.append(row | {"source_version": seen.planned})
        draft.put(EPISODES, EPISODES.rows(rows))
        draft.counts["unchanged"] += len(rows)

    def _filter(self, draft: Draft, rows: pa.Table, left_out: Mapping[str, LeftOut]) -> list[str]:
        keys: list[str] = rows["key"].to_pylist()
        versions = pa.array([left_out[key].planned for key in keys], pa.string())
        rows = with_values(rows, source_version=versions, edited=None, splits=None)
        draft.retire(rows, FILTERED, pa.array([left_out[key].reason for key in keys], pa.string()))
        return keys


def _versions(index: Index, dataset: int, keys: list[str]) -> dict[str, str | None]:
    rows = index.find(dataset, keys)
    return dict(zip(rows["key"].to_pylist(), rows["source_version"].to_pylist(), strict=True))


def _outcomes_without_rows(outcome: ConvertOutcome, changed: Collection[str]) -> Counter[str]:
    fates = dict.fromkeys([*outcome.same, *outcome.kept], KNOWN) | dict.fromkeys(outcome.left_out, FILTERED)
    fates |= dict.fromkeys(fates.keys() & changed, FAILED)
    return Counter(fates.values())


def _failing(batch: Batch, errors: Mapping[str, SourceError]) -> Batch:
    """The batch with a failure in place of each of these keys."""
    if not errors:
        return batch
    is_void = pc.is_in(batch.rows["key"], pa.array(list(errors), pa.string()))
    void = batch.rows.filter(is_void).select(["key", "position", "source_version"]).to_pylist()
    failed = EPISODES.rows([row | {"state": FAILED, "reason": str(errors[row["key"]])} for row in void])
    return replace(batch, rows=pa.concat_tables([batch.rows.filter(pc.invert(is_void)), failed]))
