"""`info`: what a corpus holds."""

from collections import Counter, defaultdict

from ..operators.corpus.index.index import Index
from ..operators.corpus.index.schemas import EPISODES, LIVE, PAIRS, SHARDS
from ..operators.corpus.reading.selection import Selection
from ..operators.corpus.shards.description import ColumnStorage, Shard
from ..operators.corpus.shards.layout import Layout
from ..operators.corpus.writing.replacement import count_outdated
from .options.looking import InfoOptions
from .reports.looking import DatasetInfo, InfoReport
from .runtime.job import job


@job(InfoOptions)
def info(options: InfoOptions) -> InfoReport:
    """Totals, and each dataset's columns with their types, codecs and stored sizes. It reads only the index."""
    return describe_corpus(Selection.open(options.url, options=options.storage_options).index)


def describe_corpus(index: Index) -> InfoReport:
    return {
        "status": "done",
        "corpus": str(index.store.root),
        "version": index.snapshot.version,
        "format_version": index.snapshot.format_version,
        "episodes": index.total("episodes"),
        "steps": index.total("steps"),
        "shards": index.count(SHARDS),
        "bytes": index.total("bytes", SHARDS),
        "pairs": index.count(PAIRS),
        "layout": Layout.of(index.snapshot).describe(),
        "capacity": index.snapshot.capacity,
        "datasets": _describe_datasets(index),
    }


def _describe_datasets(index: Index) -> list[DatasetInfo]:
    totals: dict[int, Counter[str]] = defaultdict(Counter)
    states: dict[int, Counter[str]] = defaultdict(Counter)
    for rows in index.table(EPISODES).scan():
        groups = rows.group_by(["dataset", "state"], use_threads=False).aggregate(
            [([], "count_all"), ("num_steps", "sum")]
        )
        for group in groups.to_pylist():
            if group["state"] == LIVE:
                totals[group["dataset"]].update(episodes=group["count_all"], steps=group["num_steps_sum"])
            else:
                states[group["dataset"]][group["state"]] += group["count_all"]

    columns: dict[int, Counter[tuple[str, ColumnStorage]]] = defaultdict(Counter)
    for row in index.shard_rows():
        totals[row["dataset"]].update(shards=1, bytes=row["bytes"])
        for name, column in Shard.from_row(row).columns.items():
            columns[row["dataset"]][name, column.storage] += column.bytes

    outdated = count_outdated(index)
    return [
        {
            "name": entry.name,
            "source": entry.source,
            "episodes": totals[id]["episodes"],
            "steps": totals[id]["steps"],
            "shards": totals[id]["shards"],
            "bytes": totals[id]["bytes"],
            "not_live": dict(states[id]),
            "outdated": outdated[entry.name],
            "columns": [
                {"name": name, **storage.describe(), "bytes": size} for (name, storage), size in columns[id].items()
            ],
        }
        for id, entry in index.datasets.items()
    ]
