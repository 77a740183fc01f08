"""From a source's `mapping` to the format that reads it."""

from dataclasses import replace

from ...operators.containers.fields.kinds import KINDS
from ...operators.containers.tables import suffix_of
from ...operators.sources.mapping.files import names_a_file
from ...operators.sources.mapping.schema import EpisodeMapping
from ...operators.sources.registry import MAPPING
from ...operators.storage import Location
from ..options.adding import SourceOptions


def with_mapping(source: Location, options: SourceOptions) -> SourceOptions:
    """The mapping as an option of the format, so that it is stored with the settings and reaches the workers.

    One that names no file is for robot logs, which are detected as usual, unless the source is a file of fields.
    """
    if options.mapping is None:
        return options
    mapping = EpisodeMapping.load(options.mapping, options.source_options)
    format = options.format
    fields = [part.source for column in mapping.columns.values() for part in column.parts]
    if suffix_of(source.name) in KINDS or any(map(names_a_file, fields)):
        format = format or MAPPING
    format_options = {**(options.format_options or {}), "mapping": mapping.to_plain()}
    return replace(options, mapping=None, format=format, format_options=format_options)
