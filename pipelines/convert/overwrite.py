"""An overwrite's first and last change to a dataset. Between them it is a sync in which every old row is outdated."""

from __future__ import annotations

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from ...operators.corpus.commits.draft import Draft, conflict_with
from ...operators.corpus.index.datasets import UNFINISHED, DatasetEntry, DatasetRecord
from ...operators.corpus.index.schemas import EPISODES, FAILED, FILTERED
from ...operators.corpus.writing.replacement import as_current, as_outdated, outdated_rows
from ...operators.model.schema import Shapes
from .survey import Survey


def start(draft: Draft, planned: DatasetEntry, survey: Survey) -> DatasetEntry:
    """Give the dataset its new source and settings. Its episodes stay, marked as outdated."""
    recipe, dataset = survey.recipe, draft.still_there(planned)
    stored = dataset.record(draft.store)
    if UNFINISHED in stored.settings and UNFINISHED not in planned.record(draft.store).settings:
        conflict = conflict_with(draft, dataset, recipe.settings, recipe.found.identity)
        if conflict:
            raise conflict
        return dataset  # The same command has started it elsewhere.
    for rows in draft.ledger(dataset.id):
        _put_without_verdicts(draft, as_outdated(rows))
    terms = survey.terms
    unfinished = {"other_source": terms.other_source, "other_settings": terms.other_settings, "shapes": survey.shapes}
    any_shape = dict.fromkeys(stored.shapes | survey.shapes)  # Maintenance must accept both kinds meanwhile.
    record = DatasetRecord(survey.metadata, recipe.settings | {UNFINISHED: unfinished}, any_shape)
    by_hand = stored.edited_metadata
    if "source_fps" in stored.metadata | survey.metadata and terms.other_settings:
        by_hand.pop("fps", None)  # It was the rate of other steps than the new ones.
    dataset = replace(draft.with_record(dataset, record.edited(by_hand)), source=recipe.found.identity)
    draft.put_datasets([dataset])
    return dataset


def finish(draft: Draft, dataset: DatasetEntry) -> None:
    """Accept the rows that are still outdated as they are."""
    dataset = draft.still_there(dataset)
    record = dataset.record(draft.store)
    if UNFINISHED not in record.settings:
        return
    for rows in draft.ledger(dataset.id):
        draft.put(EPISODES, as_current(outdated_rows(rows)))
    settings = dict(record.settings)
    shapes: Shapes = {name: shape for name, shape in record.shapes.items() if shape is not None}
    shapes |= settings.pop(UNFINISHED)["shapes"]
    draft.put_datasets([draft.with_record(dataset, replace(record, settings=settings, shapes=shapes))])


def _put_without_verdicts(draft: Draft, rows: pa.Table) -> None:
    """What the old settings filtered or failed on says nothing about the new ones."""
    is_verdict = pc.is_in(rows["state"], pa.array([FILTERED, FAILED]))
    draft.put(EPISODES, rows.filter(pc.invert(is_verdict)), remove=rows.filter(is_verdict))
