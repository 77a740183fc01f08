"""`trim`: take rests, or a span's surroundings, out of many episodes in one commit."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from ...operators.capped_list import CappedList
from ...operators.corpus.index.provenance import Provenance, Row
from ...operators.corpus.reading.locator import stored_data
from ...operators.corpus.reading.selection import Selection
from ...operators.corpus.writing.trims import Trim
from ...operators.errors import EpisodeError, UsageError, reworded
from ...operators.model.step_runs import StepRuns
from ...operators.pieces import cut
from ...operators.transforms.idle import IdleRule
from ..options.editing import TrimOptions
from ..reports.editing import TrimmedEpisode, TrimReport
from ..runtime import Interrupted, RunOptions, Runtime
from ..runtime.job import job
from .edit import edit

_SECONDS_PER_EPISODE, _SECONDS_PER_STEP = 1e-3, 1e-6
_SECONDS_PER_TASK = 2


@job(TrimOptions)
def trim(options: TrimOptions) -> TrimReport:
    """Remove the idle steps of episodes, or keep the steps from `start` to `stop` of each. Ids and labels stay.

    An episode is trimmed once by each idle rule, so running it again does only the new ones.
    """
    rule = _rule(options)
    run_options = options.narrowed(RunOptions)
    changes = edit(options.url, dry_run=options.dry_run, storage_options=options.storage_options)
    selection = changes._selection(options.ids, options.where, may_be_all=rule is not None)
    with changes, Runtime("trim", run_options) as runtime:
        found: dict[int, StepRuns] = {}
        if rule:
            found = _find_motion(runtime, selection, rule)
        listed: CappedList[TrimmedEpisode] = CappedList()
        all_idle: CappedList[str] = CappedList()
        trims = []
        for place, (id, row) in enumerate(_episodes(selection)):
            steps = row["num_steps"]
            runs = found.get(place)
            if not rule:
                runs = StepRuns.parse_span(options.start, options.stop, steps, id)
            if runs is None or len(runs) == steps:
                continue
            if not runs:
                all_idle.append(id)
                continue
            trims.append(_planned(row, runs, rule, splits=options.split))
            listed.append({"id": id, "steps": steps, "kept": [list(span) for span in runs.spans]})
        changes._write_trims(trims, runtime, run_options, is_last=True)
        return {
            "trimmed": 0,
            "split": 0,
            "steps_removed": 0,
            **changes.commit(),
            "examined": len(selection),
            "trims": listed.items,
            "all_idle": all_idle.total,
            "all_idle_ids": all_idle.items,
            **runtime.usage(),
        }


def _rule(options: TrimOptions) -> IdleRule | None:
    settings = (options.rule, options.column, options.threshold, options.min_steps, options.throughout)
    wants_idle = options.idle or options.margin or options.split or any(each is not None for each in settings)
    if bool(wants_idle) == (options.start is not None or options.stop is not None):
        raise UsageError("Expected either --idle, or the steps to keep as --start and --stop.")
    if not wants_idle:
        return None
    throughout = options.throughout
    if options.split and throughout is None:
        throughout = True
    return IdleRule.parse(
        options.rule or "still",
        column=options.column,
        threshold=options.threshold,
        min_steps=options.min_steps,
        throughout=throughout,
        margin=options.margin,
    )


def _episodes(selection: Selection) -> Iterator[tuple[str, Row]]:
    names = {id: entry.name for id, entry in selection.index.datasets.items()}
    for rows in selection.row_blocks():
        for row in rows.to_pylist():
            yield f"{names[row['dataset']]}/{row['key']}", row


def _planned(row: Row, runs: StepRuns, rule: IdleRule | None, *, splits: bool) -> Trim:
    planned = Trim.of(row)
    (whole,) = planned.pieces
    planned.pieces = [whole.narrowed(runs)]
    if splits and len(runs.spans) > 1:
        planned.pieces = [whole.part(StepRuns((span,))) for span in runs.spans]
    if rule:
        planned.idle_rule = rule.digest
    return planned


def _find_motion(runtime: Runtime, selection: Selection, rule: IdleRule) -> dict[int, StepRuns]:
    """The steps that stay of each episode that has idle ones, by its place."""
    costs = _SECONDS_PER_EPISODE + _SECONDS_PER_STEP * selection.rows()["num_steps"].to_numpy()
    tasks = cut(costs, _SECONDS_PER_TASK)
    found: dict[int, StepRuns] = {}
    done = 0

    def receive(places: range, motion: dict[int, StepRuns]) -> int:
        nonlocal done
        found.update(motion)
        done += len(places)
        return len(places)

    runtime.require(reads=[selection.index.store.root])
    runtime.run(partial(_motion, selection, rule), tasks, receive, total=len(selection), seconds=float(costs.sum()))
    if done < len(selection):
        raise Interrupted("Interrupted. Nothing was committed.")
    return found


def _motion(selection: Selection, rule: IdleRule, places: range) -> dict[int, StepRuns]:
    found = {}
    for place, (id, row) in zip(places, _episodes(selection.take(slice(places.start, places.stop))), strict=True):
        if rule.digest in Provenance.of(row).idle:
            continue
        episode, _ = stored_data(selection.index, row)
        try:
            idle = rule.idle(episode.columns, episode.num_steps)
        except EpisodeError as error:
            raise reworded(error, f"Episode {id!r}: {error} Or leave it out with --where.") from error
        if idle.any():
            found[place] = StepRuns.of_mask(~idle)
    return found
