"""`replay`: run recorded actions through the environment again, and report the first step that differs."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from dataclasses import dataclass, field

from ..operators.capped_list import CappedList
from ..operators.capture.origin import NO_RESET, RANDOM_STATE
from ..operators.corpus.index.provenance import Provenance
from ..operators.corpus.reading.episode import Episode, episode_data
from ..operators.corpus.reading.selection import Selection
from ..operators.envs.rebuild import rebuild
from ..operators.envs.recipe import AnyEnv
from ..operators.envs.replay import Recording, first_difference
from ..operators.envs.seeds import keeping_global_generators, seed_global_generators
from ..operators.errors import UsageError, UserCodeError
from ..operators.model.columns import as_column
from ..operators.options import listed
from ..operators.query.conditions import select
from ..operators.user_code import loading
from .options.checking import ReplayOptions
from .reports.checking import ReplayDifference, ReplayReport
from .runtime import status_of
from .runtime.job import job
from .runtime.progress import Progress


@dataclass
class _ReplayTally:
    """What has become of the episodes so far."""

    identical: int = 0
    steps: int = 0  # Of the identical episodes.
    skipped: Counter[str] = field(default_factory=Counter)  # By reason.
    differences: CappedList[ReplayDifference] = field(default_factory=CappedList)

    def add(self, episode: Episode, env: AnyEnv, tolerance: float) -> None:
        """Replay an episode, if it can be, and count the outcome."""
        reason = _why_not(episode)
        if reason:
            self.skipped[reason] += 1
            return
        difference = _replay(env, episode, tolerance)
        if difference:
            self.differences.append(difference)
        else:
            self.identical += 1
            self.steps += episode.num_steps


@job(ReplayOptions)
def replay(options: ReplayOptions) -> ReplayReport:
    """Compare each episode's observations, rewards and end flags with what its environment gives now.

    It imports only `env`, `wrappers`, `imports` and what Gymnasium has registered, never a name from the corpus.
    """
    if not options.tolerance >= 0:
        raise UsageError(f"Expected a tolerance of 0 or more, found {options.tolerance}.")
    if options.limit is not None and options.limit < 1:
        raise UsageError(f"Expected a limit of 1 or more, found {options.limit}.")
    for module in listed(options.imports):
        loading.import_module(module)
    selection = Selection.open(options.url, options=options.storage_options)
    selection = select(selection, options.where).take(slice(options.limit))
    tally = _replay_all(selection, options)
    is_fault = tally.differences.total or (tally.skipped and not tally.identical)
    return {
        "corpus": str(selection.index.store.root),
        "version": selection.index.snapshot.version,
        "status": status_of(faults=is_fault, skipped=tally.skipped),
        "episodes": len(selection),
        "identical": tally.identical,
        "different": tally.differences.total,
        "steps": tally.steps,
        "skipped": tally.skipped.total(),
        "skipped_because": dict(tally.skipped),
        "differences": tally.differences.items,
    }


def _replay_all(selection: Selection, options: ReplayOptions) -> _ReplayTally:
    """Of several datasets, one whose environment cannot be made is skipped."""
    index, tally = selection.index, _ReplayTally()
    with keeping_global_generators(), Progress("replay", len(selection), "episodes", visible=options.progress) as bar:
        for name, episodes in itertools.groupby(selection, lambda episode: episode.dataset):
            record = index.require_dataset(name).record(index.store)
            try:
                env = rebuild(record.metadata, record.settings, options.env, options.wrappers, options.env_kwargs)
            except UserCodeError as error:
                if options.env is not None or len(index.datasets) == 1:
                    raise UserCodeError(f"Dataset {name!r}: {error}") from error
                tally.skipped[f"Dataset {name!r}: {error}"] += sum(1 for _ in episodes)
                continue
            with contextlib.closing(env):
                for episode in episodes:
                    tally.add(episode, env, options.tolerance)
                    bar.advance(1)
    return tally


def _why_not(episode: Episode) -> str | None:
    if "action" not in episode:
        return "They have no actions."
    provenance = Provenance.of(episode._row)
    is_trimmed = bool(provenance.first) and provenance.first[0] != episode.num_steps
    if is_trimmed and provenance.kept != [[0, episode.num_steps]]:
        return "Steps before their last were trimmed away."
    metadata = episode.metadata
    if metadata.get(NO_RESET):
        return "They did not begin at a reset."
    if episode.seed is None and RANDOM_STATE not in metadata:
        return "They have no seed."
    return None


def _replay(env: AnyEnv, episode: Episode, tolerance: float) -> ReplayDifference | None:
    data = episode_data(episode)
    columns = {name: as_column(column) for name, column in data.columns.items()}
    lossy = frozenset(name for name, column in columns.items() if column.codec and column.codec.is_lossy)
    if episode.seed is not None:
        seed_global_generators(episode.seed % 2**32)
    difference = first_difference(env, Recording(columns, lossy, data.num_steps, data.seed, data.metadata), tolerance)
    if difference is None:
        return None
    return {
        "id": episode.id,
        "seed": episode.seed,
        "step": difference.step,
        "column": difference.column,
        "reason": difference.reason,
    }
