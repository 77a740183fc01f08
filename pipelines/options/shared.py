"""The options that several jobs take."""

from dataclasses import KW_ONLY
from typing import Annotated, TypeAlias

from ...operators.options import Argument, CorpusView, Flag, KeyValues, OptionGroup, Place, StorageOptions, Switch, Time

CorpusUrl: TypeAlias = Annotated[Place, Argument("CORPUS", "A folder or URL.", name="corpus")]
SnapshotUrl: TypeAlias = Annotated[
    Place, Argument("CORPUS", "A folder or URL. Add @VERSION or @TAG for a snapshot.", name="corpus")
]
Condition: TypeAlias = Annotated[
    str | None, Flag("SQL", "Only episodes that meet this condition on the index columns.")
]
ConditionOrView: TypeAlias = Annotated[
    str | CorpusView | None, Flag("SQL", "Only episodes that meet this condition on the index columns and the steps.")
]
Overwrite: TypeAlias = Annotated[bool, Switch("Replace what is there.")]


class CorpusAccess(OptionGroup):
    _: KW_ONLY
    storage_options: Annotated[
        StorageOptions | None,
        KeyValues("An fsspec option for the corpus, such as endpoint_url=URL.", "--storage-option"),
    ] = None


class SourceAccess(OptionGroup):
    _: KW_ONLY
    source_options: Annotated[
        StorageOptions | None, KeyValues("An fsspec option for the sources, such as anon=true.", "--source-option")
    ] = None


class DryRun(OptionGroup):
    _: KW_ONLY
    dry_run: Annotated[bool, Switch("Show what would be done, and change nothing.")] = False


class TimeLimit(OptionGroup):
    _: KW_ONLY
    time_limit: Annotated[Time | None, Flag("TIME", "Stop cleanly after this long, such as 90s or 2h.")] = None


class WorkerOptions(OptionGroup):
    _: KW_ONLY
    address: Annotated[str | None, Flag("HOST:PORT", "A Ray cluster. Else RAY_ADDRESS, else a local Ray.")] = None
    workers: Annotated[int | None, Flag("N", "Ray workers; 0 runs in this process. By default, all cores.")] = None
    progress: bool = True


class RunOptions(TimeLimit, WorkerOptions):
    """Where a job runs, and for how long."""
