"""The driver's side of a run: taking outcomes, holding the failure budget, and committing."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence

from ...operators.corpus.commits.chain import Chain
from ...operators.corpus.index import code_settings
from ...operators.corpus.index.schemas import EPISODES, FAILED
from ...operators.corpus.writing.batch import Batch
from ...operators.errors import UserCodeError
from ...operators.logs import logger_for
from ...operators.units import counted
from ..runtime import status_of
from .backlog import Backlog, CollectPiece
from .piece import CollectOutcome
from .task_run import OPERATION, Played, TaskRun

_MAX_REASON_LENGTH = 500
_EPISODES_BEFORE_DOUBT = 1000

_log = logger_for(__name__)


class CollectPublisher:
    """Commits the episodes that workers have played, those of all tasks in one snapshot."""

    def __init__(self, chain: Chain, tasks: Sequence[TaskRun], backlog: Backlog, max_failures: int) -> None:
        self.warnings: dict[str, str] = {}
        self.unit = "episodes"
        if not tasks[0].budget.is_fixed:
            self.unit = tasks[0].budget.unit
        self._chain, self._tasks, self._backlog, self._max_failures = chain, tasks, backlog, max_failures
        self._failures = 0
        self._doubted: set[TaskRun] = set()
        self._blames_code = False
        backlog.failures_allowed = max_failures

    @property
    def left(self) -> int:
        """How many of `unit` are still to come."""
        return sum(map(_left, self._tasks))

    def fill_workers(self) -> None:
        """Before any episode shows how many a budget of steps needs, plan enough for every slot."""
        share = math.ceil(self._backlog.capacity / len(self._tasks))
        for number, task in enumerate(self._tasks):
            self._backlog.add(number, task.plan_up_to(task.episodes + share - task.todo))

    def receive(self, piece: CollectPiece, outcome: CollectOutcome) -> int:
        task = self._tasks[piece.task]
        before = _left(task)
        self._backlog.note(piece, outcome.batch.rows["position"].to_numpy(), outcome.seconds)
        task.description = outcome.description
        self.warnings |= outcome.warnings
        self._take(piece, Played(outcome.batch, outcome.failures, outcome.trace))
        if outcome.error:
            self._blames_code |= isinstance(outcome.error, UserCodeError)
            raise outcome.error
        return before - _left(task)

    def take_back(self, piece: CollectPiece, why: str) -> None:
        """Narrow down a piece that keeps killing its worker, until one episode is to blame."""
        if len(piece.numbers) > 1 or not piece.is_suspect:
            self._backlog.split(piece)
            return
        number = piece.numbers[0]
        known = self._tasks[piece.task].recipe.script.failure(number)
        reason = f"Its worker crashed, or hung past --step-timeout, four times ({why})"
        row = {"key": str(number), "position": number, "state": FAILED, "reason": reason, **known}
        self._take(piece, Played(Batch(EPISODES.rows([row]), [], {}), {number: reason}))

    def _take(self, piece: CollectPiece, played: Played) -> None:
        task = self._tasks[piece.task]
        accepted = task.take(played)
        self._mention_endless_budget(task)
        if task.budget.is_reached:
            self._backlog.cut(piece.task, task.budget.limit)
        self._backlog.add(piece.task, task.plan_more(self._backlog.capacity))
        for each in accepted:
            self._count_failures(task, each)

    def _mention_endless_budget(self, task: TaskRun) -> None:
        played = task.budget.played_in_vain
        if played >= _EPISODES_BEFORE_DOUBT and task not in self._doubted:
            self._doubted.add(task)
            print(
                f"None of the first {played:,} episodes of {task.recipe.name!r} meets --where {task.recipe.where!r}. "
                "If none ever will, --keep is never reached: stop, and mend the condition or add --episodes.",
                file=sys.stderr,
                flush=True,
            )

    def _count_failures(self, task: TaskRun, played: Played) -> None:
        name, failures = task.recipe.name, played.failures
        for number, reason in failures.items():
            _log.warning("Episode %d of %r failed: %s", number, name, reason[:_MAX_REASON_LENGTH])
        self._failures += len(failures)
        self._blames_code |= bool(failures)
        self._backlog.failures_allowed = self._max_failures - self._failures
        if not failures or self._failures <= self._max_failures:
            return
        number, reason = next(iter(failures.items()))
        budget = ""
        if self._max_failures:
            budget = f" That makes {counted(self._failures, 'failure')}, and {self._max_failures} allowed."
        error = UserCodeError(
            f"Episode {number} (seed {task.recipe.script.start(number).env_seed}) of {name!r} failed. "
            f"{reason[:_MAX_REASON_LENGTH]}.{budget}\nWhat was finished is committed. "
            "Mend it and run again (--debug shows the traceback), or allow failed episodes with --max-failures N."
        )
        if played.trace:
            error.add_note(played.trace)
        raise error

    def commit(self) -> None:
        """A task that is overtaken gets its dataset too, so that the datasets lie in the order of the tasks."""
        index = self._chain.index
        ready = {task for task in self._tasks if task.waiting and not task.holds_back(index)}
        last = max((place for place, task in enumerate(self._tasks) if task in ready), default=-1)
        statuses = {}
        for task in self._tasks[: last + 1]:
            if task not in ready and (task.dataset or index.dataset_named(task.recipe.name)):
                continue
            statuses[task] = "running"
            if not _left(task):
                statuses[task] = status_of(skipped=task.failures)
        self._commit(statuses)

    def give_up_overwrites(self) -> bool:
        """At the end, count the outcomes that were held back for want of an episode. Says whether there are any."""
        held_back = [task for task in self._tasks if task.waiting and task.holds_back(self._chain.index)]
        for task in held_back:
            for batch in task.waiting:
                task.outcomes.update(batch.rows["state"].to_pylist())
            task.waiting = []
            which = "the dataset"
            if len(self._tasks) > 1:
                which = repr(task.recipe.name)
            self.warnings[f"overwrite of {which}"] = f"The overwrite had no episode to store, so {which} is as it was."
        return bool(held_back)

    def take_rest(self) -> None:
        for task in self._tasks:
            task.take_rest()
        self.commit()

    def end(self, *, has_failed: bool) -> None:
        """Record how each task's run ended.

        The tasks share the user's code. Once it is at fault, the finished ones too let the next run mend it.
        """
        statuses = {}
        for task in self._tasks:
            if task.dataset is None:
                continue
            status: str = status_of(skipped=task.outcomes[FAILED], remaining=_left(task))
            if has_failed and (_left(task) or task.failures or len(self._tasks) == 1):
                status = "failed"
            task.lets_code_change = self._blames_code and status not in ("failed", "partial")
            stored = self._chain.index.run(task.dataset.id) or {}
            has_news = task.status not in (None, status) or (self._blames_code and task.status is None)
            if has_news or task.lets_code_change != (code_settings.FAILED in stored):
                statuses[task] = status
        self._commit(statuses)

    def _commit(self, statuses: Mapping[TaskRun, str]) -> None:
        if not statuses:
            return
        waiting = {}
        for task in statuses:
            waiting[task], task.waiting = task.waiting, []
        results = self._chain.commit(
            OPERATION, lambda draft: [task.add_to(draft, waiting[task], status) for task, status in statuses.items()]
        )
        for (task, status), (dataset, outcomes) in zip(statuses.items(), results, strict=True):
            task.note_commit(dataset, outcomes, status)


def _left(task: TaskRun) -> int:
    if task.budget.is_fixed:
        return task.todo - task.accepted
    return task.budget.left
