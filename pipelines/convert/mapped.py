"""From a source's `mapping` to the format that reads it."""

from dataclasses import replace

from ...operators.sources.mapping.files import names_a_file
from ...operators.sources.mapping.schema import EpisodeMapping
from ...operators.sources.registry import MAPPING
from ..options.adding import SourceOptions


def with_mapping(options: SourceOptions) -> SourceOptions:
    """The mapping as an option of the format, so that it is stored with the settings and reaches the workers.

    One that names no file is for robot logs, which are detected as usual.
    """
    if options.mapping is None:
        return options
    mapping = EpisodeMapping.load(options.mapping, options.source_options)
    format = options.format
    if any(names_a_file(part.source) for column in mapping.columns.values() for part in column.parts):
        format = format or MAPPING
    format_options = {**(options.format_options or {}), "mapping": mapping.to_plain()}
    return replace(options, mapping=None, format=format, format_options=format_options)
