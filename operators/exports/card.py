"""A data card: what a selection of episodes is and where it came from, as Markdown."""

from __future__ import annotations

import datetime
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow.compute as pc
import yaml

from .. import markdown
from ..corpus.index.datasets import DatasetEntry
from ..corpus.index.index import Index
from ..corpus.index.provenance import Provenance
from ..corpus.index.schemas import CUT, DELETED, FAILED, FILTERED
from ..corpus.reading.selection import Selection
from ..corpus.shards.description import Shard
from ..corpus.shards.layout import LOSSLESS
from ..model.json_values import to_json
from ..model.patterns import ALL

_LEFT_OUT = {DELETED: "deleted", FILTERED: "filtered out", FAILED: "could not be read or played"}
_SETTINGS = ("where", "transforms", "images", "format_options")
_UNCHANGED_PICTURES = {ALL: LOSSLESS}


@dataclass
class _CardCounts:
    episodes: int = 0
    steps: int = 0
    edits: Counter[str] = field(default_factory=Counter)
    shards: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class DataCard:
    """The Markdown, with its main facts."""

    text: str
    episodes: int
    steps: int
    licences: dict[str, str | None]  # By dataset.


def data_card(selection: Selection, title: str, licence: str | None = None, tags: Sequence[str] = ()) -> DataCard:
    """It reads only the index, and starts with the header that the Hugging Face Hub reads.

    `licence` is that of the whole. By default it is the one that all the sources state, if there is one.
    """
    index = selection.index
    counts = _count(selection)
    datasets = [entry for id, entry in index.datasets.items() if id in counts]
    licences = {entry.name: _licence(index, entry) for entry in datasets}
    if licence is None and len(set(licences.values())) == 1:
        licence = next(iter(licences.values()))
    header = {"pretty_name": title, "license": licence, "tags": ["rollmill", *tags]}
    episodes = sum(each.episodes for each in counts.values())
    steps = sum(each.steps for each in counts.values())
    committed = datetime.datetime.fromtimestamp(index.snapshot.committed_at / 1e6, datetime.UTC)
    snapshot = index.snapshot.version, index.snapshot.commit_id, committed.isoformat(timespec="seconds")
    lines = [
        "---",
        yaml.safe_dump({key: value for key, value in header.items() if value}, sort_keys=False).rstrip(),
        "---",
        f"\n# {markdown.plain(title)}\n",
        f"Episodes: {episodes:,}, of the corpus's {index.total('episodes'):,}. Steps: {steps:,}.",
        *_table(
            "Sources",
            ("dataset", "source", "revision", "licence", "episodes", "steps"),
            (_source(index, entry, counts[entry.id], licences[entry.name]) for entry in datasets),
        ),
        *_table("Columns", ("column", "type", "shape", "stored as", "datasets"), _columns(index, counts)),
        *_table(
            "Edits",
            ("dataset", "edit", "extent"),
            ((entry.name, *edit) for entry in datasets for edit in _edits(index, entry, counts[entry.id])),
        ),
        *_table("Snapshot", ("version", "commit", "committed"), [snapshot]),
    ]
    return DataCard("\n".join(lines) + "\n", episodes, steps, licences)


def _count(selection: Selection) -> dict[int, _CardCounts]:
    counts: dict[int, _CardCounts] = defaultdict(_CardCounts)
    for rows in selection.row_blocks():
        totals = [([], "count_all"), ("num_steps", "sum")]
        for group in rows.group_by(["dataset", "shard"], use_threads=False).aggregate(totals).to_pylist():
            each = counts[group["dataset"]]
            each.episodes += group["count_all"]
            each.steps += group["num_steps_sum"]
            each.shards.add(group["shard"])
        for row in rows.filter(pc.or_kleene(rows["edited"], rows["reason"].is_valid())).to_pylist():
            provenance, each = Provenance.of(row), counts[row["dataset"]]
            each.edits.update(f"{name} changed" for name in (*provenance.labels, *provenance.metadata))
            each.edits.update(f"annotated by {name}" for name in provenance.annotations)
            each.edits["steps changed"] += provenance.steps
            each.edits["shortened"] += bool(provenance.kept)
            each.shards.update(overlay["shard"] for overlay in row.get("overlays") or ())
    return counts


def _licence(index: Index, entry: DatasetEntry) -> str | None:
    for facts in (entry.record(index.store).metadata, index.run(entry.id) or {}):
        for key in ("licence", "license"):
            if facts.get(key):
                return str(facts[key])
    return None


def _source(index: Index, entry: DatasetEntry, counts: _CardCounts, licence: str | None) -> Sequence[object]:
    """A card is for others, so of a path on a disk it gives only the last part."""
    source = entry.source or "recorded"
    if source.startswith("/"):
        source = source.rpartition("/")[2]
    revision = (index.run(entry.id) or {}).get("revision") or ""
    return entry.name, source, revision, licence or "not stated", f"{counts.episodes:,}", f"{counts.steps:,}"


def _columns(index: Index, counts: dict[int, _CardCounts]) -> Iterator[Sequence[object]]:
    holders: dict[tuple[str, ...], set[int]] = defaultdict(set)
    for row in index.shard_rows():
        if row["dataset"] in counts and row["id"] in counts[row["dataset"]].shards:
            for name, column in Shard.from_row(row).columns.items():
                stored = column.storage.describe()
                holders[name, str(stored["dtype"]), to_json(stored["shape"]), str(stored["codec"])].add(row["dataset"])
    for cells, datasets in sorted(holders.items()):
        yield *cells, f"{len(datasets):,} of {len(counts):,}"


def _edits(index: Index, entry: DatasetEntry, counts: _CardCounts) -> Iterator[tuple[str, str]]:
    settings = entry.record(index.store).settings
    for name in _SETTINGS:
        if settings.get(name) and settings[name] != _UNCHANGED_PICTURES:
            yield f"added with {name}", to_json(settings[name])
    edits = counts.edits.copy()
    for rows in index.ledger(entry.id):
        was_cut = pc.and_(pc.equal(rows["state"], DELETED), pc.equal(rows["reason"], CUT)).fill_null(False)
        edits["split or cut out"] += pc.sum(was_cut).as_py() or 0
        for state in rows["state"].filter(pc.invert(was_cut)).value_counts().to_pylist():
            if state["values"] in _LEFT_OUT:
                edits[_LEFT_OUT[state["values"]]] += state["counts"]
    for edit, episodes in sorted((+edits).items()):
        yield edit, f"episodes: {episodes:,}"


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    body = list(rows)
    if not body:
        return [f"\n## {title}\n", "None."]
    return [f"\n## {title}\n", *markdown.table(header, body)]
