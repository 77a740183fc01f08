"""Keeping snapshots small: long runs of a table's parts are listed in pages, which later snapshots share.

In a snapshot a page stands where its parts would, and has their key range and totals.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby

from ..files.file_ref import unique_name
from ..files.store import CorpusFiles
from .snapshot import TablePart

FOLDER = "pages"
_PARTS_PER_PAGE = 256
_SPARE_ENTRIES = 12  # Room for the tiers at a table's tail, which change with most commits.
_TOTALS = ("episodes", "steps", "bytes")


def is_page(entry: TablePart) -> bool:
    return entry.file.path.startswith(f"index/{FOLDER}/")


def unfold(store: CorpusFiles, entries: Sequence[TablePart]) -> tuple[TablePart, ...]:
    """The parts that a snapshot's entries stand for."""
    parts: list[TablePart] = []
    for entry in entries:
        if is_page(entry):
            parts += _listed(store, entry)
        else:
            parts.append(entry)
    return tuple(parts)


def _listed(store: CorpusFiles, page: TablePart) -> list[TablePart]:
    return store.cached(
        page.file.path,
        lambda: list(map(TablePart.from_plain, json.loads(store.read(page.file)))),
        lambda p: 1000 * len(p),
    )


def fold(store: CorpusFiles, parts: Sequence[TablePart], before: Sequence[TablePart]) -> tuple[TablePart, ...]:
    """A snapshot's entries for these parts, given its entries before they changed."""
    pages = [entry for entry in before if is_page(entry)]
    entries = list(_reusing(store, parts, pages))
    if len(entries) <= _SPARE_ENTRIES + 2 * (len(parts) // _PARTS_PER_PAGE):
        return tuple(entries)
    # What has just changed is likely to change again, so it stays out of the pages, unless that is a lot.
    hot = {part.file.path for part in parts} - {part.file.path for part in unfold(store, before)}
    if len(hot) > _SPARE_ENTRIES // 2:
        hot = set()
    full = [page for page in pages if len(_listed(store, page)) == _PARTS_PER_PAGE]
    entries = []
    for stays, group in groupby(_reusing(store, parts, full), lambda entry: is_page(entry) or entry.file.path in hot):
        run = list(group)
        if stays:
            entries += run
            continue
        for start in range(0, len(run), _PARTS_PER_PAGE):
            entries.append(_page(store, run[start : start + _PARTS_PER_PAGE]))
    return tuple(entries)


def _reusing(store: CorpusFiles, parts: Sequence[TablePart], pages: Sequence[TablePart]) -> Iterator[TablePart]:
    """The parts, with a page in place of each run that it lists unchanged."""
    by_first = {_listed(store, page)[0].file.path: page for page in pages}
    at = 0
    while at < len(parts):
        page = by_first.get(parts[at].file.path)
        if page:
            listed = _listed(store, page)
            if list(parts[at : at + len(listed)]) == listed:
                yield page
                at += len(listed)
                continue
        yield parts[at]
        at += 1


def _page(store: CorpusFiles, parts: list[TablePart]) -> TablePart:
    if len(parts) == 1:
        return parts[0]
    data = json.dumps(list(map(asdict, parts)), separators=(",", ":")).encode()
    file = store.write(f"index/{FOLDER}/{unique_name()}.json", data)
    store.cached(file.path, lambda: parts, lambda parts: 1000 * len(parts))
    totals = {name: sum(part.stats[name] for part in parts) for name in _TOTALS if name in parts[0].stats}
    return TablePart(file, sum(part.rows for part in parts), parts[0].first, parts[-1].last, totals)
