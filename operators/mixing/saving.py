"""A mix as JSON: its settings, and for each part the snapshot, the episodes and the normalizer."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from ..containers.documents import read_object
from ..corpus.reading.selection import Selection
from ..errors import ConflictError, RollmillError, UsageError, describe
from ..model.rows import runs
from ..options import StorageOptions
from ..storage import Location
from ..training.normalizer import Normalizer
from .options import MixSettings, Part, naming_part

_FORMAT = 1
_PLAIN_FIELDS = [field.name for field in fields(Part) if field.name not in ("view", "normalizer")]


@dataclass
class _SavedView:
    _selection: Selection


def mix_to_json(parts: Mapping[str, Part], settings: MixSettings) -> str:
    plain = {"format": _FORMAT, "settings": vars(settings), "parts": {name: _plain(parts[name]) for name in parts}}
    return json.dumps(plain, indent=1, default=_as_json)


def _as_json(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable):
        return list(value)
    return value.item()  # One of NumPy's numbers.


def _plain(part: Part) -> dict[str, object]:
    selection, episodes = part.view._selection, None
    if not selection.is_whole:
        numbers = np.asarray(selection.numbers)
        episodes = [[numbers[first], numbers[end - 1] + 1] for first, end in runs(np.diff(numbers) != 1)]
    return {
        "corpus": str(selection.index.store.root),
        "version": selection.index.snapshot.version,
        "commit": selection.index.snapshot.commit_id,
        **{name: getattr(part, name) for name in _PLAIN_FIELDS},
        "normalizer": json.loads(Normalizer(part.normalizer or {}).to_json()),
        "episodes": episodes,  # Not the condition, as one with `random()` would choose others.
    }


def read_mix(file: Location, options: StorageOptions | None) -> tuple[dict[str, Part], MixSettings]:
    plain, parts = read_object(file), {}
    if plain.get("format") != _FORMAT or "parts" not in plain:
        raise UsageError(f"{file} is not a mix of format {_FORMAT}, which this rollmill reads. Save one with mix.save.")
    try:
        for name, saved in plain["parts"].items():
            with naming_part(name):
                normalizer = Normalizer.from_json(json.dumps(saved["normalizer"]), file)
                view = _SavedView(_selection(name, saved, options))
                parts[name] = Part(view, normalizer=normalizer, **{key: saved[key] for key in _PLAIN_FIELDS})
        return parts, MixSettings(**plain["settings"])
    except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
        if isinstance(error, RollmillError):
            raise
        raise UsageError(f"{file} is not a whole mix ({describe(error)}). Save it again with mix.save.") from error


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
