"""`export`: a selection of episodes, in another tool's format."""

from __future__ import annotations

import contextlib
from dataclasses import replace

import numpy as np
import xxhash

from ..operators.corpus.reading.selection import Selection
from ..operators.corpus.shards.layout import Layout
from ..operators.errors import StorageError, UsageError
from ..operators.exports.contents import Contents, Notes
from ..operators.exports.destination import ExportDestination
from ..operators.exports.progress import SavedProgress
from ..operators.exports.publication import Publication
from ..operators.exports.registry import EXPORTS
from ..operators.exports.target import Target, TargetOptions, Written
from ..operators.options.layout import LayoutOptions
from ..operators.query.conditions import select
from ..operators.storage import Location, failures
from ..operators.training.pairs import Pairs
from .options.handing_over import ExportOptions
from .reports.handing_over import ExportReport
from .runtime import Runtime, status_of
from .runtime.job import job
from .runtime.ray.preflight import this_build

_BYTES_PER_SECOND = 100e6


@job(ExportOptions)
def export(options: ExportOptions) -> ExportReport:
    """Write episodes as minari, robomimic, replay-buffer, preference, lerobot (v3.0), lerobot-v2.1 or a plug-in.

    The report says what the format could not hold, and what had to be filled. `dest_options` default to the corpus's.
    """
    kind = EXPORTS.load(options.format)
    for name, value in (options.values_of(LayoutOptions) | {"fps": options.fps}).items():
        if value and name not in kind.takes:
            raise UsageError(f"--{name.replace('_', '-')} does not apply to {options.format}. Leave it out.")
    target_options = TargetOptions(Layout().updated(options), options.fps)
    selection = select(Selection.open(options.url, options=options.storage_options), options.where)
    place = Location.parse(options.dest, options.dest_options or options.storage_options)
    if not place.store.takes_commits:
        return _export(options, kind, target_options, selection, place)
    with contextlib.closing(Publication(kind, place)) as publication:
        publication.prepare(overwrite=options.overwrite, dry_run=options.dry_run)
        report = _export(options, kind, target_options, selection, publication.draft)
        report.update({"destination": str(place), "replaces": publication.has_earlier, "resumable": False})
        if report["finished"]:
            report["revision"] = publication.publish(selection, options.format)
        return report


def _export(
    options: ExportOptions, kind: type[Target], target_options: TargetOptions, selection: Selection, place: Location
) -> ExportReport:
    corpus = selection.index.store.root
    destination = ExportDestination(kind, place)
    destination.check_free(corpus, overwrite=options.overwrite)

    notes = Notes()
    contents = Contents(selection, notes)
    for option, patterns in target_options.layout.rules.items():
        contents.check_patterns(option, patterns)
    identity = _identity(options.format, contents, target_options)
    target = kind(contents, destination.places(identity), target_options, notes)
    if not kind.holds_pairs:
        pairs = len(Pairs(selection))
        if pairs:
            notes.left_out["preference pairs"] = f"there are {pairs:,}, which only --format preference holds"
    if not kind.parallel:
        options = replace(options, workers=0)
    writing = _Writing(target, destination, identity, notes)
    with Runtime("export", options) as runtime:
        if not options.dry_run:
            folder = destination.location
            if not destination.is_folder:
                folder = folder.parent
            runtime.require(reads=[corpus], writes=[folder])
            writing.run(runtime)
        report: ExportReport = {
            "status": status_of(faults=not (writing.is_finished or options.dry_run)),
            "dry_run": options.dry_run,
            "finished": writing.is_finished,
            "resumable": writing.is_resumable,
            "replaces": destination.has_earlier,
            "destination": str(destination.location),
            "revision": None,
            "format": options.format,
            "version": selection.index.snapshot.version,
            "episodes": len(contents),
            "steps": int(contents.num_steps.sum()),
            "left_out": notes.left_out,
            "filled": notes.filled,
            "changed": notes.changed,
            **runtime.usage(),
        }
        return runtime.finish(report)


def _identity(format: str, contents: Contents, options: TargetOptions) -> str:
    """Equal for runs that write the same files."""
    selection = contents.selection
    digest = xxhash.xxh3_64(repr((this_build().digest, format, selection.index.snapshot.commit_id, options)).encode())
    digest.update(np.asarray(selection.numbers).tobytes())  # A condition with `now()` may choose others each time.
    return digest.hexdigest()


class _Stopped(Exception):
    """Makes a target's open files go, where a clean exit would publish them."""


class _Writing:
    """One run of an export, from making room to landing."""

    def __init__(self, target: Target, destination: ExportDestination, identity: str, notes: Notes) -> None:
        self.is_finished = self.is_resumable = False
        self._target, self._destination, self._notes = target, destination, notes
        self._saved = SavedProgress(destination.work / "progress.json", identity, target)
        self._pieces = list(target.pieces())
        self._written: list[Written] = []

    def run(self, runtime: Runtime) -> None:
        destination = self._destination
        destination.recover()
        self._written = self._saved.take()
        if not self._written:
            destination.clear()
        try:
            destination.claim()
            with contextlib.suppress(_Stopped), failures.explained("write", destination.location):
                self._write(runtime)
                self.is_finished = True
        finally:
            if not (self.is_finished or self.is_resumable):
                with contextlib.suppress(StorageError):  # The next run does it, and the first error matters more.
                    destination.abandon()
        if self.is_finished:
            destination.land(self._target.destination)

    def _write(self, runtime: Runtime) -> None:
        target, written = self._target, self._written
        for each in written:
            self._notes.merge(each.notes)
        done = sum(each.units for each in written)
        with contextlib.ExitStack() as resources:
            target.begin(resources)
            runtime.run(
                target.write,
                self._pieces[len(written) :],
                self._receive,
                total=target.total - done,
                done_before=done,
                unit=target.unit,
                seconds=target.bytes * (1 - done / target.total) / _BYTES_PER_SECOND,
                ordered=True,  # So that the export does not depend on the workers.
            )
            self._destination.check_claimed()
            if len(written) < len(self._pieces):
                self.is_resumable = bool(written) and self._saved.save(written)
                raise _Stopped
            target.finish(written, self._notes)

    def _receive(self, piece: object, result: Written) -> int:
        self._written.append(result)
        self._notes.merge(result.notes)
        self._target.condense(self._written)
        return result.units
