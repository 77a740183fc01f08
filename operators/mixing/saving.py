"""A mix as JSON: its settings, and for each part the snapshot, the episodes and the normalizer."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from ..containers.documents import read_object
from ..corpus.reading.selection import Selection
from ..errors import ConflictError, RollmillError, UsageError, describe
from ..model.rows import runs
from ..model.schema import ColumnType
from ..options import StorageOptions
from ..storage import Location
from ..training.normalizer import Normalizer
from .options import MixSettings, Part, naming_part
from .part_reader import PartReader
from .samples import MixedSamples

_FORMAT = 1
_PLAIN_FIELDS = [field.name for field in fields(Part) if field.name not in ("view", "normalizer")]


@dataclass
class _SavedView:
    _selection: Selection


@dataclass(frozen=True)
class MixForm:
    """A mix's names and sizes for one corpus. They hold for any snapshot of it."""

    types: dict[str, ColumnType]  # Of the output columns.
    with_presence: list[str]  # The cameras and the padded vectors.
    columns: dict[str, dict[str, Any]]  # By part.
    datasets: dict[str, list[str]]  # By part.

    @classmethod
    def of(cls, plain: Mapping[str, Any], source: object, corpus: Location) -> MixForm:
        with _reading(plain, source):
            parts = {name: part for name, part in plain["parts"].items() if part["corpus"] == str(corpus)}
            if not parts:
                corpora = ", ".join(dict.fromkeys(part["corpus"] for part in plain["parts"].values()))
                raise UsageError(f"{source} has no part in {corpus}. It reads {corpora}: export one of those.")
            outputs = plain["outputs"]
            return cls(
                {name: ColumnType.of(output["dtype"], output["shape"]) for name, output in outputs.items()},
                [name for name, output in outputs.items() if output["may_be_absent"]],
                {name: dict(part["columns"]) for name, part in parts.items()},
                {name: list(part["datasets"]) for name, part in parts.items()},
            )


def mix_to_json(parts: Mapping[str, Part], settings: MixSettings, samples: MixedSamples) -> str:
    outputs = {
        name: {
            "dtype": samples.types[name].dtype,
            "shape": each.shape,
            "may_be_absent": each.is_camera or each.is_padded,
        }
        for name, each in samples.outputs.items()
    }
    saved = {name: _plain(part, samples.readers[name]) for name, part in parts.items()}
    plain = {"format": _FORMAT, "settings": vars(settings), "outputs": outputs, "parts": saved}
    return json.dumps(plain, indent=1, default=_as_json)


def _as_json(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable):
        return list(value)
    return value.item()  # One of NumPy's numbers.


def _plain(part: Part, reader: PartReader) -> dict[str, object]:
    selection, episodes = part.view._selection, None
    if not selection.is_whole:
        numbers = np.asarray(selection.numbers)
        episodes = [[numbers[first], numbers[end - 1] + 1] for first, end in runs(np.diff(numbers) != 1)]
    return {
        "corpus": str(selection.index.store.root),
        "version": selection.index.snapshot.version,
        "commit": selection.index.snapshot.commit_id,
        "datasets": sorted(reader.windows.placements.dataset_names[id] for id in reader.windows.numbering.by_dataset),
        **{name: getattr(part, name) for name in _PLAIN_FIELDS},
        "normalizer": json.loads(reader.normalizer.to_json()),
        "episodes": episodes,  # Not the condition, as one with `random()` would choose others.
    }


@contextmanager
def _reading(plain: Mapping[str, Any], source: object) -> Iterator[None]:
    if plain.get("format") != _FORMAT or "parts" not in plain:
        raise UsageError(f"{source} is no mix of format {_FORMAT}, which this rollmill reads. Save one with mix.save.")
    try:
        yield
    except RollmillError:
        raise
    except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
        raise UsageError(f"{source} is not a whole mix ({describe(error)}). Save it again with mix.save.") from error


def read_mix(file: Location, options: StorageOptions | None) -> tuple[dict[str, Part], MixSettings]:
    plain, parts = read_object(file), {}
    with _reading(plain, file):
        for name, saved in plain["parts"].items():
            with naming_part(name):
                normalizer = Normalizer.from_json(json.dumps(saved["normalizer"]), file)
                view = _SavedView(_selection(name, saved, options))
                parts[name] = Part(view, normalizer=normalizer, **{key: saved[key] for key in _PLAIN_FIELDS})
        return parts, MixSettings(**plain["settings"])


def _selection(name: str, saved: Mapping[str, Any], options: StorageOptions | None) -> Selection:
    selection = Selection.open(saved["corpus"], saved["version"], options)
    if selection.index.snapshot.commit_id != saved["commit"]:
        raise ConflictError(
            f"Part {name!r} read version {saved['version']} of {saved['corpus']}, and another corpus lies there now. "
            "Put the corpus's new place into the file, or make the mix again."
        )
    if saved["episodes"] is None:
        return selection
    if not all(0 <= start < stop <= len(selection) for start, stop in saved["episodes"]):
        raise IndexError(f"the snapshot has only {len(selection):,} episodes")
    return selection.take(np.concatenate([np.arange(start, stop) for start, stop in saved["episodes"]]))
