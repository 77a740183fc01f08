"""The kinds of file that a mapping can name, by their suffixes."""

from __future__ import annotations

from collections.abc import Sequence

from ...errors import bad_source
from ...storage import FileInfo, Location
from ..account import Account
from ..tables import JSON_SUFFIXES, PARQUET_SUFFIXES, suffix_of
from .arrays import Hdf5Fields, ZarrFields
from .file import PICKLE_SUFFIXES, FieldFile, pickle_refusal
from .media import FileSeries, PictureSeries, StepSeries, VideoFields
from .npz import NumpyFields
from .tabular import CsvFields, JsonFields, ParquetFields, TextFields

PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp")
VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".avi", ".webm")
ZARR_DOCUMENTS = (".zgroup", ".zarray", "zarr.json")

_SUFFIXES: dict[type[FieldFile], Sequence[str]] = {
    Hdf5Fields: (".h5", ".hdf5", ".hdf", ".he5"),
    NumpyFields: (".npz", ".npy"),
    ZarrFields: (".zarr", ".zip"),
    ParquetFields: PARQUET_SUFFIXES,
    CsvFields: (".csv", ".tsv"),
    JsonFields: JSON_SUFFIXES,
    TextFields: (".txt",),
    VideoFields: VIDEO_SUFFIXES,
}
KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes}


def open_fields(location: Location, info: FileInfo, account: Account) -> FieldFile:
    """A file, or a folder that is a Zarr hierarchy."""
    suffix = suffix_of(location.name)
    if info.is_folder:
        return ZarrFields(location, info, account)
    if suffix in PICKLE_SUFFIXES:
        raise pickle_refusal(location, "the content")
    if suffix not in KINDS:
        expected = ", ".join([*KINDS, *PICTURE_SUFFIXES])
        raise bad_source(location, "is of a kind that a mapping cannot read", f"Expected one of {expected}.")
    return KINDS[suffix](location, info, account)


def open_series(folder: Location, files: Sequence[FileInfo], account: Account) -> FileSeries:
    """Files that each hold one row, named by their paths below `folder`."""
    if suffix_of(files[0].name) in PICTURE_SUFFIXES:
        return PictureSeries(folder, files, account)
    if suffix_of(files[0].name) in VIDEO_SUFFIXES:
        reason = f"has several videos that match one field, such as {files[0].name} and {files[-1].name}"
        raise bad_source(folder, reason, "Give each a column of its own, or narrow the pattern.")
    return StepSeries(folder, files, account, open_fields)
