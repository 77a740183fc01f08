"""Putting an array's staged chunks in the place of its old ones.

1. Write the journal.
2. Lock the array: its document, then every consolidated copy, names a codec that no reader knows.
3. Remove the old chunks that have no namesake, and move the staged ones in.
4. Write the new document, then the consolidated copies.
5. Remove the journal, then the rest of the work folder.

So old and new chunks are mixed only while readers fail, and the array's own document tells how far a swap got.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from ..containers.documents import read_object
from ..containers.zarr.array import Document, ZarrArray
from ..errors import MissingFileError, SourceError, StorageError, bad_source
from ..storage import Location, failures
from ..storage.local import is_half_written
from .files import WORK, Sizes, list_folder, move_files, remove_files
from .tree import consolidated_entry, name_of_document, to_bytes

_LOCK = "rollmill-rechunk-is-unfinished-so-run-it-again"
_JOURNAL = f"{WORK}/journal.json"
GRID_FIELDS = ("chunks", "compressor", "filters", "chunk_grid", "codecs")


def is_locked(document: Mapping[str, Any]) -> bool:
    return document.get("compressor") == {"id": _LOCK} or document.get("codecs") == [{"name": _LOCK}]


def swap(folder: Location, old: Document, new: Document, staged: str, sizes: Sizes) -> None:
    """`staged` is the folder within the array's own that holds the files of `sizes`."""
    _consolidating(folder, new["zarr_format"])  # A damaged one should stop this while the array still reads.
    journal = {"old": old, "new": new, "staged": staged, "sizes": sizes}
    (folder / _JOURNAL).write(json.dumps(journal).encode())
    lock: Document = {"codecs": [{"name": _LOCK}]}
    if new["zarr_format"] == 2:
        lock = {"compressor": {"id": _LOCK}}
    (folder / name_of_document(new)).write(to_bytes(old | lock))
    recover(folder, old | lock)


def recover(folder: Location, document: Document) -> bool:
    """Finish a swap, if one was begun, given the array's present document. Returns whether one was."""
    try:
        journal = json.loads((folder / _JOURNAL).read())
    except (MissingFileError, ValueError):
        if is_locked(document):
            raise _lost(folder, _JOURNAL) from None
        return False
    if is_locked(document):
        _consolidate(folder, document)
        _exchange(folder, ZarrArray.parse("", journal["new"]), folder / journal["staged"], journal["sizes"])
        document = document | {field: journal["new"][field] for field in GRID_FIELDS if field in journal["new"]}
        if "compressor" not in journal["new"]:
            document.pop("compressor", None)
        (folder / name_of_document(document)).write(to_bytes(document))
    _consolidate(folder, document)
    (folder / _JOURNAL).remove()
    if all(document.get(field) == journal["old"].get(field) for field in GRID_FIELDS):
        return False  # It was never locked. What is staged may still serve.
    (folder / WORK).remove_tree()
    return True


def _exchange(folder: Location, array: ZarrArray, staged: Location, sizes: Sizes) -> None:
    waiting, there = list_folder(staged), list_folder(folder)
    for key, size in sizes.items():
        file = waiting.get(key, there.get(key))
        if file is None or file.size != size:
            raise _lost(folder, f"the staged chunk {key}")
    is_old = array.key_pattern.fullmatch
    remove_files(folder, [key for key in there if key not in sizes and (is_old(key) or is_half_written(key))])
    move_files(staged, folder, [key for key in sizes if key in waiting])
    folder.sync_files(list(sizes))


def _lost(folder: Location, what: str) -> SourceError:
    return bad_source(
        folder,
        f"was in the middle of a rechunk, and {what} is missing or damaged",
        f"The array stays unreadable rather than wrong. Put its folder {WORK} back and run again, or restore the "
        "array.",
    )


def _consolidating(folder: Location, format: int) -> list[tuple[Location, Document, Document]]:
    """Each document that consolidates an array, with its entry: even above the group that the job was given."""
    found, path = [], ""
    name = group = "zarr.json"
    if format == 2:
        name, group = ".zmetadata", ".zgroup"
    while True:
        with contextlib.suppress(MissingFileError):
            consolidated = read_object(folder / name)
            entry = consolidated_entry(consolidated, path)
            if entry:
                found.append((folder / name, consolidated, entry))
        if folder.parent == folder or not _may_be_group(folder.parent, group):
            return found
        folder, path = folder.parent, f"{folder.name}/{path}".rstrip("/")


def _may_be_group(folder: Location, document: str) -> bool:
    try:
        return (folder / document).exists() or (folder.parent / document).exists()  # Groups can be implicit.
    except StorageError as error:
        if not failures.is_denied(error):
            raise
        return False  # Credentials may cover the store's own prefix alone.


def _consolidate(folder: Location, document: Document) -> None:
    for file, consolidated, entry in _consolidating(folder, document["zarr_format"]):
        entry.update({field: document.get(field) for field in GRID_FIELDS if field in document or field in entry})
        file.write(to_bytes(consolidated))
