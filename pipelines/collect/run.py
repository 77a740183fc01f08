"""Where a run's pieces are played, and the trial that predicts what it will cost."""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ...operators.envs.seeds import keeping_global_generators
from ...operators.errors import UserCodeError
from ..runtime import Runtime
from .backlog import Backlog
from .piece import Collector, CollectOutcome, CollectPiece
from .publish import CollectPublisher
from .tally import tally

_TRIAL_SECONDS, _TRIAL_EPISODES = 2.0, 2000
_SECONDS_BEFORE_DOUBT = 60


@dataclass
class CollectRun:
    runtime: Runtime
    collector: Collector
    backlog: Backlog
    resources: dict[str, Any]

    def play(self, publisher: CollectPublisher) -> None:
        """Where Ray is optional, a first piece in this process shows whether it is worth starting."""
        runtime, backlog, todo = self.runtime, self.backlog, self.backlog.size
        options = {"commit": publisher.commit, "take_back": publisher.take_back}
        with keeping_global_generators(), contextlib.closing(self.collector):
            if not self._starts_on_ray() and runtime.uses_ray(math.inf):
                self._run(self.collector, itertools.islice(backlog, 1), publisher.receive, preparatory=True, **options)
            seconds = math.inf if self.resources else backlog.size * (backlog.seconds_each or 0)
            collector = self.collector
            if runtime.uses_ray(seconds):
                collector.close()
                collector = collector.for_actors()
                backlog.workers = lambda: max(2, runtime.expected_workers(seconds))
            self._run(
                collector, backlog, publisher.receive, seconds=seconds, done_before=todo - backlog.size, **options
            )

    def _starts_on_ray(self) -> bool:
        return self.runtime.uses_ray(math.inf if self.resources else 0)

    def _run(
        self, collector: Collector, pieces: Any, receive: Callable[[CollectPiece, CollectOutcome], int], **options: Any
    ) -> None:
        options = {"total": self.backlog.size, "seconds": math.inf if self.resources else 0} | options
        with self._mentioning_endless_episodes():
            self.runtime.run(collector, pieces, receive, actors=True, resources=self.resources, **options)

    @contextlib.contextmanager
    def _mentioning_endless_episodes(self) -> Iterator[None]:
        def mention() -> None:
            if self.backlog.seconds_each is None and not self.collector.recipe.env.has_step_limit:
                print(
                    f"No episode has ended in {_SECONDS_BEFORE_DOUBT} s. If this environment never ends one by itself, "
                    "stop and give --max-steps.",
                    file=sys.stderr,
                    flush=True,
                )

        (timer := threading.Timer(_SECONDS_BEFORE_DOUBT, mention)).start()
        try:
            yield
        finally:
            timer.cancel()

    def predict(self) -> dict[str, Any]:
        """Play a few episodes into a temporary folder, and scale up what they cost."""
        outcomes: list[CollectOutcome] = []

        def receive(piece: CollectPiece, outcome: CollectOutcome) -> int:
            outcomes.append(outcome)
            return 1

        todo, first = self.backlog.size, next(self.backlog)
        trial = CollectPiece(first.numbers[:_TRIAL_EPISODES], _TRIAL_SECONDS, 0)
        on_ray = self._starts_on_ray()
        collector = replace(self.collector, store=None, is_on_actor=on_ray)
        with keeping_global_generators(), contextlib.closing(collector):
            self._run(collector, [trial], receive, total=1, unit="trial", preparatory=not on_ray)
        if not outcomes or not (tried := len((outcome := outcomes[0]).batch.rows)):
            return {"status": "stopped"}
        for number, reason in outcome.failures.items():
            error = UserCodeError(f"In the dry run, episode {number} failed. {reason}. Nothing was changed.")
            error.add_note(outcome.trace or "")
            raise error
        seconds = outcome.seconds / tried * todo
        workers = min(todo, self.runtime.expected_workers(seconds))
        totals = tally([outcome.batch.rows])
        prediction = {
            "tried": tried,
            "seconds": seconds / workers,
            "workers": workers,
            "bytes": round(sum(shard.bytes for shard in outcome.batch.shards) / tried * todo),
            "memory_per_worker": outcome.memory,
            "kept": round(totals["kept"] / tried * todo),
            "steps": round(totals["steps"] / tried * todo),
            **{name: totals[name] for name in ("mean_steps", "mean_return", "success_rate")},
        }
        return {"prediction": prediction, "warnings": list(outcome.warnings.values())}
