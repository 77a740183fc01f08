"""What a Zarr store holds, and the consolidated copies of its documents."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

from ..containers.documents import MAX_JSON_BYTES, natural_order, parse_object
from ..containers.zarr.array import Document
from ..containers.zarr.store import ZarrStore
from ..errors import bad_source
from .files import WORK, FilesByKey, list_store

DOCUMENTS = (".zarray", ".zattrs", ".zgroup", ".zmetadata", "zarr.json")
ROOT_DOCUMENTS = (".zarray", ".zgroup", "zarr.json")
_MOST_DOCUMENTS = 100_000


def to_bytes(document: Mapping[str, Any]) -> bytes:
    return json.dumps(document, indent=2).encode()


def name_of_document(document: Mapping[str, Any]) -> str:
    """The file that holds an array's document."""
    return ".zarray" if document.get("zarr_format") == 2 else "zarr.json"


def consolidated_entry(consolidated: Mapping[str, Any], path: str) -> Document | None:
    """The copy that a group's `.zmetadata` or `zarr.json` holds of an array below it."""
    listed = consolidated.get("consolidated_metadata")
    if "zarr_consolidated_format" in consolidated:
        listed = consolidated
    if not isinstance(listed, dict):
        return None
    entries = listed.get("metadata")
    if not isinstance(entries, dict):
        return None
    entry = entries.get(posixpath.join(path, ".zarray"), entries.get(path))
    return entry if isinstance(entry, dict) else None


class Tree:
    """The documents of a store, its arrays, and the files that belong to each."""

    def __init__(self, store: ZarrStore) -> None:
        self.store = store
        if not any(map(store.has, ROOT_DOCUMENTS)):
            advice = "Give the folder of a group or array."
            if store.info.is_folder and (store.location / "manifest").exists():
                advice = "For a corpus, use `rollmill optimize`."
            reason = f"is not a Zarr store: it has no {', '.join(ROOT_DOCUMENTS[:-1])} or zarr.json"
            raise bad_source(store.location, reason, advice)
        self.documents: dict[str, bytes] = {}
        self.arrays: dict[str, Document] = {}
        self.unfinished: set[str] = set()  # Arrays with the work folder of an earlier job.
        listing = list_store(store)
        self._read_documents(listing)
        self.files: dict[str, FilesByKey] = {path: {} for path in self.arrays}  # Within each array's folder.
        self.others: FilesByKey = {}
        for key, file in listing.items():
            if key in self.documents:
                continue
            if WORK in key and WORK in key.split("/"):
                self.unfinished |= {key.partition(WORK)[0].rstrip("/")} & self.arrays.keys()
                continue
            path = key.rpartition("/")[0]
            while path and path not in self.files:
                path = path.rpartition("/")[0]
            if path in self.files:
                self.files[path][key.removeprefix(f"{path}/")] = file
            else:
                self.others[key] = file

    def _read_documents(self, listing: FilesByKey) -> None:
        store = self.store
        keys = [key for key in listing if key.endswith(DOCUMENTS) and posixpath.basename(key) in DOCUMENTS]
        if len(keys) > _MOST_DOCUMENTS:
            raise bad_source(store.location, f"has over {_MOST_DOCUMENTS:,} documents", "Rechunk a group at a time.")
        store.prefetch(keys)
        for key in sorted(keys, key=natural_order):
            self.documents[key] = store.read(key, MAX_JSON_BYTES) or b""
            path, name = posixpath.split(key)
            if name in (".zarray", "zarr.json"):
                document = self.parsed(key)
                if name == ".zarray" or document.get("node_type") == "array":
                    if path in self.arrays:
                        raise store.damage(key, "describes an array that has a .zarray too")
                    self.arrays[path] = document

    def parsed(self, key: str) -> Document:
        return parse_object(self.documents[key], self.store.location, f"{key!r} in")

    def changed_documents(self, changes: Mapping[str, Document]) -> Iterator[tuple[str, bytes]]:
        """Every document, with these changes to arrays. What is deepest comes first, and the root's own last."""
        for key in sorted(self.documents, key=lambda key: (-key.count("/"), key in ROOT_DOCUMENTS)):
            yield key, self._changed_document(key, changes)

    def _changed_document(self, key: str, changes: Mapping[str, Document]) -> bytes:
        folder, name = posixpath.split(key)
        if name not in (".zarray", ".zmetadata", "zarr.json"):
            return self.documents[key]
        document = self.parsed(key)
        if folder in changes and name != ".zmetadata":
            return to_bytes(document | changes[folder])
        is_consolidated = name == ".zmetadata" or document.get("consolidated_metadata")
        if is_consolidated and _change_entries(document, folder, changes):
            return to_bytes(document)
        return self.documents[key]


def _change_entries(consolidated: Document, folder: str, changes: Mapping[str, Document]) -> bool:
    """Apply the changes to the copies that the group in `folder` holds. Returns whether it has any of them."""
    is_changed = False
    for path, fields in changes.items():
        if not folder or f"{path}/".startswith(f"{folder}/"):
            entry = consolidated_entry(consolidated, path[len(folder) :].lstrip("/"))
            if entry:
                entry.update(fields)
                is_changed = True
    return is_changed
