"""Telling whether a source still is what was planned, without a clock."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np
import xxhash

from ..containers.listing import fingerprint
from ..model.columns import Array
from ..model.rows import places_among
from .blame import is_source_fault
from .source import Entry, Source


class Listing:
    """The version of each entry of a source, as two hashes."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        hashes = array("Q")
        for entry in entries:
            hashes.extend((_hash(entry.key), _hash(entry.version) | 1))
        keys, versions = np.frombuffer(hashes, np.uint64).reshape(-1, 2).T
        order = np.argsort(keys)
        self._keys, self._versions = keys[order], versions[order]

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, key: object) -> bool:
        return bool(self.slots([str(key)])[0] >= 0)

    @property
    def may_repeat_a_key(self) -> bool:
        return bool((self._keys[1:] == self._keys[:-1]).any())

    def equals(self, other: Listing) -> bool:
        return np.array_equal(self._keys, other._keys) and np.array_equal(self._versions, other._versions)

    def slots(self, keys: Sequence[str]) -> Array:
        """For each key a number below the listing's length, or -1 if it is not listed."""
        return places_among(_hashes(keys), self._keys)

    def versions(self, keys: Sequence[str]) -> Array:
        """Zero for a key that is not listed."""
        slots, versions = self.slots(keys), np.zeros(len(keys), np.uint64)
        versions[slots >= 0] = self._versions[slots[slots >= 0]]
        return versions

    def lists_otherwise(self, keys: Sequence[str], versions: Sequence[str]) -> Array:
        """For each key, whether it is listed with another version than this."""
        listed = self.versions(keys)
        return np.asarray((listed != 0) & (listed != _hashes(versions) | np.uint64(1)))


@dataclass
class Watch:
    """The version of each episode of a source, as planned and as of the last look."""

    files: str | None = None  # A fingerprint of their versions, from before the episodes were listed.
    planned: Listing = field(default_factory=Listing)
    _seen: Listing | None = None  # Where a later look has listed them again.

    def note_files(self, source: Source) -> None:
        """A run that may find nothing to do need not call this. If it does find work, its first look plans again."""
        self.files = _files_of(source)

    @property
    def files_as_planned(self) -> str | None:
        """A fingerprint of files that give the planned episodes, if one is known."""
        if self.files == fingerprint([]) or not (self._seen is None or self._seen.equals(self.planned)):
            return None
        return self.files

    def changed(self, keys: Sequence[str]) -> set[str]:
        """Those of the keys that the last look did not show as planned."""
        if self._seen is None:
            return set()
        return set(compress(keys, self._seen.versions(keys) != self.planned.versions(keys)))

    def look_again(self, open: Callable[[], Source]) -> None:
        """Plan again, if any file has changed. A source that cannot be read now vouches for no episode."""
        try:
            with open() as source:
                files = _files_of(source)
                if files != self.files:
                    self.files, self._seen = files, Listing(source.plan().entries)
        except Exception as error:
            if not is_source_fault(error):
                raise
            self.files, self._seen = None, Listing()


def _files_of(source: Source) -> str:
    return fingerprint(sorted(source.file_versions().items()))


def _hashes(texts: Sequence[str]) -> Array:
    return np.fromiter(map(_hash, texts), np.uint64, len(texts))


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(str(text).encode(errors="surrogatepass"))
