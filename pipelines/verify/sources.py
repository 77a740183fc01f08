"""Comparing converted episodes with their sources, which are read again through the stored settings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ...operators.capped_list import CappedList
from ...operators.corpus.comparing.against_source import compare_with_original
from ...operators.corpus.index.code_settings import setting_for
from ...operators.corpus.index.datasets import UNFINISHED, DatasetEntry
from ...operators.corpus.index.index import Index
from ...operators.corpus.index.provenance import ACCOUNT_COLUMNS, Provenance, Row
from ...operators.corpus.index.schemas import LIVE, UNSETTLED
from ...operators.corpus.reading.episode import Episode, as_converted
from ...operators.corpus.shards.layout import Layout
from ...operators.corpus.writing.likeness import apart_from_labels, trimmed_like
from ...operators.corpus.writing.replacement import is_outdated
from ...operators.errors import SourceError, UsageError
from ...operators.model.episode import EpisodeData
from ...operators.model.step_runs import lineage
from ...operators.options import StorageOptions, UserCode, listed
from ...operators.sources.blame import blame, is_source_fault, why_unreadable
from ...operators.sources.corpus import names_a_snapshot
from ...operators.sources.discovery import FoundDataset
from ...operators.sources.registry import is_user_code
from ...operators.sources.source import Entry, NoSteps, Source
from ...operators.storage import Location
from ...operators.transforms import Dropped, Transforms
from ...operators.user_code.loading import name_of
from ..convert.piece import BYTES_PER_SECOND, cost, runs, task_size_for
from ..convert.recipe import IN_PIECES, ConvertRecipe, comparable
from ..reports.checking import ComparedCounts, ComparedDataset, ComparedSources
from ..runtime import Runtime, should_stop
from .shards import Problem


@dataclass(frozen=True)
class _ComparePiece:
    recipe: ConvertRecipe
    entries: list[Entry]
    dataset: int
    keys: dict[str, list[str]]  # Of the stored episodes that come from each entry.

    def part(self, run: slice) -> _ComparePiece:
        entries = self.entries[run]
        return replace(self, entries=entries, keys={entry.key: self.keys[entry.key] for entry in entries})

    def __str__(self) -> str:
        return f"episodes {self.entries[0].key} to {self.entries[-1].key} of {self.recipe.found.location}"


@dataclass
class _SourceTally:
    counts: Counter[str] = field(default_factory=Counter)
    messages: CappedList[str] = field(default_factory=CappedList)
    edited: CappedList[str] = field(default_factory=CappedList)
    lowest_psnr: dict[str, float] = field(default_factory=dict)

    def fault(self, message: str) -> None:
        self.counts["differing"] += 1
        self.messages.append(message)

    def note_psnr(self, found: dict[str, float]) -> None:
        for name, psnr in found.items():
            self.lowest_psnr[name] = min(psnr, self.lowest_psnr.get(name, psnr))


@dataclass(frozen=True)
class SourceCheck:
    """`verify --against-sources`, for every dataset that was converted."""

    index: Index
    transform: UserCode | Sequence[UserCode] | None
    source_options: StorageOptions | None = field(repr=False)
    min_psnr: float
    format: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        for dataset in self._converted():
            self._transforms(dataset)  # Ask for what is missing before any long work.
            format = dataset.record(self.index.store).settings["format"]
            if is_user_code(format) and format not in listed(self.format):
                raise UsageError(
                    f"Dataset {dataset.name!r} was read by the class {format!r}, and code is never run because a "
                    "corpus names it. If you trust it, give it again with --format."
                )

    def run(self, runtime: Runtime, problems: list[Problem]) -> ComparedSources:
        """Add what differs to `problems`, and return the account of each dataset."""
        tallies = {dataset.id: _SourceTally() for dataset in self._converted()}
        todo = []
        for dataset in self._converted():
            try:
                todo.append(self._plan(dataset, tallies[dataset.id]))
            except Exception as error:
                if not is_source_fault(error):
                    raise
                tallies[dataset.id].messages.append(str(why_unreadable(Location.parse(dataset.source or ""), error)))
        runtime.require(reads=[piece.recipe.found.location for piece in todo])
        total_cost = sum(cost(entry) for piece in todo for entry in piece.entries)
        seconds = total_cost / BYTES_PER_SECOND
        size = task_size_for(total_cost, runtime.expected_workers(seconds))

        def receive(piece: _ComparePiece, found: _SourceTally) -> int:
            tally = tallies[piece.dataset]
            tally.counts.update(found.counts, remaining=-found.counts["compared"])
            tally.messages.extend(found.messages.items)
            tally.note_psnr(found.lowest_psnr)
            return found.counts["compared"]

        runtime.run(
            partial(_compare, self.index, self.min_psnr),
            [piece.part(run) for piece in todo for run in runs(piece.entries, size)],
            receive,
            total=sum(len(keys) for piece in todo for keys in piece.keys.values()),
            seconds=seconds,
        )
        datasets: list[ComparedDataset] = []
        totals: Counter[str] = Counter()
        for id, tally in tallies.items():
            dataset = self.index.datasets[id]
            problems += [Problem(dataset.source or "", message) for message in sorted(tally.messages.items)]
            totals.update(tally.counts)
            datasets.append(
                {
                    "name": dataset.name,
                    "source": dataset.source,
                    **_reported(tally.counts),
                    "edited_keys": tally.edited.items,
                    "lowest_psnr": tally.lowest_psnr,
                }
            )
        return {
            **_reported(totals),
            "min_psnr": self.min_psnr,
            "datasets": datasets,
            "without_source": [entry.name for id, entry in self.index.datasets.items() if id not in tallies],
        }

    def _converted(self) -> list[DatasetEntry]:
        datasets = self.index.datasets.values()
        return [entry for entry in datasets if entry.source and "format" in entry.record(self.index.store).settings]

    def _transforms(self, dataset: DatasetEntry) -> Transforms:
        """A corpus is data, so code that it names is never imported: only what the user names again."""
        stored = dataset.record(self.index.store).settings
        settings = stored.get("transforms", {})
        given: list[UserCode] = listed(self.transform)
        named = {name_of(code): code for code in given}
        needed = settings.get("transform", [])
        missing = [name for name in needed if name not in named]
        if missing:
            raise UsageError(
                f"Dataset {dataset.name!r} was converted through the transform {missing[0]!r}, and code is never run "
                "because a corpus names it. If you trust it, give it again with --transform."
            )
        chosen = [named[name] for name in needed]
        for code in filter(callable, given):  # Lambdas and closures share their names.
            for place, name in enumerate(needed):
                if name_of(code) == name and setting_for(f"transform #{place + 1}", code).keys() <= stored.keys():
                    chosen[place] = code
        return Transforms.from_settings(settings, chosen)

    def _plan(self, dataset: DatasetEntry, tally: _SourceTally) -> _ComparePiece:
        record = dataset.record(self.index.store)
        last_run = self.index.run(dataset.id) or {}
        if record.settings.get(UNFINISHED, {}).get("other_source"):  # If it was killed, that run read the old source.
            last_run = {}
        location, member = self._find(last_run.get("source") or dataset.source or "", last_run.get("revision"))
        found = FoundDataset(location, record.settings["format"], dataset.name, member)
        recipe = ConvertRecipe(
            found,
            dataset.name,
            record.settings.get("format_options", {}),
            Layout(),
            where=None,
            limit=None,
            transforms=self._transforms(dataset),
            stored_metadata=record.metadata,
        )
        recipe = recipe.with_roles({}, record.shapes)
        with recipe.open() as source:
            entries = {entry.key: entry for entry in source.plan().entries}
        wanted: dict[str, list[str]] = {}
        unknown = len(entries)
        for rows in self.index.ledger(dataset.id):
            for row in rows.select(["key", "source_version", *ACCOUNT_COLUMNS]).to_pylist():
                key = row["key"]
                if row["state"] in UNSETTLED:
                    continue
                if key in entries:
                    unknown -= 1
                origin = next((each for each in lineage(key) if each in entries), None)
                is_trimmed = origin and row["edited"] and _is_only_trimmed(row)
                if row["state"] != LIVE:
                    tally.counts["left_out"] += row["reason"] != IN_PIECES
                elif (row["edited"] or not row["source_version"]) and not is_trimmed:
                    tally.edited.append(key)
                elif origin:
                    wanted.setdefault(origin, []).append(key)
                else:
                    tally.fault(f"Episode '{dataset.name}/{key}' is no longer in its source, {location}.")
        tally.counts.update(edited=tally.edited.total, not_converted=unknown, remaining=sum(map(len, wanted.values())))
        return _ComparePiece(recipe, [entry for key, entry in entries.items() if key in wanted], dataset.id, wanted)

    def _find(self, identity: str, revision: str | None) -> tuple[Location, str | None]:
        """A `#` may be part of the path, or come before a member's name."""
        options = dict(self.source_options or {})
        if revision:
            options.setdefault("revision", revision)
        splits = [(identity[:at], identity[at + 1 :]) for at, character in enumerate(identity) if character == "#"]
        for path, member in [(identity, None), *reversed(splits)]:
            location = Location.parse(path, options)
            if location.exists() or names_a_snapshot(location):
                return location, member
        raise SourceError("the source is no longer there. Restore it, or verify without --against-sources.")


def _is_only_trimmed(row: Row) -> bool:
    """Whether the steps that an edited episode has are known to be some of its source's."""
    edits = Provenance.of(row)
    return bool(edits.kept) and not edits.steps


def _reported(counts: Counter[str]) -> ComparedCounts:
    return {
        "compared": counts["compared"],
        "differing": counts["differing"],
        "edited": counts["edited"],
        "left_out": counts["left_out"],
        "not_converted": counts["not_converted"],
        "remaining": counts["remaining"],
    }


def _compare(index: Index, min_psnr: float, piece: _ComparePiece) -> _SourceTally:
    tally, recipe = _SourceTally(), piece.recipe
    found = index.find(piece.dataset, [key for keys in piece.keys.values() for key in keys])
    rows = {row["key"]: row for row in found.drop_columns("added_at").to_pylist()}
    with recipe.open() as source:
        source.expected = piece.entries
        source.stored_shapes = index.datasets[piece.dataset].record(index.store).shapes
        for entry in piece.entries:
            if should_stop():
                break
            for key in piece.keys[entry.key]:
                _compare_episode(tally, recipe, source, entry, Episode(index, rows[key]), min_psnr)
    return tally


def _compare_episode(
    tally: _SourceTally, recipe: ConvertRecipe, source: Source, entry: Entry, stored: Episode, min_psnr: float
) -> None:
    row = stored._row
    try:
        given = {episode.key: episode for episode in recipe.read(source, entry)}
        original = next((given[key] for key in lineage(stored.key) if key in given), None)
        if original is None:
            raise Dropped("the transform gives other pieces")
        differences = _differences(tally, comparable(original, source, row), stored, min_psnr)
    except (Dropped, NoSteps) as reason:
        differences = [f"it would now be left out ({reason})"]
    except Exception as error:
        if not is_source_fault(error):
            raise
        differences = [str(blame(recipe.found.location, error, entry.key))]
    tally.counts["compared"] += 1
    if differences:
        message = f"The source and episode {stored.id!r} differ: {'; '.join(differences).rstrip('.')}."
        if is_outdated(row):
            message += " An overwrite has yet to replace it: run that `convert` again."
        elif row["edited"]:
            message += " It was trimmed here, so only `convert --overwrite` replaces it."
        elif row["source_version"] != entry.version:
            message += " The source has changed since it was converted: convert it again."
        tally.fault(message)


def _differences(tally: _SourceTally, original: EpisodeData, stored: Episode, min_psnr: float) -> list[str]:
    data, edits = as_converted(stored), Provenance.of(stored._row)
    if edits.kept:
        trimmed = trimmed_like(original, data, edits)
        if trimmed is None:
            return [f"it has {original.num_steps} steps there, and had {edits.first[0]} before it was trimmed"]
        original, data = apart_from_labels(trimmed, data, edits)
    differences, psnr = compare_with_original(original, data, min_psnr)
    tally.note_psnr(psnr)
    return differences
