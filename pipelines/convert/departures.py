"""Which episodes leave a dataset at the end of a complete pass, and what a dry run expects to go."""

from __future__ import annotations

from collections.abc import Collection

import pyarrow as pa

from ...operators.corpus.index.index import Index
from ...operators.corpus.index.provenance import Row
from ...operators.corpus.index.schemas import LIVE, live, with_values
from ...operators.corpus.reading.where import Where, index_columns
from ...operators.corpus.writing.replacement import Kept, Succession, as_outdated
from ...operators.long_lists import in_batches
from .receipt import Effect
from .survey import Survey

_ROWS_AT_ONCE = 2**14


def departures(
    index: Index, dataset: int, survey: Survey, missing: Collection[str], *, has_failures: bool
) -> tuple[list[str], Succession]:
    """The keys that go, and the account of it. `missing` are those for which the source now gives no episode."""
    prune = survey.terms.prune
    succession = Succession(index, dataset, prune=prune, span=survey.recipe.transforms.span)
    succession.kept |= dict.fromkeys(survey.hidden, Kept.HIDDEN)
    going = succession.removable(_rows(index.find(dataset, list(missing))), survey.episodes_before)
    surplus = _rows(index.find(dataset, survey.surplus))
    if has_failures and not prune:
        succession.kept |= {row["key"]: Kept.UNREPLACED for row in surplus if row["state"] == LIVE}
    else:
        going += surplus
    succession.expect(row["key"] for row in going)
    for row in going:
        succession.give_up(row)
    return [row["key"] for row in going], succession


def foresee(index: Index, survey: Survey) -> Effect:
    """Judged from the index alone. So where only an episode's values can tell, its curation counts as lost."""
    if survey.dataset is None:
        return Effect()
    dataset, recipe = survey.dataset.id, survey.recipe
    going, succession = departures(index, dataset, survey, survey.vanished, has_failures=False)
    removed = live(index.find(dataset, going))["key"].to_pylist()
    for work in in_batches(survey.todo if survey.overwrites else (), _ROWS_AT_ONCE):
        versions = {entry.key: entry.version for _, entry in work}
        rows = as_outdated(index.find(dataset, list(versions)))
        succession.expect(rows["key"].to_pylist())
        selected = Where(recipe.where or "true").test(index_columns(with_values(rows, added_at=None), recipe.name))
        for row, is_selected in zip(_rows(rows), selected, strict=True):
            is_filtered = row["state"] == LIVE and survey.terms.other_settings and not is_selected
            if is_filtered:
                removed.append(row["key"])
            if is_filtered or not survey.terms.trusts_key(row, versions[row["key"]]):
                succession.give_up(row)
            elif row["state"] == LIVE:
                succession.hand_over(row, {"state": LIVE, "num_steps": _likely_length(survey, row["num_steps"])})
    return Effect(removed=removed, kept=succession.kept, lost=succession.lost)


def _likely_length(survey: Survey, stored: int) -> int:
    """An episode's length after an overwrite, if it changes as that of the sampled one does."""
    before, after = survey.lengths
    span = survey.recipe.transforms.span
    if before is None or before == after:
        return stored
    if span(0, before) == (0, after):
        return span(0, stored)[1]
    return stored + 1  # All that is known is that it differs.


def _rows(rows: pa.Table) -> list[Row]:
    return list(rows.drop_columns("added_at").to_pylist())
