"""`replay`: run recorded actions through the environment again, and report the first step that differs."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from dataclasses import asdict
from typing import Any

from ..operators.capture.origin import NO_RESET, RANDOM_STATE
from ..operators.corpus.reading.episode import Episode, episode_data
from ..operators.corpus.reading.selection import Selection
from ..operators.envs.rebuild import rebuild
from ..operators.envs.recipe import AnyEnv
from ..operators.envs.replay import Recording, first_difference
from ..operators.envs.seeds import keeping_global_generators, seed_global_generators
from ..operators.errors import UsageError, UserCodeError
from ..operators.model.columns import as_column
from ..operators.user_code import loading
from .options.checking import ReplayOptions
from .runtime import status_of
from .runtime.job import job
from .runtime.progress import Progress

_LISTED = 100


@job(ReplayOptions)
def replay(options: ReplayOptions) -> dict[str, Any]:
    """Compare each episode's observations, rewards and end flags with what its environment gives now.

    It imports only `env`, `wrappers`, `imports` and what Gymnasium has registered, never a name from the corpus.
    """
    if not options.tolerance >= 0:
        raise UsageError(f"Expected a tolerance of 0 or more, found {options.tolerance}.")
    if options.limit is not None and options.limit < 1:
        raise UsageError(f"Expected a limit of 1 or more, found {options.limit}.")
    for module in [options.imports] if isinstance(options.imports, str) else options.imports:
        loading.import_module(module)
    selection = (
        Selection.open(options.url, None, options.storage_options).where(options.where).take(slice(options.limit))
    )
    index = selection.index
    counts: Counter[str] = Counter()
    skipped: Counter[str] = Counter()
    differences: list[dict[str, Any]] = []
    with keeping_global_generators(), Progress("replay", len(selection), "episodes", visible=options.progress) as bar:
        for name, episodes in itertools.groupby(selection, lambda episode: episode.dataset):
            record = index.require_dataset(name).record(index.store)
            try:
                environment = rebuild(
                    record.metadata, record.settings, options.env, options.wrappers, options.env_kwargs
                )
            except UserCodeError as error:
                if options.env is not None or len(index.datasets) == 1:
                    raise UserCodeError(f"Dataset {name!r}: {error}") from error
                skipped[f"Dataset {name!r}: {error}"] += sum(1 for _ in episodes)
                continue
            with contextlib.closing(environment):
                for episode in episodes:
                    if reason := _why_not(episode):
                        skipped[reason] += 1
                    elif difference := _replay(environment, episode, options.tolerance):
                        counts["different"] += 1
                        differences += [difference][: _LISTED - len(differences)]
                    else:
                        counts.update(identical=1, steps=episode.num_steps)
                    bar.advance(1)
    is_fault = counts["different"] or (skipped and not counts["identical"])
    return {
        "corpus": str(index.store.root),
        "version": index.snapshot.version,
        "status": status_of(faults=is_fault, skipped=skipped),
        "episodes": len(selection),
        **{name: counts[name] for name in ("identical", "different", "steps")},
        "skipped": skipped.total(),
        "skipped_because": dict(skipped),
        "differences": differences,
    }


def _why_not(episode: Episode) -> str | None:
    if "action" not in episode:
        return "They have no actions."
    metadata = episode.metadata
    if metadata.get(NO_RESET):
        return "They did not begin at a reset."
    return "They have no seed." if episode.seed is None and RANDOM_STATE not in metadata else None


def _replay(env: AnyEnv, episode: Episode, tolerance: float) -> dict[str, Any] | None:
    data = episode_data(episode)
    columns = {name: as_column(column) for name, column in data.columns.items()}
    lossy = frozenset(name for name, column in columns.items() if column.codec and column.codec.is_lossy)
    if episode.seed is not None:
        seed_global_generators(episode.seed % 2**32)
    difference = first_difference(env, Recording(columns, lossy, data.num_steps, data.seed, data.metadata), tolerance)
    return None if difference is None else {"id": episode.id, "seed": episode.seed, **asdict(difference)}
