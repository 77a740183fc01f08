"""Whole folders of small files."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from ..containers.zarr.store import File, ZarrStore
from ..errors import bad_source
from ..storage import Location, failures
from ..storage.local import is_half_written

WORK = ".rollmill-rechunk"  # The folder that holds what an unfinished job needs.
PART_BYTES = 64 * 2**20


FilesByKey: TypeAlias = dict[str, File]
Sizes: TypeAlias = dict[str, int]


def list_folder(folder: Location, *, follow_links: bool = True) -> FilesByKey:
    """Every file below. Links are followed, as zarr follows them."""
    if not folder.is_local:
        return {file.name: File(file.size, file.version) for file in folder.files()}
    if not os.path.isdir(folder.path):
        return {}
    try:
        return dict(_walk(folder.path, "", (), follow_links))
    except OSError as error:
        raise failures.explain(error, "list", error.filename or folder) from error


def _walk(path: str, prefix: str, above: tuple[str, ...], follow_links: bool) -> Iterator[tuple[str, File]]:
    real = os.path.realpath(path)
    if real in above:
        raise bad_source(path, "is a link to a folder that holds it", "Remove the link.")
    with os.scandir(path) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=follow_links):
                yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real), follow_links)
                continue
            try:
                facts = entry.stat(follow_symlinks=follow_links)
            except FileNotFoundError:
                if is_half_written(entry.name):
                    continue  # A worker has just given it its name.
                raise
            yield prefix + entry.name, File(facts.st_size, f"{facts.st_size}:{facts.st_mtime_ns}")


def list_store(store: ZarrStore) -> FilesByKey:
    if store.info.is_folder:
        return list_folder(store.location)
    return store.files()


def read_parts(store: ZarrStore, key: str, size: int) -> Iterator[bytes]:
    """A file of any size, in parts where the store allows that."""
    for start in range(0, size or 1, PART_BYTES):
        data = None
        if size > PART_BYTES:
            data = store.read_part(key, start, start + PART_BYTES)
        is_whole = data is None and not start
        if is_whole:
            data = store.read(key, size)
        if data is None:
            raise store.damage(key, "vanished while it was read")
        yield data
        if is_whole:
            return


def copy_large_file(store: ZarrStore, key: str, size: int, target: Location) -> None:
    with target.writing() as path, path.open("wb") as file:
        file.writelines(read_parts(store, key, size))


def copy_in_stages(draft: Location, place: Location, *stages: list[str]) -> None:
    """Copy a draft's files. Each stage is safely stored before the next, so what readers look for can be last."""
    for keys in stages:
        draft.for_each(keys, lambda key: (draft / key).copy(place / key))
        place.sync_files(keys)


def move_files(source: Location, target: Location, keys: list[str]) -> None:
    source.for_each(keys, lambda key: (source / key).move(target / key))


def remove_half_written(folder: Location) -> None:
    """Remove what a killed run, or a worker that was stopped, left on a disk. A bucket has no such files."""
    if folder.is_local:
        remove_files(folder, filter(is_half_written, list_folder(folder, follow_links=False)))


def remove_files(folder: Location, keys: Iterable[str]) -> None:
    """Folders that this empties go too."""
    keys = list(keys)
    folder.for_each(keys, lambda key: (folder / key).remove())
    if folder.is_local:
        inner = {key[:at] for key in keys for at, character in enumerate(key) if character == "/"}
        for path in sorted(inner, reverse=True):
            with contextlib.suppress(OSError):
                os.rmdir((folder / path).path)
