"""What a Zarr store holds, and the consolidated copies of its documents."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

from ..containers.documents import MAX_JSON_BYTES, natural_order, parse_object
from ..containers.zarr.array import Document
from ..containers.zarr.store import ZarrStore
from ..errors import SourceError, bad_source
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
    listed = consolidated if "zarr_consolidated_format" in consolidated else consolidated.get("consolidated_metadata")
    entries = listed.get("metadata") if isinstance(listed, dict) else None
    if not isinstance(entries, dict):
        return None
    entry = entries.get(posixpath.join(path, ".zarray"), entries.get(path))
    return entry if isinstance(entry, dict) else None


class Tree:
    def __init__(self, store: ZarrStore) -> None:
        self.store = store
        if not any(map(store.has, ROOT_DOCUMENTS)):
            is_corpus = store.info.is_folder and (store.location / "manifest").exists()
            raise SourceError(
                f"{store.location} is not a Zarr store: it has no {', '.join(ROOT_DOCUMENTS[:-1])} or zarr.json. "
                + ("For a corpus, use `rollmill optimize`." if is_corpus else "Give the folder of a group or array.")
            )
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
                self.files[path][key[len(path) + bool(path) :]] = file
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
            folder, name = posixpath.split(key)
            document = self.parsed(key) if name in (".zarray", ".zmetadata", "zarr.json") else None
            is_changed = False
            if document is not None and folder in changes and name != ".zmetadata":
                document, is_changed = document | changes[folder], True
            elif document is not None and (name == ".zmetadata" or document.get("consolidated_metadata")):
                for path, fields in changes.items():
                    is_below = f"{path}/".startswith(f"{folder}/") or not folder
                    if is_below and (entry := consolidated_entry(document, path[len(folder) :].lstrip("/"))):
                        entry.update(fields)
                        is_changed = True
            yield key, to_bytes(document) if document and is_changed else self.documents[key]
