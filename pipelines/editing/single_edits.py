"""Jobs that each make one change of an `Edit`, and commit it."""

from ...operators.errors import UsageError
from ..options.annotating import DropOptions
from ..options.editing import AmendOptions, CapacityOptions, CutOptions, EditOptions, RemoveOptions, RenameOptions
from ..reports.editing import EditReport
from ..runtime.job import job
from .edit import Edit, edit


@job(CutOptions)
def cut(options: CutOptions) -> EditReport:
    """Remove the steps of `corpus.steps[start:stop]`. An episode that is cut in the middle becomes two."""
    changes = _begin(options)
    changes.remove_steps(options.start, options.stop)
    return changes.commit()


@job(AmendOptions)
def amend(options: AmendOptions) -> EditReport:
    """Set values of a dataset's metadata, such as `fps`. None removes a key."""
    changes = _begin(options)
    changes.set_metadata(options.dataset, **(options.metadata or {}))
    return changes.commit()


@job(DropOptions)
def drop(options: DropOptions) -> EditReport:
    """Drop the columns that these names, groups or globs match from a dataset's episodes."""
    changes = _begin(options)
    changes.drop_columns(options.dataset, options.columns)
    return changes.commit()


@job(RenameOptions)
def rename(options: RenameOptions) -> EditReport:
    """Give a dataset another name, which its episodes' ids then start with."""
    changes = _begin(options)
    changes.rename_dataset(options.dataset, options.name)
    return changes.commit()


@job(RemoveOptions)
def remove(options: RemoveOptions) -> EditReport:
    """Remove a dataset with its episodes and pairs. It is forgotten, so a job can make it afresh."""
    changes = _begin(options)
    changes.remove_dataset(options.dataset)
    return changes.commit()


@job(CapacityOptions)
def capacity(options: CapacityOptions) -> EditReport:
    """Make every commit, by any writer, drop the oldest episodes beyond these limits; or lift them."""
    has_limit = any(limit is not None for limit in (options.episodes, options.steps, options.bytes))
    if options.unlimited == has_limit:
        raise UsageError("Expected --episodes, --steps or --bytes; or else --unlimited. `info` shows the capacity.")
    changes = _begin(options)
    changes.set_capacity(episodes=options.episodes, steps=options.steps, bytes=options.bytes)
    return changes.commit()


def _begin(options: EditOptions) -> Edit:
    return edit(options.url, dry_run=options.dry_run, storage_options=options.storage_options)
