"""What an export that was told to stop leaves, so that the same command goes on from there."""

from __future__ import annotations

import base64
import io
import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from ...errors import MissingFileError
from ...model.columns import Array
from ...rechunk.files import list_folder
from ...storage import Location, local
from ..contents import Notes
from ..target import ExportPart, Target, Written

_ARRAY = "\0npy"


class SavedProgress:
    """It serves once, and only the same job with the same files: a run that is killed or fails starts afresh."""

    def __init__(self, file: Location, identity: str, target: Target) -> None:
        self._file, self._identity, self._target = file, identity, target

    def save(self, written: Sequence[Written]) -> bool:
        """Keep the results of the first pieces. Returns whether the format can go on from them."""
        details = self._target.pause([each.details for each in written])
        if details is None:
            return False
        saved = {
            "identity": self._identity,
            "files": self._files(),
            "pieces": [
                {"units": each.units, "notes": asdict(each.notes), "parts": each.parts, "kept": each.kept}
                for each in written
            ],
            "details": details,
        }
        self._file.write(json.dumps(saved, default=_encode_array).encode())
        return True

    def take(self) -> list[Written]:
        """The results that were saved, if they still hold."""
        try:
            saved = json.loads(self._file.read(), object_hook=_decode_array)
        except (MissingFileError, ValueError):
            return []
        self._file.remove()
        if saved["identity"] != self._identity or not saved["files"].items() <= self._files().items():
            return []
        pieces = zip(saved["pieces"], self._target.resume(saved["details"]), strict=True)
        written = []
        for piece, details in pieces:
            parts = {digest: ExportPart(*part) for digest, part in piece["parts"].items()}
            written.append(Written(piece["units"], Notes(**piece["notes"]), details, parts, piece["kept"]))
        return written

    def _files(self) -> dict[str, str]:
        """The version of each file that was written so far."""
        places = self._target.places
        folders = {"scratch": places.scratch}
        if not self._target.is_one_file(places.final):
            folders |= {entry: places.draft / entry for entry in self._target.entries}
        versions = {}
        for label, folder in folders.items():
            info = folder.info()
            if info and not info.is_folder:
                versions[label] = info.version
            for name, file in list_folder(folder).items():
                if not local.is_half_written(name):
                    versions[f"{label}/{name}"] = file.version
        return versions


def _encode_array(array: Array) -> dict[str, str]:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return {_ARRAY: base64.b64encode(buffer.getvalue()).decode()}


def _decode_array(value: dict[str, Any]) -> object:
    if _ARRAY not in value:
        return value
    return np.load(io.BytesIO(base64.b64decode(value[_ARRAY])), allow_pickle=False)
