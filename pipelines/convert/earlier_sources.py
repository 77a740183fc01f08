"""Finding the datasets whose source the first release recorded under another address than today's."""

from __future__ import annotations

from ...operators.corpus.commits.draft import has_settled_rows
from ...operators.corpus.index.datasets import DatasetEntry
from ...operators.corpus.index.index import Index
from ...operators.corpus.shards.layout import Layout
from ...operators.corpus.writing.replacement import version_of
from ...operators.errors import ConflictError
from ...operators.sources.blame import is_source_fault
from ...operators.sources.discovery import FoundDataset
from .recipe import ConvertRecipe


def earlier_records(
    datasets: list[FoundDataset], revision: str | None, name: str | None, index: Index
) -> dict[FoundDataset, str | None]:
    """The earlier address under which the corpus has each dataset of one source, given with this revision and name.

    One with a revision is exact. One that lacks its container or account may be of another place, so some episode of
    the source must be as it was. The run then notes the whole address, which settles it for later ones.
    """
    addresses = {address: found for found in datasets for address in found.earlier_addresses(revision)}
    if not addresses:
        return {}
    entries = [entry for entry in index.datasets.values() if name is None or is_named_below(entry.name, name)]
    current = {entry.source for entry in entries}
    sure: dict[FoundDataset, DatasetEntry] = {}
    unsure: dict[FoundDataset, DatasetEntry] = {}
    for entry in entries:
        found = addresses.get(entry.source or "")
        if found is None or (found.address in current and not revision):
            continue
        noted = (index.run(entry.id) or {}).get("source", entry.source)
        if revision or noted == found.address or not has_settled_rows(index, entry):
            sure.setdefault(found, entry)
        elif noted == entry.source:
            unsure.setdefault(found, entry)
    if any(_shares_a_version(found, entry, index) for found, entry in unsure.items()):
        sure = unsure | sure
    for found, entry in unsure.items():
        if found not in sure and entry.name != name:  # Under its own name it is refused later, unless overwritten.
            raise ConflictError(
                f"Dataset {entry.name!r} came from {entry.source}, which may be {found.address}: the first release did "
                "not record the whole address, and no episode there is as it was. Nothing was changed. If it is that "
                f"source, convert it with --name {entry.name} --overwrite. If not, choose another --name."
            )
    return {found: entry.source for found, entry in sure.items()}


def is_named_below(name: str, prefix: str) -> bool:
    return f"{name}/".startswith(f"{prefix}/")


def _shares_a_version(found: FoundDataset, entry: DatasetEntry, index: Index) -> bool:
    record = entry.record(index.store)
    options = record.settings.get("format_options", {})
    recipe = ConvertRecipe(found, entry.name, options, Layout(), None, None, stored_metadata=record.metadata)
    try:
        with recipe.open() as source:
            versions = {each.version for each in source.plan().entries}
    except Exception as error:
        if not is_source_fault(error):
            raise
        return False
    tables = (rows.select(["source_version"]) for rows in index.ledger(entry.id))
    return any(version_of(row) in versions for table in tables for row in table.to_pylist())
