"""What `meta/` says: the features, the episodes, the tasks and where their files are."""

from __future__ import annotations

import re
import string
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...errors import MissingFileError, SourceError
from ...storage import FileInfo, Location
from ..documents import MAX_JSON_BYTES, parse_object, read_object, read_text
from ..parquet_file import ParquetFile

VERSIONS = ("v2.0", "v2.1", "v3.0")
_NUMBER_FORMAT = re.compile(r"([0<>]?\d{0,2}[ds]?)")


@dataclass(frozen=True)
class Info:
    """`meta/info.json`."""

    file: Location
    document: dict[str, Any]

    @classmethod
    def read(cls, root: Location) -> Info:
        file = root / "meta/info.json"
        try:
            info = cls(file, read_object(file))
        except MissingFileError:
            if not (root / "meta_data").exists():
                raise
            info = cls(root / "meta_data", {"codebase_version": "v1"})
        info._check()
        return info

    def _check(self) -> None:
        get = self.document.get
        if get("codebase_version") not in VERSIONS:
            raise SourceError(
                f"{self.file} is of LeRobot's format {get('codebase_version')!r}; expected {', '.join(VERSIONS)}. "
                "Convert it with LeRobot's own scripts."
            )
        if get("storage_format") not in (None, "lerobot"):
            raise SourceError(
                f"{self.file} has the storage format {get('storage_format')!r}; expected Parquet and MP4 files "
                "('lerobot'). Save it in that format."
            )
        features = get("features")
        if not isinstance(features, dict) or not all(isinstance(feature, dict) for feature in features.values()):
            raise SourceError(f"{self.file} should describe each feature with an object under 'features'. Restore it.")
        if type(get("fps")) not in (int, float) or not 0 < self.fps < 1e9:
            raise SourceError(f"{self.file} should give an 'fps' above zero, found {get('fps')!r}. Correct it.")

    @property
    def is_v3(self) -> bool:
        return bool(self.document["codebase_version"] == "v3.0")

    @property
    def fps(self) -> float:
        return float(self.document["fps"])

    @property
    def features(self) -> dict[str, dict[str, Any]]:
        features: dict[str, dict[str, Any]] = self.document["features"]
        return features

    @property
    def cameras(self) -> list[str]:
        return [key for key, feature in self.features.items() if feature.get("dtype") == "video"]

    def settings(self, key: str) -> dict[str, Any]:
        feature = self.features.get(key, {})
        settings = feature.get("info") or feature.get("video_info")
        return settings if isinstance(settings, dict) else {}

    def path(self, episode: dict[str, Any], camera: str | None = None) -> str:
        """Where an episode's rows are, or one camera's frames."""
        name = "data_path" if camera is None else "video_path"
        values: dict[str, Any] = {} if camera is None else {"video_key": camera}
        if self.is_v3:
            prefix = "data" if camera is None else f"videos/{camera}"
            values |= {field: whole_number(episode, f"{prefix}/{field}") for field in ("chunk_index", "file_index")}
        else:
            index = episode["episode_index"]
            chunk = whole_number(self.document, "chunks_size") if self.document.get("chunks_size") else 1000
            values |= {"episode_index": index, "episode_chunk": index // chunk}
        template = self.document.get(name)
        try:
            # Python's templates can also reach into attributes, and pad to any width.
            if isinstance(template, str) and all(
                field is None or (field in values and _NUMBER_FORMAT.fullmatch(format or ""))
                for _, field, format, _ in string.Formatter().parse(template)
            ):
                return template.format(**values)
        except ValueError:
            pass
        raise SourceError(
            f"In {self.file}, {name} should be a path with the fields {', '.join(values)}; found {template!r}. "
            "Correct it."
        )


def whole_number(record: dict[str, Any], field: str) -> int:
    value = record.get(field)
    if not isinstance(value, int | float) or not 0 <= value < 2**53 or value % 1:
        raise SourceError(f"Expected a whole number for {field!r} in meta/, found {value!r}. Correct it.")
    return int(value)


def read_episodes(root: Location, info: Info) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """The episodes in order, and why each file of the episode list that cannot be read cannot."""
    episodes, faults = [], {}
    if info.is_v3:
        folder = root / "meta/episodes"
        files = [file for file in folder.files() if re.fullmatch(r"[^/]+/[^./][^/]*\.parquet", file.name)]
        if not files and info.document.get("total_episodes"):
            raise SourceError(f"{folder} has no list of episodes. Restore it: the recorder may not have finished.")
        for file in files:
            try:
                episodes += parquet_records(folder / file.name, file)
            except SourceError as error:
                faults[f"meta/episodes/{file.name}"] = str(error)
    else:
        episodes = list(json_lines(root / "meta/episodes.jsonl"))
    by_index: dict[int, dict[str, Any]] = {}
    for episode in episodes:
        index = episode["episode_index"] = whole_number(episode, "episode_index")
        if by_index.setdefault(index, episode) != episode:
            raise SourceError(f"{root / 'meta'} lists episode {index} twice, and differently. Remove one of them.")
    return [by_index[index] for index in sorted(by_index)], faults


def read_tasks(root: Location, info: Info) -> dict[int, str]:
    if info.is_v3:
        file = root / "meta/tasks.parquet"
        if (found := file.info()) is None:
            raise MissingFileError(f"Cannot read {file}: there is no such file. Restore it.")
        records = parquet_records(file, found)
    else:
        records = list(json_lines(root / "meta/tasks.jsonl"))
    texts = [record.get("task", record.get("__index_level_0__")) for record in records]
    if not all(isinstance(text, str) for text in texts):
        raise SourceError(f"Expected text for every task in {root / 'meta'}, found a task without. Restore the file.")
    return {whole_number(record, "task_index"): str(text) for record, text in zip(records, texts, strict=True)}


def parquet_records(location: Location, info: FileInfo) -> list[dict[str, Any]]:
    file = ParquetFile(location, info)
    fields = file.read(tuple(path for path in file.types if not path[0].startswith("stats/")))
    names = [".".join(path) for path in fields]
    columns = [array.to_pylist() for array in fields.values()]
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def json_lines(file: Location) -> Iterator[dict[str, Any]]:
    content = read_text(file, 4 * MAX_JSON_BYTES + 1)
    if len(content) > 4 * MAX_JSON_BYTES:
        raise SourceError(f"{file} is over {4 * MAX_JSON_BYTES:,} bytes, the limit for a list. Split the dataset.")
    for number, line in enumerate(content.splitlines(), 1):
        if line.strip():
            yield parse_object(line, f"Line {number} of {file}")


def splits_of(info: Info, indices: list[int]) -> dict[int, tuple[str, ...]] | None:
    """Each episode's splits, or None unless they cover exactly the episodes that there are."""
    declared = info.document.get("splits")
    if not isinstance(declared, dict) or not indices:
        return None
    spans = {name: re.fullmatch(r"(\d{1,15}):(\d{1,15})", str(span)) for name, span in declared.items()}
    ranges = {name: range(int(span[1]), int(span[2])) for name, span in spans.items() if span}
    splits = {index: tuple(name for name, span in ranges.items() if index in span) for index in indices}
    fits = len(ranges) == len(declared) and all(span.stop <= indices[-1] + 1 for span in ranges.values())
    return splits if fits and all(splits.values()) else None
