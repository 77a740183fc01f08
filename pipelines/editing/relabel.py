"""`relabel`: one set of labels for some episodes, or a table with labels for each."""

from __future__ import annotations

from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...operators.corpus.commits.draft import Draft
from ...operators.corpus.index.schemas import EPISODES, live
from ...operators.corpus.writing.label_tables import relabel_each
from ...operators.errors import ConflictError, NotFoundError, UsageError
from ...operators.units import counted
from ..options.editing import RelabelOptions
from ..reports.editing import RelabelReport
from ..runtime import status_of
from ..runtime.job import job
from .edit import edit
from .label_file import LabelFile, read_labels

_NAMED_IN_ERROR, _NAMED_IN_REPORT = 10, 100


@job(RelabelOptions)
def relabel(options: RelabelOptions) -> RelabelReport:
    """Label the episodes that meet a SQL condition, or have these ids. A label that is None stays as it is.

    Or give each episode its own from `labels`: a CSV, JSON or Parquet file, or a list of dicts, each row with an `id`.
    """
    given = {"instruction": options.instruction, "success": options.success, "metadata": options.metadata}
    labels: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    changes = edit(options.url, dry_run=options.dry_run, storage_options=options.storage_options)
    if options.labels is None:
        changes.relabel(options.ids, where=options.where, **labels)
        return cast(RelabelReport, changes.commit())  # The fields that it lacks are those of a table.
    if labels or options.where is not None or options.ids is not None:
        raise UsageError("Expected --from alone: its table says which episodes get which labels.")
    file = read_labels(options.labels, options.storage_options)
    missing = pa.array([], pa.string())

    def apply(draft: Draft) -> None:
        nonlocal missing
        rows, places = _rows_named(draft, file)
        missing = file.ids.filter(np.bincount(places, minlength=len(file.ids)) == 0)
        if len(missing) and not options.skip_missing:
            raise NotFoundError(
                f"{file.name} has {counted(len(missing), 'id')} that {draft.store.root} lacks: "
                f"{', '.join(f'{id!r:.120}' for id in missing[:_NAMED_IN_ERROR].to_pylist())}. Nothing was changed. "
                "Ids look like <dataset>/<key>. Correct them, or label the others with --skip-missing."
            )
        relabel_each(draft, rows, file.given.take(places))

    changes._apply_at_commit("relabel", apply)
    return {
        **changes.commit(),
        "status": status_of(skipped=len(missing)),
        "missing": len(missing),
        "missing_ids": missing[:_NAMED_IN_REPORT].to_pylist(),
        "ignored_columns": file.ignored,
    }


def _rows_named(draft: Draft, file: LabelFile) -> tuple[pa.Table, pa.Array]:
    """The live rows that the file names, and each one's place in it. A bare key will do if one episode has it."""
    table, datasets = draft.table(EPISODES), draft.datasets
    numbers, names = pa.array(list(datasets), pa.int32()), pa.array([e.name for e in datasets.values()], pa.string())
    found, places = [], [pa.array([], pa.int32())]
    for rows in map(live, table.scan()):
        ids = pc.binary_join_element_wise(names.take(pc.index_in(rows["dataset"], numbers)), rows["key"], "/")
        place = pc.index_in(ids, file.ids)
        if place.null_count:
            place = pc.coalesce(place, pc.index_in(rows["key"], file.ids))
        if place.null_count:
            rows = rows.filter(place.is_valid())
        found.append(rows)
        places += place.drop_null().chunks
    chosen = pa.concat_arrays(places)
    counts = np.bincount(chosen, minlength=1)
    if counts.max() > 1:
        raise ConflictError(
            f"In {file.name}, {file.ids[counts.argmax()].as_py()!r} could mean {counts.max()} episodes of "
            f"{draft.store.root}. Nothing was changed. Give whole ids, or add a column `dataset`."
        )
    return table.concat(found), chosen
