"""What to convert and how, as plain data that a worker can be sent."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ...operators.codecs.video import VideoColumn
from ...operators.corpus.index.code_settings import setting_for
from ...operators.corpus.index.provenance import Row
from ...operators.corpus.index.schemas import EPISODES
from ...operators.corpus.reading.where import Where, index_columns
from ...operators.corpus.shards.layout import Layout
from ...operators.corpus.writing.batch import describe_episode
from ...operators.corpus.writing.likeness import without_metadata
from ...operators.model.episode import EpisodeData
from ...operators.model.json_values import to_plain
from ...operators.model.roles import DEPTH, Roles, names_colour_of_depth_camera
from ...operators.model.schema import Shapes
from ...operators.sources.discovery import FoundDataset
from ...operators.sources.registry import is_user_code, load_format
from ...operators.sources.source import Entry, Source
from ...operators.transforms import Changes, Transforms

IN_PIECES = "a transform made several episodes of it"  # The reason in its own row, which is filtered.


@dataclass(frozen=True)
class ConvertRecipe:
    """How one dataset is converted."""

    found: FoundDataset
    name: str
    format_options: Mapping[str, Any]
    layout: Layout
    where: str | None
    limit: int | None
    transforms: Transforms = field(default_factory=Transforms)
    namesake: str | None = None  # The source that already has the name which this new one would have got.
    fingerprints: dict[str, None] = field(default_factory=dict)  # Taken on the driver, before the code has run.
    stored_metadata: Mapping[str, Any] = field(default_factory=dict)  # Of the dataset that is added to.
    roles: Roles = field(default_factory=Roles)  # As this run states them.
    overwrite: bool = False
    folder: str = field(default_factory=os.getcwd)  # The driver's, where a worker looks for a format's module.

    def __post_init__(self) -> None:
        if self.fingerprints:
            return
        if is_user_code(self.found.format):
            self.fingerprints.update(setting_for("format", load_format(self.found.format), is_named=True))
        for number, function in enumerate(self.transforms.functions, 1):
            is_named = isinstance(function.code, str)
            if self.transforms.function_version is not None:
                continue  # The version is among the settings, and speaks for the code.
            self.fingerprints.update(setting_for(f"transform #{number}", function.load(), is_named=is_named))

    @property
    def settings(self) -> dict[str, Any]:
        """Everything that decides the stored values, and so must be the same in every run."""
        settings = {
            "format": self.found.format,
            "format_options": self.format_options,
            "images": self.layout.image_settings(),
            "where": self.where,
            "transforms": self.transforms.settings,
            "roles": self.transforms.edits and self.roles.stated,  # They decide how pictures are edited.
        }
        return {name: to_plain(value) for name, value in settings.items() if value} | self.fingerprints

    def with_roles(self, source_metadata: Mapping[str, Any], stored_shapes: Shapes) -> ConvertRecipe:
        """The recipe with all that is known of roles: from the source, the stored dataset, and lastly this run."""
        rename = self.transforms.rename
        roles = Roles.in_metadata(source_metadata).renamed(rename)
        roles |= Roles.in_metadata(self.stored_metadata)
        roles |= self.roles.renamed(rename)
        # Stored without a role, these were edited as depth by an earlier version. The rest must match them.
        edited_as_depth = Roles({name: DEPTH for name in stored_shapes if names_colour_of_depth_camera(name)})
        fps = source_metadata.get("fps", self.stored_metadata.get("source_fps", self.stored_metadata.get("fps")))
        transforms = self.transforms.for_dataset(self.name, fps, edited_as_depth | roles)
        return replace(self, layout=replace(self.layout, roles=roles), transforms=transforms)

    def selects(self, where: Where, episode: EpisodeData) -> bool:
        return bool(where.test(index_columns(EPISODES.rows([describe_episode(episode)[0]]), self.name))[0])

    def open(self) -> Source:
        options = dict(self.format_options)
        if self.found.member is not None:
            options["member"] = self.found.member
        source = load_format(self.found.format, self.folder)(self.found.location, options)
        source.stored_metadata = self.stored_metadata
        return source

    def read(self, source: Source, entry: Entry, changes: Changes | None = None) -> list[EpisodeData]:
        """One episode as it will be stored, or its pieces. What the transforms did is added to `changes`."""
        episode = source.read(entry)
        episode.key = entry.key
        episode.check_rows()
        for name, column in episode.columns.items():
            if isinstance(column, VideoColumn) and any(clip.file.table.is_turned for clip in column.clips):
                source.account.warn(f"{name!r} is tagged to be shown rotated or mirrored. It is kept as it is stored.")
        return self.transforms.apply(episode, changes or Changes())


def comparable(episode: EpisodeData, source: Source, row: Row) -> EpisodeData:
    """An episode that was read again, without the metadata that its format did not yet give when `row` was stored."""
    if not source.later_metadata:
        return episode
    stored = {*json.loads(row["metadata"] or "{}"), *(row["shard_metadata"] or ())}
    return without_metadata(episode, set(source.later_metadata) - stored)
