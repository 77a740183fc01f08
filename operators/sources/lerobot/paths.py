"""The path templates of `meta/info.json`, and the files that fit them."""

from __future__ import annotations

import posixpath
import re
import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from operator import itemgetter

from ...containers.listing import find_files
from ...errors import bad_content
from ...storage import FileInfo, Location
from .meta import Info, MetaRow, as_whole_number, whole_number

_NUMBER_FORMAT = re.compile(r"([0<>]?\d{0,2}[ds]?)")


class PathTemplate:
    """Finds the files of `data_path` or `video_path`: those that the episode list names, and all that there are."""

    def __init__(self, root: Location, info: Info, name: str) -> None:
        self._root, self._info = root, info
        self._numbers = ["episode_index", "episode_chunk"]
        if info.is_v3:
            self._numbers = ["chunk_index", "file_index"]
        example: dict[str, int | str] = dict.fromkeys(self._numbers, 0)
        if name == "video_path":
            example = {"video_key": "camera", **example}
        template = info.document.get(name)
        if not isinstance(template, str) or not _is_plain(template, example):
            raise bad_content(
                info.file,
                f"{name} should be a path with the fields {', '.join(example)}; found {template!r}",
                "Correct it.",
            )
        self._template = template
        self._unlisted: dict[str, FileInfo | None] = {}  # Files behind links or on the web, once asked for.

    def listed(self, records: Sequence[MetaRow], camera: str | None = None) -> list[FileInfo | str]:
        """Each episode's file, or why it has none."""
        paths = [self._path(record, camera) for record in records]
        unseen = list({path for path in paths if path and path not in self._below and path not in self._unlisted})
        self._unlisted.update(zip(unseen, find_files(self._root, unseen), strict=True))
        found: list[FileInfo | str] = []
        for record, path in zip(records, paths, strict=True):
            file = path and (self._below.get(path) or self._unlisted[path])
            if path is None:
                fields = f"{_list_prefix(camera)}/chunk_index and file_index"
                found.append(f"The episode list gives no file for it in {fields}. Correct that, or skip the episode.")
            elif file:
                found.append(file)
            else:
                missing = f"{self._root / path} is missing. Restore it, or skip the episode."
                found.append(self._by_episode.get((camera, record["episode_index"]), missing))
        return found

    def present(self, camera: str | None = None) -> list[FileInfo]:
        """The files that fit the template, in the order of their numbers."""
        files = [(numbers, file) for key, numbers, file in self._matches() if key == camera]
        return [file for _, file in sorted(files, key=itemgetter(0))]

    def cameras(self) -> set[str]:
        return {key for key, _, _ in self._matches() if key is not None}

    def episodes(self) -> set[int]:
        """The episodes that have a file of their own, as in version 2."""
        if "episode_index" not in self._pattern.groupindex:
            return set()
        return {numbers[0] for _, numbers, _ in self._matches()}

    def _path(self, record: MetaRow, camera: str | None) -> str | None:
        if not self._info.is_v3:
            index = record["episode_index"]
            return self._template.format(video_key=camera, episode_index=index, episode_chunk=index // self._chunk_size)
        prefix = _list_prefix(camera)
        chunk = as_whole_number(record.get(f"{prefix}/chunk_index"))
        file = as_whole_number(record.get(f"{prefix}/file_index"))
        if chunk is None or file is None:
            return None
        return self._template.format(video_key=camera, chunk_index=chunk, file_index=file)

    @cached_property
    def _chunk_size(self) -> int:
        if not self._info.document.get("chunks_size"):
            return 1000
        return whole_number(self._info.document, "chunks_size")

    @cached_property
    def _below(self) -> dict[str, FileInfo]:
        """Every file in the folder that all the paths start with."""
        if not self._root.can_list:
            return {}
        folder = posixpath.dirname(self._template.partition("{")[0])
        files = (replace(file, name=posixpath.join(folder, file.name)) for file in (self._root / folder).files())
        return {file.name: file for file in files}

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        pattern = ""
        for literal, field, _, _ in string.Formatter().parse(self._template):
            pattern += re.escape(literal)
            if field is None:
                continue
            if f"(?P<{field}>" in pattern:
                pattern += "[^/]+"
            elif field == "video_key":
                pattern += "(?P<video_key>[^/]+)"
            else:
                pattern += f"(?P<{field}>[0-9]{{1,15}})"
        return re.compile(pattern)

    def _matches(self) -> Iterator[tuple[str | None, list[int], FileInfo]]:
        """The files that fit the template, each with its camera and numbers. Version 2 has too many to keep these."""
        for match in filter(None, map(self._pattern.fullmatch, self._below)):
            fields = match.groupdict()
            numbers = [int(fields.get(field, 0)) for field in self._numbers]
            yield fields.get("video_key"), numbers, self._below[match.string]

    @cached_property
    def _by_episode(self) -> dict[tuple[str | None, int], FileInfo]:
        """Of several files with an episode's number, that in the last chunk."""
        if "episode_index" not in self._pattern.groupindex:
            return {}
        return {(camera, numbers[0]): file for camera, numbers, file in sorted(self._matches(), key=itemgetter(1))}


def _list_prefix(camera: str | None) -> str:
    if camera is None:
        return "data"
    return f"videos/{camera}"


def _is_plain(template: str, example: Mapping[str, int | str]) -> bool:
    """Whether a template only fills in known fields. Python's can also reach into attributes, and pad to any width."""
    try:
        for _, field, format, _ in string.Formatter().parse(template):
            if field is not None and not (field in example and _NUMBER_FORMAT.fullmatch(format or "")):
                return False
        template.format(**example)
    except ValueError:
        return False
    return True
