"""The options of the jobs that write files for other tools."""

from dataclasses import KW_ONLY
from typing import Annotated, Protocol, runtime_checkable

from ...operators.exports.registry import EXPORTS
from ...operators.options import Argument, Flag, KeyValues, PerColumn, Place, StorageOptions, Switch
from ...operators.options.layout import ArrayOptions, ChunkOptions
from .shared import ConditionOrView, CorpusAccess, DryRun, Overwrite, RunOptions, SnapshotUrl, SourceAccess


@runtime_checkable
class OpenMix(Protocol):
    """What `rollmill.mix` gives."""

    _saved: str


class ExportOptions(ChunkOptions, CorpusAccess, DryRun, RunOptions):
    """Write episodes in another tool's format, and say what that could not hold."""

    url: SnapshotUrl
    dest: Annotated[
        Place,
        Argument("DEST", "A file for robomimic or a .zip, else a folder; or a URL, such as hf://datasets/ME/NAME."),
    ]
    _: KW_ONLY
    format: Annotated[str, Flag("F", f"One of {', '.join(EXPORTS.built_in)}.", choices=lambda: EXPORTS.names())]
    where: ConditionOrView = None
    images: Annotated[
        PerColumn | None,
        Flag(
            "[PATTERN=]CODEC",
            "lossless; jpeg2000[:LEVEL] for Zarr; video[:CODEC[:CRF]] for LeRobot; jpeg[:QUALITY] for RLDS.",
            repeated=True,
        ),
    ] = None
    fps: Annotated[float | None, Flag("HZ", "Steps a second, for LeRobot.")] = None
    mix: Annotated[Place | OpenMix | None, Flag("FILE", "A saved mix, whose column names and sizes to use.")] = None
    overwrite: Overwrite = False
    update: Annotated[bool, Switch("Bring the export at DEST up to date, writing only what changed.")] = False
    dest_options: Annotated[
        StorageOptions | None, KeyValues("An fsspec option for DEST. By default, the corpus's.", "--dest-option")
    ] = None


class CardOptions(CorpusAccess):
    """Write a data card: sources, licences, counts, columns, edits and the snapshot."""

    url: SnapshotUrl
    _: KW_ONLY
    where: ConditionOrView = None
    output: Annotated[Place | None, Flag("FILE", "Write the Markdown there, and do not print it.")] = None
    title: Annotated[str | None, Flag("TEXT", "By default, the corpus's name.")] = None
    licence: Annotated[str | None, Flag("ID", "Of the whole, such as mit. By default, what all sources state.")] = None
    overwrite: Overwrite = False


class RechunkOptions(ArrayOptions, SourceAccess, DryRun, RunOptions):
    """Give a plain Zarr store new chunks or a new compressor. In place, nothing else may use it meanwhile."""

    source: Annotated[Place, Argument("ZARR", "A Zarr group or array: a folder, zip or URL.")]
    dest: Annotated[Place | None, Argument("[DEST]", "A new store. Without it, in place.")] = None
    _: KW_ONLY
    check: Annotated[bool, Switch("Read back every new chunk of DEST, as is done in place.")] = False
    overwrite: Overwrite = False
    storage_options: Annotated[
        StorageOptions | None, KeyValues("An fsspec option for the store that is written.", "--storage-option")
    ] = None
