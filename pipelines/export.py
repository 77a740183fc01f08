"""`export`: a selection of episodes, in another tool's format."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import asdict
from importlib import import_module
from typing import Any

from ..operators.corpus.layout import Layout, PerColumn
from ..operators.corpus.pairs import Pairs
from ..operators.corpus.selection import Selection
from ..operators.errors import UsageError
from ..operators.exports import destination as places
from ..operators.exports.contents import Contents, Notes
from ..operators.exports.target import ExportOptions, Target, Written
from ..operators.storage import Location, Options, Place
from .runtime import RunOptions, Runtime

_TARGETS = {
    "minari": "minari:MinariTarget",
    "robomimic": "robomimic:RobomimicTarget",
    "replay-buffer": "replay_buffer:ReplayBufferTarget",
    "preference": "preference:PreferenceTarget",
    "lerobot": "lerobot:LeRobotV3Target",
    "lerobot-v2.1": "lerobot:LeRobotV2Target",
}
_BYTES_PER_SECOND = 100e6


def export(
    url: Place,
    dest: Place,
    *,
    format: str,
    where: str | None = None,
    images: PerColumn | None = None,
    compression: PerColumn | None = None,
    chunk_size: PerColumn | None = None,
    chunks: PerColumn | None = None,
    fps: float | None = None,
    overwrite: bool = False,
    storage_options: Options | None = None,
    dest_options: Options | None = None,
    dry_run: bool = False,
    time_limit: float | str | None = None,
    address: str | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Write episodes as minari, robomimic, replay-buffer, preference, lerobot (v3.0) or lerobot-v2.1.

    The report says what the format could not hold, and what had to be filled. `dest_options` default to the corpus's.
    """
    kind = _target_for(format)
    rules = {"images": images, "compression": compression, "chunk_size": chunk_size, "chunks": chunks}
    if unused := [name for name, value in (rules | {"fps": fps}).items() if value and name not in kind.takes]:
        raise UsageError(f"--{unused[0].replace('_', '-')} does not apply to {format}. Leave it out.")
    options = ExportOptions(Layout().updated(None, None, **rules), fps)
    selection = Selection.open(url, options=storage_options).where(where)
    corpus, destination = selection.index.store.root, Location.parse(dest, dest_options or storage_options)
    places.check_free(kind, destination, corpus, overwrite=overwrite)

    notes = Notes()
    contents = Contents(selection, notes)
    for option in rules:
        contents.check_patterns(option, getattr(options.layout, option))
    target = kind(contents, destination, options, notes)
    if format != "preference" and (pairs := len(Pairs(selection))):
        notes.left_out["preference pairs"] = f"there are {pairs:,}, which only --format preference holds"
    pieces = target.pieces()
    is_finished = False
    with Runtime("export", RunOptions(workers if kind.parallel else 0, address, time_limit, progress)) as runtime:
        if not dry_run:
            runtime.require(
                reads=[corpus], writes=[destination.parent if kind.is_one_file(destination) else destination]
            )
            is_finished = _write(runtime, target, list(pieces), notes)
        return runtime.finish(
            {
                "status": "done" if is_finished or dry_run else "fault",
                "dry_run": dry_run,
                "finished": is_finished,
                "destination": str(destination),
                "format": format,
                "version": selection.index.snapshot.version,
                "episodes": len(contents),
                "steps": int(contents.num_steps.sum()),
                **asdict(notes),
            }
        )


def _target_for(format: str) -> type[Target]:
    if format not in _TARGETS:
        raise UsageError(f"Unknown format {format!r}. Expected one of {', '.join(_TARGETS)}.")
    module, _, name = _TARGETS[format].partition(":")
    target: type[Target] = getattr(import_module(f"..operators.exports.{module}", __package__), name)
    return target


def _write(runtime: Runtime, target: Target, pieces: list[Any], notes: Notes) -> bool:
    """Whether it got to the end."""
    destination, is_folder = target.destination, not target.is_one_file(target.destination)
    written: list[Written] = []
    early: dict[Any, Written] = {}

    def receive(piece: Any, result: Written) -> int:
        early[piece] = result
        while early and pieces[len(written)] in early:  # In order, so that the result does not depend on the workers.
            written.append(early.pop(pieces[len(written)]))
            notes.merge(written[-1].notes)
            target.condense(written)
        return result.units

    if is_folder:
        places.clear_folder(type(target), destination)
    else:
        places.remove_leftovers(destination)
    with ExitStack() as resources:
        target.begin(resources)
        seconds = target.bytes / _BYTES_PER_SECOND
        runtime.run(target.write, pieces, receive, total=target.total, unit=target.unit, seconds=seconds)
        if len(written) < len(pieces):
            return False
        target.finish(written, notes)
    if is_folder:
        (destination / places.UNFINISHED).remove()
    return True
