"""From the user's sources and options to one named recipe per dataset."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any, TypeAlias

from ...operators.corpus.index.datasets import DatasetEntry, check_dataset_name, is_valid_name
from ...operators.corpus.index.index import Index
from ...operators.corpus.reading.selection import Selection
from ...operators.corpus.reading.where import Where
from ...operators.corpus.shards.layout import Layout
from ...operators.errors import UsageError
from ...operators.model.roles import Roles
from ...operators.model.schema import is_storable_text
from ...operators.options import CorpusView, is_whole_number, listed
from ...operators.sources.discovery import Discovery, FoundDataset, Spread, discover, whole_folder
from ...operators.sources.registry import is_user_code, load_format
from ...operators.storage import Location
from ...operators.transforms import Transforms
from ..options.adding import ConvertOptions, SourceLike, SourceOptions
from .earlier_sources import earlier_records, is_named_below
from .planning.standstill import known_datasets
from .recipe import ConvertRecipe

_Chosen: TypeAlias = tuple[FoundDataset, SourceOptions]  # A dataset, with the options of the source that holds it.


def _check(options: SourceOptions) -> None:
    if options.format:
        load_format(options.format)
    if options.name is not None:
        check_dataset_name(options.name)
    if options.limit is not None and not is_whole_number(options.limit):
        raise UsageError(f"Expected a limit of 0 episodes or more, found {options.limit!r}.")
    if options.where is not None:
        Where(options.where)
    Layout().updated(options)
    Roles.parse(options.roles)
    Transforms.parse(options)


def parse_sources(job: ConvertOptions) -> list[tuple[Location, SourceOptions]]:
    """Each source, with the job's options unless it has its own."""
    sources: list[SourceLike] = listed(job.source)
    if isinstance(job.source, Mapping | CorpusView):  # One source, which is not a list of them.
        sources = [job.source]
    shared = job.values_of(SourceOptions)
    parsed = []
    for source in sources:
        own = dict(source) if isinstance(source, Mapping) else {"path": source}
        if "path" not in own or set(own) - {"path", *shared}:
            raise UsageError(f"A source takes `path`, and may take {', '.join(shared)}; found {', '.join(own)}.")
        path = own.pop("path")
        if isinstance(path, CorpusView):
            path, own = _as_snapshot(path, shared | own)
        options = SourceOptions(**shared | own)
        _check(options)
        parsed.append((Location.parse(path, options.source_options), options))
    if not parsed:
        raise UsageError("Expected at least one source.")
    return parsed


def _as_snapshot(view: CorpusView, options: dict[str, Any]) -> tuple[Location, dict[str, Any]]:
    """A view as the snapshot that it shows, with the options that choose its episodes."""
    selection: Selection = view._selection
    root = selection.index.store.root
    if not selection.is_whole:
        options = options | {"format_options": {"ids": sorted(set(selection.table()["id"].to_pylist()))}}
    return root.parent / f"{root.name}@{selection.index.snapshot.version}", options


def find_recipes(
    sources: list[tuple[Location, SourceOptions]],
    destination: Location,
    index: Index | None,
    layout: Layout,
    spread: Spread,
) -> tuple[list[ConvertRecipe], Discovery]:
    everything = Discovery()
    datasets: list[_Chosen] = []
    for location, options in sources:
        if location == destination:
            raise UsageError(f"{location} is both a source and the destination. Give the destination last.")
        is_mapped = "mapping" in (options.format_options or {})
        known_there = known_datasets(index, location, is_mapped=is_mapped)
        if is_user_code(options.format):  # A worker that only searches does not know the folder of its module.
            findings = discover(location, options.format, destination, known=known_there)
        else:
            findings = discover(location, options.format, destination, spread, known_there)
        if not is_mapped:
            _ignore_stray_logs(findings)
        everything.broken |= findings.broken
        everything.ignored += findings.ignored
        _check_format_options(options, findings.datasets)
        datasets += [(found, options) for found in findings.datasets]
    stored = list(index.datasets.values()) if index else []
    chosen = _each_once(_join_parts(datasets), stored)
    chosen = _as_recorded(chosen, sources, index)
    owners = {entry.name: entry.source for entry in stored}
    recipes = []
    for (found, options), name in zip(chosen, _choose_names(chosen, stored), strict=True):
        namesake = None
        if not options.name and name not in owners:
            namesake = owners.get(found.name)
        known = load_format(found.format).known_options
        recipe = ConvertRecipe(
            found,
            check_dataset_name(name),
            {option: value for option, value in (options.format_options or {}).items() if option in known},
            layout.updated(options),
            options.where,
            options.limit,
            Transforms.parse(options),
            roles=Roles.parse(options.roles),
            namesake=namesake,
            overwrite=options.overwrite,
        )
        recipes.append(recipe)
    return recipes, everything


def _ignore_stray_logs(findings: Discovery) -> None:
    """Robot logs need a mapping. Without one, they do not stop the datasets beside them from being converted."""
    others = [found for found in findings.datasets if found.format != "ros"]
    if others:
        findings.ignored[:0] = [f"the logs in {found.identity}" for found in findings.datasets if found.format == "ros"]
        findings.datasets = others


def _join_parts(datasets: list[_Chosen]) -> list[_Chosen]:
    """Files that belong to a folder's dataset give way to it, if it is a source too or if they are all of it."""
    groups: dict[tuple[Location, str], list[_Chosen]] = defaultdict(list)
    for found, options in datasets:
        groups[found.location.parent, found.format].append((found, options))
    given = {(found.location, found.format): (found, options) for found, options in datasets}
    wholes: dict[FoundDataset, _Chosen] = {}
    for (folder, format), group in groups.items():
        whole = given.get((folder, format))
        if whole:
            parts = {part.name for part in load_format(format).parts(folder.children())}
            wholes |= {found: whole for found, _ in group if found.location.name in parts}
        elif all(options == group[0][1] for _, options in group):
            joined = whole_folder([found for found, _ in group])
            if joined:
                wholes |= {found: (joined, options) for found, options in group}
    return [wholes.get(found, (found, options)) for found, options in datasets]


def _each_once(datasets: list[_Chosen], stored: list[DatasetEntry]) -> list[_Chosen]:
    """Links give a dataset several paths. It goes by the one that the corpus knows, else by the first."""
    local = [entry.source for entry in stored if entry.source and entry.source.startswith("/")]
    paths = {*local, *(source.rpartition("#")[0] for source in local if "#" in source)}
    known = {os.path.realpath(path): path for path in sorted(paths)}
    chosen: dict[tuple[str, str | None], _Chosen] = {}
    for found, options in datasets:
        real = os.path.realpath(found.location.path) if found.location.is_local else str(found.location)
        if found.location.path not in paths and real in known:
            found = replace(found, location=Location.parse(known[real]))
        chosen.setdefault((real, found.member), (found, options))
    return list(chosen.values())


def _as_recorded(
    datasets: list[_Chosen], sources: list[tuple[Location, SourceOptions]], index: Index | None
) -> list[_Chosen]:
    """Each with the earlier address that the corpus knows. Revisions of one place, given together, keep theirs too."""
    revisions = {id(options): location.revision for location, options in sources}
    given = Counter((found.address, options.name) for found, options in datasets)
    recorded = []
    for _, group in groupby(datasets, lambda chosen: id(chosen[1])):
        own = list(group)
        options = own[0][1]
        revision, records = revisions[id(options)], {}
        if index:
            records = earlier_records([found for found, _ in own], revision, options.name, index)
        for found, _ in own:
            if found in records:
                found = replace(found, recorded_as=records[found])
            elif revision and given[found.address, options.name] > 1:
                found = replace(
                    found, name=f"{found.name}@{revision}", recorded_as=found.earlier_addresses(revision)[0]
                )
            recorded.append((found, options))
    return recorded


def _check_format_options(options: SourceOptions, datasets: list[FoundDataset]) -> None:
    known = {name: help for found in datasets for name, help in load_format(found.format).known_options.items()}
    unknown = set(options.format_options or {}) - set(known)
    if datasets and "mapping" in unknown:
        raise UsageError(
            f"The format {datasets[0].format} takes no mapping. To read its files through one, leave out --format, and "
            'write each field as FILE:FIELD, such as "data.npz:actions", or as ":actions" in the episode\'s own file.'
        )
    if datasets and unknown:
        offered = "".join(f"\n  {name}: {help}" for name, help in known.items()) or " none."
        raise UsageError(f"No format found here has the option {min(unknown)!r}. They have:{offered}")


def _choose_names(datasets: list[_Chosen], stored: list[DatasetEntry]) -> list[str]:
    """A name given for several datasets is their prefix. Default names that clash grow by their parent folders."""
    earlier = {entry.source: entry.name for entry in reversed(stored)}
    owners = {entry.name: entry.source for entry in stored}
    asked = Counter(options.name for _, options in datasets)

    def candidates(found: FoundDataset, prefix: str | None) -> list[str]:
        if prefix is not None and asked[prefix] == 1:
            return [prefix]
        if found.recorded_as and prefix is not None:
            own = [name for name in owners if owners[name] == found.recorded_as and is_named_below(name, prefix)]
            if own:
                return own[:1]
        if prefix is None and found.identity in earlier:
            return [earlier[found.identity]]
        above = [part for part in found.location.identity.removesuffix(found.name).split("/") if part]
        names = ["/".join([*above[len(above) - depth :], found.name]) for depth in range(len(above) + 1)]
        if prefix is not None:
            names = [f"{prefix}/{name}" for name in names]
        return [name for name in names if owners.get(name, found.identity) == found.identity] or names

    options = [candidates(found, options.name) for found, options in datasets]
    while True:
        clashes = [name for name, count in Counter(each[0] for each in options).items() if count > 1]
        if not clashes:
            break
        growing = [each for each in options if each[0] in clashes and len(each) > 1]
        if not growing:
            raise UsageError(f"Two sources would both be named {clashes[0]!r}. Give each its own name.")
        for each in growing:
            del each[0]
    for (found, own), each in zip(datasets, options, strict=True):
        if not is_storable_text(found.identity) or (own.name is None and not is_valid_name(each[0])):
            raise UsageError(f"The path {found.identity!a} is too long, or is not UTF-8. Rename it.")
    return [each[0] for each in options]
