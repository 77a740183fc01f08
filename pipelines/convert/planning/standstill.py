"""Telling that a large source and its dataset are as a complete run left them, without listing either."""

from __future__ import annotations

from collections import Counter
from importlib import metadata
from typing import TypedDict

from ....operators.containers.listing import fingerprint
from ....operators.corpus.index.index import Index
from ....operators.corpus.index.schemas import PAIRS, STANDSTILL, UNSETTLED
from ....operators.model.json_values import to_json
from ....operators.sources.discovery import KnownDataset
from ....operators.storage import Location

MANY_ENTRIES = 10_000  # Episodes and pairs. Fewer are planned again in a moment.


class Standstill(TypedDict):
    """What a run that left nothing to do notes in its report."""

    inputs: str
    place: str | None  # A fingerprint of all that is there, in a store that has revisions.
    digest: int  # Of the dataset's rows.
    pairs: str | None  # The corpus's, if the source has any.
    found: int
    beyond_limit: int
    warnings: list[str]  # These two are the plan's.
    guesses: list[str]


def is_dear_to_plan(source: Location, entries: int) -> bool:
    """On the Hub, planning costs requests of which there are few, and the files' versions cost none."""
    return entries >= MANY_ENTRIES or source.revision is not None


def known_datasets(index: Index | None, source: Location, *, is_mapped: bool) -> dict[str, KnownDataset]:
    """Those that a search of this source need not open, if their files are as the last run left them."""
    if index is None or not source.store.takes_commits:
        return {}
    known = {}
    for entry in index.datasets.values():
        if not (entry.source and entry.source.startswith(f"{source.scheme}://")):
            continue
        run = index.run(entry.id) or {}
        files = run.get(STANDSTILL, {}).get("place")
        if files and is_mapped == ("mapping" in entry.record(index.store).settings.get("format_options", {})):
            known[run["source"]] = KnownDataset(run["format"], files)
    return known


def inputs_of(files: str, *options: object) -> str:
    """A fingerprint of all that a plan depends on, given that of the source's files."""
    return fingerprint(files, to_json(options, sort_keys=True), metadata.version("rollmill"))


def pairs_of(index: Index) -> str:
    """A fingerprint that changes with every pair and every vote."""
    return fingerprint([part.file.path for part in index.table(PAIRS).parts])


def settled_rows(index: Index, dataset: int, entries: int) -> tuple[int, Counter[str]] | None:
    """The digest and the states of the rows that came from the source, if each of so many entries has a settled one."""
    states = index.source_tally(dataset)
    digest = states.pop("digest")
    if states.total() != entries or any(states[state] for state in UNSETTLED):
        return None
    return digest, states
