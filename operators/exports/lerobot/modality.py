"""GR00T's `modality.json`, which names cameras, annotations and slices of vectors."""

from __future__ import annotations

from typing import Any

from ...codecs.chunk import VIDEO
from ...containers.documents import lookup
from ..contents import Contents, Notes
from .features import COUNTERS, IMAGE, ExportedFeature, source_features

MODALITY_FILE = "meta/modality.json"
# The feature that an entry of each section means, unless it has an `original_key`.
_DEFAULT_KEYS = {
    "state": "observation.state",
    "action": "action",
    "video": "observation.images.{}",
    "annotation": "annotation.{}",
}


def describe_modality(contents: Contents, features: dict[str, ExportedFeature], notes: Notes) -> dict[str, Any] | None:
    """The entries of the sources' files that hold for every exported episode, or None if there are none."""
    sources = [record.metadata for record in contents.records.values()]
    if not any("modality" in source or "source_modality" in source for source in sources):
        return None
    if not all(isinstance(source.get("modality"), dict) for source in sources):
        notes.left_out[MODALITY_FILE] = "not every dataset has one, or --rotation changed the vectors that it slices"
        return None
    first, *others = (_entries(source, features) for source in sources)
    modality: dict[str, Any] = {}
    for (section, name), entry in first.items():
        if entry is not None and all(other.get((section, name)) == entry for other in others):
            modality.setdefault(section, {})[name] = entry
    places = {place for entries in (first, *others) for place in entries}
    lost = sorted(f"{section}.{name}" for section, name in places if name not in modality.get(section, ()))
    why = "their columns were changed or are not exported, or the datasets disagree"
    if lost and modality:
        notes.left_out[f"entries of {MODALITY_FILE}"] = f"{', '.join(lost)}: {why}"
    elif lost:
        notes.left_out[MODALITY_FILE] = f"none of its entries holds: {why}"
    return modality or None


def _entries(source: dict[str, Any], features: dict[str, ExportedFeature]) -> dict[tuple[str, str], Any]:
    """A dataset's entries by section and name, as they must read in the export. None for one that no longer holds."""
    origins = source_features(source)
    exported = {origins[each.column].key: key for key, each in features.items() if each.column in origins}
    entries: dict[tuple[str, str], Any] = {}
    for section, named in source["modality"].items():
        if not isinstance(named, dict):
            entries[section, ""] = None
            continue
        for name, entry in named.items():
            entries[section, name] = None
            old_key = str(lookup(entry, "original_key") or _DEFAULT_KEYS.get(section, "").format(name))
            if old_key in COUNTERS:
                entries[section, name] = entry
            elif old_key in exported and isinstance(entry, dict):
                key = exported[old_key]
                feature = features[key]
                is_camera = feature.kind in (IMAGE, VIDEO)
                if is_camera or section == "annotation" or origins[feature.column].describes(feature.type):
                    entries[section, name] = dict(entry)
                    if key != old_key:
                        entries[section, name]["original_key"] = key
    return entries
