"""`scan`: what a source holds, and a mapping to convert it with."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import yaml

from ...operators.errors import ConflictError, SourceError, UsageError
from ...operators.model.columns import as_column
from ...operators.sources.discovery import FoundDataset, discover
from ...operators.sources.mapping.draft import scan_files
from ...operators.sources.mapping.scan import Scan, SupportsScan
from ...operators.sources.registry import load_format
from ...operators.storage import Location
from ..options.looking import ScanOptions
from ..reports.looking import ScanReport
from ..runtime.job import job

_GENERIC_FORMATS = ("npz", "d4rl")  # Home-made files often pass for these, and may still want a mapping.


@job(ScanOptions)
def scan(options: ScanOptions) -> ScanReport:
    """The fields or topics of a source, with a draft of the `mapping` that `convert` takes."""
    source = Location.parse(options.source, options.source_options)
    output = None
    if options.output is not None:
        output = Location.parse(options.output, options.source_options)
        if output.exists() and not options.overwrite:
            raise ConflictError(f"{output} exists, and may hold your edits. Choose another file, or use --overwrite.")
    discovery = discover(source, None, output or Location("file", "/dev/null"))
    datasets, info = discovery.datasets, source.info()
    if info and all(found.format in _GENERIC_FORMATS for found in datasets):
        found = scan_files(source, info)
    elif datasets:
        found = _scan_dataset(datasets[0])
    else:
        raise next(iter(discovery.broken.values()))
    text = None
    if found.mapping:
        text = _as_yaml(found.mapping, found.notes)
    if output:
        if text is None:
            raise UsageError(f"There is no mapping to write for {source}. Leave out --output to see why.")
        output.write(text.encode())
    return {
        "status": "done",
        "source": str(source),
        "format": next((each.format for each in datasets), None),
        "datasets": len(datasets),
        "episodes": found.episodes,
        "fields": found.fields,
        "mapping": found.mapping,
        "draft": text,
        "notes": found.notes,
        "output": None if output is None else str(output),
    }


def _scan_dataset(found: FoundDataset) -> Scan:
    options = {}
    if found.member is not None:
        options["member"] = found.member
    with load_format(found.format)(found.location, options) as source:
        if isinstance(source, SupportsScan):
            return source.scan()
        plan = source.plan()
        if not plan.entries:
            raise SourceError(f"{found.location} holds no episodes. Check that it was written completely.")
        columns = {name: as_column(rows) for name, rows in source.read(plan.entries[0]).columns.items()}
        rate = plan.metadata.get("fps")
        return Scan(
            [
                {"name": name, "type": str(each.type), "count": len(each), "rate": rate}
                for name, each in columns.items()
            ],
            len(plan.entries),
            notes=[*source.account.guesses, *source.account.warnings],
        )


class _DraftDumper(yaml.SafeDumper):
    """Writes names from the data so that a mapping reads them back as they are."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        is_plain = data.replace("/", "").replace("_", "").isalnum() and data[0].isalpha()
        node = super().represent_str(data.replace("${", "$${"))
        if not is_plain:
            node.style = '"'
        if "$" in data:
            node.style = "'"
        return node


_DraftDumper.add_representer(str, _DraftDumper.represent_str)


def _as_yaml(mapping: Mapping[str, Any], notes: list[str]) -> str:
    comments = "".join(f"# {' '.join(note.split())}\n" for note in notes)
    return comments + yaml.dump(dict(mapping), Dumper=_DraftDumper, sort_keys=False, allow_unicode=True, width=10**6)
