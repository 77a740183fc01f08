"""The licence that a source states in the header of its data card."""

import re

import yaml

from ..errors import StorageError
from ..storage import Location

_HEADER = re.compile(r"\ufeff?---\s*\n(.*?)\n---", re.DOTALL)
_HEADER_BYTES = 2**16
_MOST_LEVELS = 16


def stated_licence(dataset: Location) -> str | None:
    """For a dataset on the Hub, or a clone of one. A card that cannot be read states nothing."""
    if not (dataset.is_local or dataset.revision):
        return None
    for _ in range(_MOST_LEVELS):  # Up to the top of its repository.
        if dataset.parent.revision:
            dataset = dataset.parent
    try:
        header = _HEADER.match((dataset / "README.md").read(0, _HEADER_BYTES).decode(errors="replace"))
        fields = header and yaml.load(header[1], yaml.BaseLoader)
    except (StorageError, yaml.YAMLError, RecursionError):
        return None
    if not isinstance(fields, dict):
        return None
    stated = fields.get("license")
    if isinstance(stated, list):
        stated = ", ".join(each for each in stated if isinstance(each, str))
    if isinstance(stated, str) and stated:
        return stated
    return None
