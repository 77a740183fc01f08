"""`report` reads the ledger a part at a time, and holds only the sums of each group."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...operators.corpus.index.index import Index
from ...operators.corpus.index.schemas import FAILED, FILTERED, LIVE
from ...operators.corpus.reading.selection import Selection
from ...operators.corpus.reading.where import Where, index_columns
from ...operators.errors import ConflictError, UsageError
from ...operators.model.columns import Array
from ...operators.query.conditions import needs_corpus, select
from ...operators.storage import Location
from ...operators.strict_json import strict_value, to_strict_json
from ...operators.units import counted
from ..options.looking import REPORT_FORMATS, ReportOptions
from ..reports.evaluation_text import markdown_of
from ..reports.looking import EvaluationReport
from ..runtime.job import job
from .fields import GroupFields
from .scores import ScoreSums, sums_by_group

_MOST_GROUPS = 100_000
_FORMAT_OF_SUFFIX = {".md": "markdown", ".json": "json"}


@job(ReportOptions)
def report(options: ReportOptions) -> EvaluationReport:
    """Success and return with 95% intervals, for each group of episodes. Filtered episodes count.

    A field of `by` is `dataset`, `instruction`, a key of the episodes' metadata such as `task`, a setting or metadata
    of their dataset such as `checkpoint`, or a keyword of the policy or the environment. Dots lead into mappings.
    """
    fields = GroupFields(options.by)
    selection = Selection.open(options.url, options=options.storage_options)
    meets: Callable[[pa.Table], Array] | None = None
    if needs_corpus(options.where):
        selection = select(selection, options.where)
        meets = partial(_is_among, selection.table()["id"].combine_chunks())
    elif isinstance(options.where, str):
        meets = Where(options.where).test
    index = selection.index
    output, format = _output(options, index.store.root)
    groups = _sum(index, fields, meets)
    total = ScoreSums()
    rows = []
    for key in sorted(groups, key=_order):
        total.merge(groups[key])
        rows.append(strict_value(dict(zip(fields.names, json.loads(key), strict=True))) | groups[key].scores())
    made: EvaluationReport = {
        "status": "done",
        "corpus": str(index.store.root),
        "version": index.snapshot.version,
        "by": fields.names,
        "rows": rows,
        "total": total.scores(),
        "warnings": _warnings(total),
        "output": None,
        "text": None,
    }
    if needs_corpus(options.where) and _has_filtered(index):
        made["warnings"].append("Filtered episodes do not count here: a view or a subquery chooses only stored ones.")
    if output:
        made["output"] = str(output)
    if format == "markdown":
        made["text"] = markdown_of(made)
    elif format == "json":
        made["text"] = to_strict_json(made) + "\n"
    if output and made["text"]:
        output.write(made["text"].encode())
    return made


def _output(options: ReportOptions, corpus: Location) -> tuple[Location | None, str | None]:
    if options.format not in (None, *REPORT_FORMATS):
        raise UsageError(f"Expected a format among {', '.join(REPORT_FORMATS)}, found {options.format!r}.")
    if options.output is None:
        return None, options.format
    output = Location.parse(options.output, options.storage_options)
    format = options.format or _FORMAT_OF_SUFFIX.get(PurePosixPath(output.name).suffix.lower())
    if format in (None, "table"):
        raise UsageError(f"Expected Markdown or JSON for {output}. End its name in .md or .json, or give --format.")
    if output.overlaps(corpus):
        raise UsageError(f"The output {output} overlaps the corpus {corpus}. Choose a place beside it.")
    if output.exists() and not options.overwrite:
        raise ConflictError(f"{output} exists. Nothing was written. Replace it with --overwrite, or name another.")
    return output, format


def _is_among(ids: pa.Array, episodes: pa.Table) -> Array:
    return np.asarray(pc.is_in(episodes["id"], ids))


def _has_filtered(index: Index) -> bool:
    return any(pc.any(pc.equal(part["state"], FILTERED)).as_py() for id in index.datasets for part in index.ledger(id))


def _sum(index: Index, fields: GroupFields, meets: Callable[[pa.Table], Array] | None) -> dict[str, ScoreSums]:
    groups: dict[str, ScoreSums] = defaultdict(ScoreSums)
    for entry in index.datasets.values():
        record = entry.record(index.store)
        for part in index.ledger(entry.id):
            rows = part.filter(pc.is_in(part["state"], pa.array([LIVE, FILTERED, FAILED])))
            if meets:
                rows = rows.filter(meets(index_columns(rows, entry.name)))
            if not len(rows):
                continue
            keys, numbers = fields.groups(rows, entry.name, record)
            for key, sums in zip(keys, sums_by_group(rows, numbers), strict=True):
                groups[key].merge(sums)
            if len(groups) > _MOST_GROUPS:
                raise UsageError(
                    f"Grouping by {', '.join(fields.names)} gives over {_MOST_GROUPS:,} rows. Choose fields that many "
                    "episodes share, or fewer episodes with --where."
                )
    if groups:
        fields.refuse_unseen()
    return groups


def _order(key: str) -> list[tuple[int, Any]]:
    """Numbers by size, then the rest as text, then missing values."""
    ranks: list[tuple[int, Any]] = []
    for value in json.loads(key):
        if isinstance(value, int | float):
            ranks.append((0, value))
        else:
            ranks.append((1 + (value is None), str(value)))
    return ranks


def _warnings(total: ScoreSums) -> list[str]:
    warnings = []
    if 0 < total.labelled < total.episodes:
        warnings.append(f"Success is of the {total.labelled:,} of {total.episodes:,} episodes that have a label.")
    if total.non_finite:
        warnings.append(f"The means leave out {counted(total.non_finite, 'return')} of NaN or infinity.")
    if total.failed:
        warnings.append(f"The figures leave out {counted(total.failed, 'episode')} that could not be played or read.")
    return warnings
