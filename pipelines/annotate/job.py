from __future__ import annotations

import math

import numpy as np
import pyarrow.compute as pc

from ...operators.annotating.calling import Caller
from ...operators.annotating.dropping import matching_columns
from ...operators.annotating.ledger import done_and_stale
from ...operators.corpus.commits.chain import Chain
from ...operators.corpus.files.store import CorpusFiles
from ...operators.corpus.index import history
from ...operators.corpus.index.datasets import MAX_NAME_LENGTH, is_valid_name
from ...operators.corpus.index.index import Index
from ...operators.corpus.reading.selection import Selection
from ...operators.errors import ConflictError, RollmillError, UsageError
from ...operators.options import is_whole_number, listed, whole_number
from ...operators.query.conditions import select
from ...operators.units import counted
from ...operators.user_code.loading import load
from ..options.annotating import AnnotateOptions
from ..reports.annotating import AnnotateReport
from ..runtime import Runtime, status_of
from ..runtime.job import job
from ..runtime.ray.gpus import gpu_resources
from .built_in import SECONDS_PER_EPISODE, BuiltIn, built_in_of
from .piece import Annotator
from .publish import AnnotatePublisher

_GUESSED_SECONDS_PER_EPISODE = 0.05  # Only the user knows what their function costs.
_PIECES_PER_WORKER = 4  # At least, so that all workers end at about the same time.


@job(AnnotateOptions)
def annotate(options: AnnotateOptions) -> AnnotateReport:
    """Store the columns that `function(episode)` returns, beside the episode. Each is done once for a name and version.

    The keys `instruction`, `success` and `metadata` set labels instead. A class is made once for each worker.
    """
    built_in = built_in_of(options)
    name, version = _identity(options, built_in)
    if options.block_steps is not None:
        whole_number("block_steps", options.block_steps, 1)
    gpu_resources("--gpus-per-worker", options.gpus_per_worker)
    with Runtime("annotate", options) as runtime:
        chain = Chain(history.store_for_writing(options.url, options.storage_options))
        selection = _chosen(chain, options)
        marks = [done_and_stale(rows, name, version) for rows in selection.row_blocks()]
        done, stale = np.concatenate([np.empty((0, 2), bool), *marks]).T
        if built_in and built_in.redoes_stale:
            done = done & ~stale
        todo = selection.take(np.flatnonzero(~done))
        reads = listed(options.reads)
        if built_in:
            reads = list(built_in.reads)
        if reads and len(todo):
            matching_columns(selection.index, selection.index.datasets, reads)

        publisher = AnnotatePublisher(chain, name, version)
        error: RollmillError | None = None
        if len(todo) and not options.dry_run:
            runtime.require(writes=[chain.store.root], user_code=not built_in)
            caller = Caller(options.function, options.function_kwargs or {}, options.block_steps)
            if built_in:
                caller = Caller(built_in.function(runtime, selection), {}, None)
            try:
                annotator = Annotator(todo, caller, name, version, reads, options.overwrite)
                _run(runtime, annotator, publisher, options, built_in)
            except RollmillError as failure:
                error = failure

        counts = publisher.counts
        settled = sum(counts[key] for key in ("annotated", "already_done", "skipped", "gone"))
        remaining = len(todo) - settled - publisher.changed.total
        report: AnnotateReport = {
            "status": status_of(skipped=counts["skipped"], remaining=remaining and not options.dry_run),
            "corpus": str(chain.store.root),
            "version": chain.snapshot.version,
            "dry_run": options.dry_run,
            "name": name,
            "annotated": counts["annotated"],
            "already_done": len(selection) - len(todo) + counts["already_done"],
            "stale": int(np.count_nonzero(done & stale)),
            "skipped": counts["skipped"],
            "gone": counts["gone"],
            "changed": publisher.changed.total,
            "remaining": remaining,
            "columns": list(publisher.columns),
            "bytes_written": counts["bytes"],
            **runtime.usage(),
        }
        if publisher.changed.total and not error:
            error = ConflictError(
                f"{counted(publisher.changed.total, 'episode')} of {chain.store.root} changed while the function ran, "
                f"such as {publisher.changed.items[0]!r}. No result was stored for those. Run the job again to do them."
            )
        return runtime.finish(report, error)


def _chosen(chain: Chain, options: AnnotateOptions) -> Selection:
    """The episodes as they are now. A view may be older, and only says which."""
    planned = history.pin(CorpusFiles(chain.store.root), chain.snapshot.version)
    present = Selection.all(Index(planned, chain.snapshot))
    chosen = select(present, options.where)
    if chosen.index is present.index:
        return chosen
    return present.take(pc.is_in(present.table()["id"], chosen.table()["id"].combine_chunks()).to_numpy())


def _identity(options: AnnotateOptions, built_in: BuiltIn | None) -> tuple[str, str]:
    """The name and version that the work is remembered as. The user's code is loaded, so a wrong name shows now."""
    default = str(options.function).replace("-", "_")
    if not built_in:
        default = getattr(load(options.function, "function"), "__name__", "")
    name, version = options.name, options.version
    if name is None:
        if not default.isidentifier():
            raise UsageError("The function has no name to remember the work by. Give it one, as name='value'.")
        name = default
    if is_whole_number(version):
        version = str(version)
    for option, value in (("name", name), ("version", version)):
        if not is_valid_name(value):
            raise UsageError(f"Expected a {option} of 1 to {MAX_NAME_LENGTH} characters of text, found {value!r:.80}.")
    return name, version


def _run(
    runtime: Runtime,
    annotator: Annotator,
    publisher: AnnotatePublisher,
    options: AnnotateOptions,
    built_in: BuiltIn | None,
) -> None:
    total = len(annotator.selection)
    seconds = total * _GUESSED_SECONDS_PER_EPISODE
    if options.gpus_per_worker:
        seconds = math.inf  # Only Ray gives out GPUs.
    elif built_in:
        seconds = total * SECONDS_PER_EPISODE
    largest = total
    if runtime.uses_ray(seconds):
        largest = total // (_PIECES_PER_WORKER * runtime.expected_workers(seconds))
    runtime.run(
        annotator,
        publisher.pieces(total, largest),
        publisher.receive,
        commit=publisher.commit,
        total=total,
        seconds=seconds,
        actors=True,
        resources=gpu_resources("--gpus-per-worker", options.gpus_per_worker),
    )
