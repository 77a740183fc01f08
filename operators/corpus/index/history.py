"""The chain of snapshots in `manifest/`: finding, loading and starting it."""

import os
import re
from functools import partial

from ...errors import CorpusError, ExpiredError, MissingFileError, NotFoundError, UsageError, file_error
from ...options import Place, StorageOptions
from ...storage import Location
from ..files.store import CorpusFiles
from .snapshot import Snapshot

_SNAPSHOT_NAME = re.compile(r"\d{10}\.json")
_VERSION = re.compile(r"[0-9]{1,18}")
_NAMES_PER_LISTING = 100
# Looking at several neighbours keeps one lost file from passing for the end of the chain.
_LOCAL_PROBES = 16
_HARMLESS_FILES = (".DS_Store", "lost+found", ".keep", ".gitkeep", "Thumbs.db")


def snapshot_location(store: CorpusFiles, version: int) -> Location:
    return store.root / f"manifest/{version:010d}.json"


def version_of(name: str) -> int | None:
    """The version in the name of a file in `manifest/`."""
    if not _SNAPSHOT_NAME.fullmatch(name):
        return None
    return int(name[:10])


def load(store: CorpusFiles, version: int) -> Snapshot:
    location = snapshot_location(store, version)
    try:
        snapshot = Snapshot.from_bytes(location.read(), location)
    except MissingFileError as error:
        advice = "Restore it from a copy; snapshots are never removed."
        raise file_error(CorpusError, location, "is missing", advice) from error
    if snapshot.version != version:
        reason = f"is damaged: it holds version {snapshot.version}"
        raise file_error(CorpusError, location, reason, "Restore it from a copy.")
    return snapshot


def newest_version(store: CorpusFiles, known: int = -1) -> int:
    """The highest version, or -1 if there is none, in a number of requests that grows with its logarithm."""
    newest, missing, stride = known, None, 0
    while missing is None or newest + 1 < missing:
        if missing is None:
            after = newest + stride
        else:
            after = (newest + missing - 1) // 2
        found, may_be_more = _versions_after(store, after)
        if found and not may_be_more:
            return found[-1]
        if found:
            newest, stride = found[-1], 8 * (found[-1] - known)
        else:
            missing = after + 1
    return newest


def _versions_after(store: CorpusFiles, after: int) -> tuple[list[int], bool]:
    """Some of the versions that follow, and whether there may be more."""
    last_name = ""
    if after >= 0:
        last_name = f"{after:010d}.json"
    page = (store.root / "manifest").files_after(last_name, _NAMES_PER_LISTING)
    if page is not None:
        listed = [version_of(file.name) for file in page]
        return [version for version in listed if version is not None], len(page) == _NAMES_PER_LISTING
    if store.root.is_local:
        versions = range(after + 1, after + 1 + _LOCAL_PROBES)
        return [version for version in versions if os.path.exists(snapshot_location(store, version).path)], True
    if snapshot_location(store, after + 1).exists():
        return [after + 1], True
    return [], True


def latest(store: CorpusFiles, known: Snapshot | None = None) -> Snapshot:
    """The newest snapshot. One that is `known` shortens the search."""
    version = newest_version(store, known.version if known else -1)
    if version < 0:
        found = "nothing"
        if store.root.children():
            found = "files, but no manifest/0000000000.json"
        raise NotFoundError(f"There is no corpus at {store.root}: found {found}. Check the path.")
    if known and known.version == version:
        return known
    return load(store, version)


def latest_or_none(store: CorpusFiles) -> Snapshot | None:
    """The newest snapshot, or None where a corpus may be started. A place that holds other files is refused."""
    if not store.root.store.can_create:
        raise store.root.store.no_home(store.root.path)
    if newest_version(store) < 0:
        info = store.root.info()
        if info and not info.is_folder:
            raise file_error(CorpusError, store.root, "is a file", "A corpus needs a new or empty folder, given last.")
        others = [child.name for child in store.root.children() if child.name not in _HARMLESS_FILES]
        others = [name for name in others if not (name.startswith(".") and name.endswith(".tmp"))]  # Our own.
        if others == ["manifest"]:  # A rival may be writing the first snapshot.
            others = [child.name for child in (store.root / "manifest").children() if not child.name.startswith(".")]
        if not others:
            return None
        if newest_version(store) < 0:
            reason = f"is not a corpus, and holds other files, such as {others[0]!r}"
            raise file_error(CorpusError, store.root, reason, "Nothing was written. Choose a new or empty folder.")
    return latest(store)


def parse_address(place: Place | Location, options: StorageOptions | None) -> tuple[CorpusFiles, str | None]:
    """Split `CORPUS@VERSION`. A corpus whose own name has an `@` is taken as it is."""
    location = Location.parse(place, options)
    name, separator, label = location.name.rpartition("@")
    if not (name and separator and label) or newest_version(CorpusFiles(location)) >= 0:
        return CorpusFiles(location), None
    return CorpusFiles(location.parent / name), label


def store_for_writing(place: Place, options: StorageOptions | None) -> CorpusFiles:
    store, label = parse_address(place, options)
    if label is None:
        return store
    if newest_version(store) >= 0:
        raise UsageError(f"{store.root}@{label} names a snapshot, which cannot change. Leave out '@{label}'.")
    return CorpusFiles(Location.parse(place, options))


def resolve(store: CorpusFiles, label: int | str | None) -> Snapshot:
    """The snapshot with that version or tag, or the newest, which `store` is then taken to be reading."""
    newest = latest(store)
    version = newest.version
    if label is not None:
        version = version_named(store, newest, label)
    pin(store, version)
    if version == newest.version:
        return newest
    return load(store, version)


def version_named(store: CorpusFiles, newest: Snapshot, label: int | str) -> int:
    """The version for a number or a tag. One that has expired is refused."""
    text = str(label)
    if _VERSION.fullmatch(text):
        version = int(text)
    else:
        version = newest.tags.get(text, -1)
    if not 0 <= version <= newest.version:
        tags = ""
        if newest.tags:
            tags = f", and its tags are {list(newest.tags)[:10]}"
        raise NotFoundError(
            f"{store.root} has no snapshot {label!r}: its versions are 0 to {newest.version}{tags}. See `rollmill log`."
        )
    _refuse_expired(version, store, newest)
    return version


def pin(store: CorpusFiles, version: int) -> CorpusFiles:
    """Make the store say so if a file is missing because this version has expired."""
    store.when_missing = partial(_refuse_expired, version)
    return store


def _refuse_expired(version: int, store: CorpusFiles, newest: Snapshot | None = None) -> None:
    expiry = (newest or latest(store)).expiry
    if expiry.covers(version):
        raise ExpiredError(
            f"Version {version} of {store.root} has expired: `gc` kept only tagged versions before "
            f"{expiry.versions_before}. Open the corpus again. To keep a version for long, `rollmill tag` it."
        )
