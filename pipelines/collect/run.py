"""Where a run's pieces are played, and the trial that predicts what it will cost."""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ...operators.corpus.files.store import CorpusFiles
from ...operators.envs.policies.service import PolicyService
from ...operators.envs.seeds import keeping_global_generators
from ...operators.errors import UserCodeError
from ..reports.adding import Prediction
from ..runtime import Runtime
from .backlog import Backlog, CollectPiece
from .piece import Collector, CollectOutcome, WorkerSetup
from .publish import CollectPublisher
from .recipe import CollectRecipe
from .tally import tally
from .vectorized import VectorCollector

_TRIAL_SECONDS, _TRIAL_EPISODES = 2.0, 2000
_SECONDS_BEFORE_DOUBT = 60


@dataclass
class CollectRun:
    """Plays a backlog, in this process or on actors."""

    runtime: Runtime
    recipes: Sequence[CollectRecipe]
    store: CorpusFiles
    setup: WorkerSetup
    backlog: Backlog
    gpus_per_worker: float
    replicas: int
    gpus_per_policy: float

    def play(self, publisher: CollectPublisher) -> None:
        """Play everything. Where Ray is optional, a first piece in this process shows whether it is worth starting."""
        runtime, backlog, todo = self.runtime, self.backlog, publisher.left
        run = partial(
            self._run,
            receive=publisher.receive,
            commit=publisher.commit,
            take_back=publisher.take_back,
            unit=publisher.unit,
        )
        with keeping_global_generators(), self._serving() as setup:
            collector = self._collector(self.store, setup)
            with contextlib.closing(collector):
                if not self._starts_on_ray() and runtime.uses_ray(math.inf):
                    run(collector, itertools.islice(backlog, 1), total=todo, preparatory=True)
                seconds = self._seconds_left()
                if runtime.uses_ray(seconds):
                    collector.close()
                    collector = self._collector(self.store, replace(setup, is_on_actor=True))
                    backlog.workers = lambda: max(2, runtime.expected_workers(seconds))
                publisher.fill_workers()
                run(collector, backlog, total=publisher.left, done_before=todo - publisher.left)

    def _collector(self, store: CorpusFiles | None, setup: WorkerSetup) -> Collector:
        if self.recipes[0].script.env.num_envs:
            return VectorCollector(self.recipes, store, setup)
        return Collector(self.recipes, store, setup)

    @contextlib.contextmanager
    def _serving(self) -> Iterator[WorkerSetup]:
        """The workers' setup, with the policy's replicas if there are to be any."""
        if not self.replicas:
            yield self.setup
            return
        make = partial(PolicyService, self.recipes[0].policy, self.setup.max_batch)
        with self.runtime.services(make, self.replicas, "replica of the policy", self.gpus_per_policy) as replicas:
            yield replace(self.setup, replicas=replicas)

    def _seconds_left(self) -> float:
        """The work on one core, as far as it is known. Only Ray gives out GPUs, so work that needs them is endless."""
        if self.gpus_per_worker:
            return math.inf
        return self._measured_seconds_left()

    def _measured_seconds_left(self) -> float:
        return self.backlog.size * (self.backlog.seconds_each or 0)

    def _starts_on_ray(self) -> bool:
        return self.runtime.uses_ray(self._seconds_left())

    def _run(
        self,
        collector: Collector,
        pieces: Iterable[CollectPiece],
        receive: Callable[[CollectPiece, CollectOutcome], int],
        **keywords: Any,
    ) -> None:
        resources = {}
        if self.gpus_per_worker:
            resources["num_gpus"] = self.gpus_per_worker
        seconds = self._seconds_left()
        with self._mentioning_endless_episodes():
            keywords |= {"actors": True, "overlapping": True, "resources": resources}
            self.runtime.run(
                collector, pieces, receive, seconds=seconds, seconds_left=self._measured_seconds_left, **keywords
            )

    @contextlib.contextmanager
    def _mentioning_endless_episodes(self) -> Iterator[None]:
        def mention() -> None:
            if self.backlog.seconds_each is None and not all(each.script.env.has_step_limit for each in self.recipes):
                print(
                    f"No episode has ended in {_SECONDS_BEFORE_DOUBT} s. If this environment never ends one by itself, "
                    "stop and give --max-steps.",
                    file=sys.stderr,
                    flush=True,
                )

        timer = threading.Timer(_SECONDS_BEFORE_DOUBT, mention)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def try_out(self, left: int, other_tasks: Sequence[int]) -> CollectOutcome | None:
        """Play a few episodes, at most `left`, into a temporary folder. None if the time limit allowed none.

        The environments of `other_tasks` are only made.
        """
        outcomes: list[CollectOutcome] = []

        def receive(piece: CollectPiece, outcome: CollectOutcome) -> int:
            if outcome.error:
                raise outcome.error
            outcomes.append(outcome)
            return 1

        first = next(self.backlog)
        numbers = range(first.numbers.start, first.numbers.start + min(left, _TRIAL_EPISODES))
        trial = CollectPiece(first.task, numbers, _TRIAL_SECONDS, 0, checks_seed=True, also_makes=tuple(other_tasks))
        with keeping_global_generators(), self._serving() as setup:
            on_ray = self._starts_on_ray()
            with contextlib.closing(self._collector(None, replace(setup, is_on_actor=on_ray))) as collector:
                self._run(collector, [trial], receive, total=1, unit="trial", preparatory=not on_ray)
        if not outcomes or not len(outcomes[0].batch.rows):
            return None
        outcome = outcomes[0]
        if outcome.failures:
            number, reason = next(iter(outcome.failures.items()))
            error = UserCodeError(f"In the dry run, episode {number} failed. {reason}. Nothing was changed.")
            error.add_note(outcome.trace or "")
            raise error
        return outcome

    def predict(self, trial: CollectOutcome, episodes: int) -> Prediction:
        """Scale up what a trial cost."""
        tried = len(trial.batch.rows)
        seconds = trial.seconds / tried * episodes
        workers = min(episodes, self.runtime.expected_workers(seconds))
        totals, _ = tally([trial.batch.rows])
        return {
            "tried": tried,
            "seconds": seconds / workers,
            "workers": workers,
            "bytes": round(sum(shard.bytes for shard in trial.batch.shards) / tried * episodes),
            "memory_per_worker": trial.memory,
            "kept": round(totals["kept"] / tried * episodes),
            "steps": round(totals["steps"] / tried * episodes),
            "mean_steps": totals["mean_steps"],
            "mean_return": totals["mean_return"],
            "labelled": totals["labelled"],
            "success_rate": totals["success_rate"],
        }
