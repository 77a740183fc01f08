"""`export`: a selection of episodes, in another tool's format."""

from __future__ import annotations

import contextlib
import json
from dataclasses import asdict, replace

import xxhash

from ..operators.containers.documents import read_object
from ..operators.corpus.reading.selection import Selection
from ..operators.corpus.shards.layout import Layout
from ..operators.errors import StorageError, UsageError
from ..operators.exports.contents import Contents, Notes
from ..operators.exports.landing.destination import ExportDestination
from ..operators.exports.landing.progress import SavedProgress
from ..operators.exports.landing.publication import Publication
from ..operators.exports.landing.record import ExportRecord
from ..operators.exports.mixed import MixedContents
from ..operators.exports.registry import EXPORTS
from ..operators.exports.target import Target, TargetOptions, Written, digest_of
from ..operators.mixing.saving import MixForm
from ..operators.options.layout import LayoutOptions
from ..operators.query.conditions import select
from ..operators.storage import Location, failures
from ..operators.training.pairs import Pairs
from .options.handing_over import ExportOptions, OpenMix
from .reports.handing_over import ExportReport
from .runtime import Runtime, status_of
from .runtime.job import job
from .runtime.ray.preflight import this_build

_BYTES_PER_SECOND = 100e6


@job(ExportOptions)
def export(options: ExportOptions) -> ExportReport:
    """Write episodes as minari, robomimic, replay-buffer, preference, lerobot (v3.0), lerobot-v2.1, groot or rlds.

    Plug-ins add formats. The report says what the format could not hold, and what had to be filled. `update` brings
    an export up to date. `dest_options` default to the corpus's.
    """
    kind = EXPORTS.load(options.format)
    for name, value in (options.values_of(LayoutOptions) | {"fps": options.fps}).items():
        if value and name not in kind.takes:
            raise UsageError(f"--{name.replace('_', '-')} does not apply to {options.format}. Leave it out.")
    target_options = TargetOptions(Layout().updated(options), options.fps)
    selection = select(Selection.open(options.url, options=options.storage_options), options.where)
    place = kind.place_for(Location.parse(options.dest, options.dest_options or options.storage_options))
    if not place.store.takes_commits:
        return _export(options, kind, target_options, selection, place)
    with contextlib.closing(Publication(kind, place)) as publication:
        publication.prepare(overwrite=options.overwrite or options.update, dry_run=options.dry_run)
        report = _export(options, kind, target_options, selection, publication.draft, publication)
        report.update({"destination": str(place), "replaces": publication.has_earlier, "resumable": False})
        if report["up_to_date"]:
            if not options.dry_run:
                publication.confirm()
        elif report["finished"]:
            report["revision"] = publication.publish(selection, options.format, progress=options.progress)
        return report


def _export(
    options: ExportOptions,
    kind: type[Target],
    target_options: TargetOptions,
    selection: Selection,
    place: Location,
    publication: Publication | None = None,
) -> ExportReport:
    corpus = selection.index.store.root
    destination = ExportDestination(kind, place)
    destination.check_free(corpus, overwrite=options.overwrite or options.update)
    earlier = None
    if options.update:
        if not options.dry_run:
            destination.recover()
        earlier = (publication or destination).earlier_record(options.format, overwrite=options.overwrite)

    notes = Notes()
    form = _mix_form(options, kind, corpus)
    if form is None:
        contents = Contents(selection, notes)
    else:
        contents = MixedContents(selection, form, notes)
    for option, patterns in target_options.layout.rules.items():
        contents.check_patterns(option, patterns)
    recipe = digest_of(this_build().digest, options.format, target_options, form)
    record = ExportRecord(options.format, _content_digest(recipe, kind, contents))
    is_current = earlier is not None and earlier.digest == record.digest
    writing = None
    if earlier and is_current:
        notes = Notes(**earlier.notes)
    else:
        identity = digest_of(record.digest, selection.index.snapshot.commit_id, earlier and list(earlier.parts))[:16]
        target = kind(contents, destination.places(identity), target_options, notes)
        target.recipe = recipe
        if earlier:
            target.earlier_parts = earlier.parts
        if not kind.holds_pairs:
            pairs = len(Pairs(selection))
            if pairs:
                notes.left_out["preference pairs"] = f"there are {pairs:,}, which only --format preference holds"
        writing = _Writing(target, destination, identity, notes)
    if not kind.parallel:
        options = replace(options, workers=0)
    with Runtime("export", options) as runtime:
        if writing and not options.dry_run:
            folder = destination.location
            if not destination.is_folder:
                folder = folder.parent
            runtime.require(reads=[corpus], writes=[folder])
            writing.run(runtime, record)
            if writing.is_finished and options.update:
                destination.record_beside(record)
        elif not options.dry_run:
            destination.work.remove_tree()  # What a stopped update left is of no more use.
        is_finished = writing is None or writing.is_finished
        report: ExportReport = {
            "status": status_of(faults=not (is_finished or options.dry_run)),
            "dry_run": options.dry_run,
            "finished": is_finished,
            "resumable": writing is not None and writing.is_resumable,
            "up_to_date": is_current,
            "kept_files": _kept_files(writing, earlier),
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


def _mix_form(options: ExportOptions, kind: type[Target], corpus: Location) -> MixForm | None:
    if options.mix is None:
        return None
    if kind.holds_pairs:
        raise UsageError(f"--mix does not apply to {options.format}. Leave it out.")
    if isinstance(options.mix, OpenMix):
        return MixForm.of(json.loads(options.mix._saved), "The mix", corpus)
    file = Location.parse(options.mix, options.storage_options)
    return MixForm.of(read_object(file), file, corpus)


def _content_digest(recipe: str, kind: type[Target], contents: Contents) -> str:
    """Equal for runs that write the same files, whatever else was committed between them."""
    index, pairs = contents.selection.index, None
    if kind.holds_pairs:
        pairs = Pairs(contents.selection).table.to_pylist()
    datasets = [(index.datasets[id].name, record) for id, record in contents.records.items()]
    return digest_of(recipe, datasets, pairs, xxhash.xxh3_128_hexdigest(contents.digests.tobytes()))


def _kept_files(writing: _Writing | None, earlier: ExportRecord | None) -> int:
    if writing:
        return len(writing.kept)
    assert earlier
    return len(earlier.sizes)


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

    @property
    def kept(self) -> dict[str, str]:
        return {name: old for each in self._written for name, old in each.kept.items()}

    def run(self, runtime: Runtime, record: ExportRecord) -> None:
        destination = self._destination
        destination.recover()
        self._written = self._saved.take()
        if not self._written:
            destination.clear()
        try:
            destination.claim()
            with contextlib.suppress(_Stopped), failures.explained("write", destination.location):
                self._write(runtime)
                record.notes = asdict(self._notes)
                record.parts = {digest: part for each in self._written for digest, part in each.parts.items()}
                destination.record_in(self._target.destination, record)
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
            self._destination.keep(target.destination, self.kept)
            target.finish(written, self._notes)

    def _receive(self, piece: object, result: Written) -> int:
        self._written.append(result)
        self._notes.merge(result.notes)
        self._target.condense(self._written)
        return result.units
