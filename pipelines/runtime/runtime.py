"""Running a job's pieces: bounded work in flight, retries, commits as it goes."""

from __future__ import annotations

import atexit
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from ...operators.corpus.commits import patience
from ...operators.errors import RollmillError, UsageError
from ...operators.logs import logger_for
from ...operators.storage import Location, waits
from ...operators.units import parse_duration
from ...operators.user_code import fingerprint
from ..options.shared import RunOptions
from ..reports.shared import RuntimeUsage
from .progress import Progress, print_wait
from .ray import preflight
from .ray.room import ClusterRoom, local_cores, workers_worth
from .ray.session import end_kept_ray, is_connected, is_only_kept, is_private, ray_session
from .ray.worker import Assignment
from .scheduling.executor import Executor, InProcess
from .scheduling.metrics import Metrics
from .scheduling.schedule import Schedule
from .scheduling.stopping import Interrupted, catching_signals, interrupting_on_sigterm, new_stop

if TYPE_CHECKING:
    from .ray.nodes import NodeAnswer

Piece = TypeVar("Piece")
Result = TypeVar("Result")
Report = TypeVar("Report", bound=Mapping[str, object])

_SECONDS_WORTH_RAY = 12  # Of work on one core. Starting Ray takes about a third of that.
_FIRST_COMMIT_SECONDS, _LONGEST_COMMIT_SECONDS = 1.0, 10.0
_POLL_SECONDS = 0.25
_PROBE_SECONDS = 45
_INTERRUPTED = "Interrupted. What was finished is committed, and the same command does the rest."

_log = logger_for(__name__)


class Runtime:
    """One job's use of workers. Ray starts when work first needs it, and ends with the `with` block."""

    def __init__(self, job: str, options: RunOptions) -> None:
        if options.workers is not None and options.workers < 0:
            raise UsageError(f"Expected 0 workers or more, found {options.workers}.")
        self._job, self._options = job, options
        address = options.address or os.environ.get("RAY_ADDRESS")
        self._address = None if address == "local" else address
        if self._address:
            end_kept_ray()
        self._stop = new_stop()
        if options.time_limit is not None:
            self._stop.deadline = time.time() + parse_duration(options.time_limit)
        self._started = time.monotonic()
        self._resources = ExitStack()
        self._has_ray = False
        self._was_offered_ray = bool(address) or (is_connected() and not is_only_kept())
        self._sends_folder = self._sent_folder = False
        self._needs: list[preflight.Need] = []
        self._capacities: list[ClusterRoom] = []
        self._plain_room: ClusterRoom | None = None
        self._metrics = Metrics(job)

    def __enter__(self) -> Self:
        self._resources.enter_context(fingerprint.pinned())
        self._resources.enter_context(interrupting_on_sigterm())
        if self._options.progress:
            self._resources.enter_context(waits.shown_by(lambda: print_wait(self._job)))
        self._resources.enter_context(patience.until(self.must_stop))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._resources:
            self._metrics.add(failures=int(kind is not None and issubclass(kind, Exception)))
            self._export_metrics()

    def must_stop(self) -> bool:
        """Whether the time limit has passed or a signal has come, for long work on the driver to ask."""
        return self._stop.is_due

    def require(
        self, *, reads: Iterable[Location] = (), writes: Iterable[Location] = (), user_code: bool = False
    ) -> None:
        """Name the places that workers will use, before changing anything. On a cluster, every node is checked now.

        Args:
            writes: Folders, which need not exist yet.
            user_code: Workers import the user's modules, so a cluster is sent the current folder.
        """
        self._sends_folder |= user_code
        if not self._is_on_cluster() or self._options.workers == 0:
            return
        self._connect()
        self._needs += preflight.reading(reads)
        self._needs += [self._resources.enter_context(preflight.writing(place)) for place in writes]
        for need in self._needs:
            need.place.info()  # What the driver cannot reach either is not the workers' fault.
        requirements = self._requirements()
        for answer in self._ask_nodes(requirements.check, _PROBE_SECONDS, idle_too=False):
            if answer.result and not answer.is_silent:  # One that is slow or leaves is not waited for.
                raise answer.result

    def ask_nodes(self, question: Callable[[], object], seconds: float) -> list[NodeAnswer]:
        """What each node of the cluster answers within `seconds`. Without a cluster, nothing is started."""
        if not self._is_on_cluster():
            return []
        self._connect()
        return list(self._ask_nodes(question, seconds, idle_too=True))

    def _ask_nodes(self, question: Callable[[], object], seconds: float, *, idle_too: bool) -> Iterator[NodeAnswer]:
        from .ray.nodes import ask_nodes

        return ask_nodes(self._assignment(lambda _: question()), seconds, idle_too=idle_too)

    def _is_on_cluster(self) -> bool:
        if is_connected():
            return not is_private()
        return bool(self._address)

    def uses_ray(self, seconds: float) -> bool:
        """Whether work that would take one core about this long goes to Ray."""
        if self._options.workers is not None:
            return self._options.workers > 0
        return self._has_ray or self._was_offered_ray or (seconds > _SECONDS_WORTH_RAY and local_cores() > 1)

    def expected_workers(self, seconds: float) -> int:
        """How many pieces will run at once, for cutting the work. It starts nothing."""
        if not self.uses_ray(seconds):
            return 1
        if self._options.workers:
            return self._options.workers
        if is_connected() and not is_private():
            return max(1, self._workers_with_room(), workers_worth(seconds))
        if is_connected():
            return max(1, self._workers_with_room())
        return local_cores()

    def _workers_with_room(self) -> int:
        """A job may ask after each piece, which must not cost a question to the head each time."""
        if self._plain_room is None:
            self._plain_room = ClusterRoom({}, self._most_workers())
        self._plain_room.refresh()
        return self._plain_room.workers

    def _most_workers(self) -> int | None:
        """A private Ray may have been sized for a job that asked for more workers than there are cores."""
        if self._options.workers is None and is_private():
            return local_cores()
        return self._options.workers

    def room(self) -> tuple[int, float]:
        """Connect to Ray, for jobs in other threads to share. Returns the workers and the GPUs that they may have."""
        self._connect()
        import ray

        gpus = ray.cluster_resources().get("GPU", 0)
        return self._options.workers or self._workers_with_room(), gpus

    def run(
        self,
        work: Callable[[Piece], Result] | Callable[[Piece | None], Mapping[Piece, Result]],
        pieces: Iterable[Piece],
        receive: Callable[[Piece, Result], int],
        *,
        total: int,
        seconds: float,
        seconds_left: Callable[[], float] | None = None,
        unit: str = "episodes",
        done_before: int = 0,
        commit: Callable[[], object] = lambda: None,
        actors: bool = False,
        overlapping: bool = False,
        resources: Mapping[str, Any] | None = None,
        preparatory: bool = False,
        ordered: bool = False,
        take_back: Callable[[Piece, str], None] | None = None,
    ) -> None:
        """Call `work` on each piece, in any order, until all are done, something raises, or the job must stop.

        `work`, pieces and results must pickle. A piece may run twice, and only one result is received.

        Args:
            receive: Takes each result on the driver, and returns how many of `total` units it covers.
            done_before: Units that the job did before these `total`, which its progress counts too.
            commit: Publishes what was received. It is called every few seconds, and at the end whatever happens.
            seconds: Roughly how long all pieces would take on one core.
            seconds_left: The same for what is left, from a job that learns it as it goes.
            actors: Keep `work` alive on Ray actors, rather than sending it with each task.
            overlapping: `work`, on actors, may return before its piece is finished, to go on with it beside the next.
                It returns the results of those that are, by piece. Called with None, it finishes at least one.
            resources: Ray's options for each worker, such as `num_gpus`.
            preparatory: The work is brief, so it stays in this process and shows no progress.
            ordered: Results are received in the order of their pieces, so what is made of them does not depend on
                the workers. If the job stops, those behind a gap are dropped.
            take_back: Gets a piece that lost its worker twice, and why, in place of further attempts. `pieces` is
                asked again afterwards, even if it had run out.
        """
        if not total:
            return
        left = total

        def share_of_seconds() -> float:
            return seconds * max(left, 1) / total

        with catching_signals(self._stop):
            executor: Executor = InProcess(work, self._stop, overlapping=overlapping)
            if not (preparatory or self._stop.is_due) and self.uses_ray(seconds):
                room = self._room(resources or {}, seconds_left or share_of_seconds)
                executor = self._on_ray(work, room, actors=actors, overlapping=overlapping)
            schedule = Schedule(executor, pieces, seconds, self._metrics, take_back, ordered=ordered)
            _log.info("%s has %d %s to do %s", self._job, total, unit, executor)
            visible = self._options.progress and not preparatory
            with Progress(self._job, total, unit, visible=visible, before=done_before) as progress:

                def take(piece: Piece, result: Result) -> None:
                    nonlocal left
                    amount = receive(piece, result)
                    left -= amount
                    progress.advance(amount)
                    self._metrics.add(pieces=1)
                    if unit == "episodes":
                        self._metrics.add(episodes=amount)

                try:
                    with closing(executor):
                        self._drive(executor, schedule, take, commit, progress)
                finally:
                    commit()

    @contextmanager
    def services(self, make: Callable[[], object], count: int, role: str, gpus_each: float) -> Iterator[Sequence[Any]]:
        """Handles of `count` actors, for work to call. Each holds what `make` returns, and is replaced if it dies.

        That object's `submit(request)` returns a future, and so does a handle's. The actors reserve no core, so they
        leave room for as many workers.
        """
        self._connect()
        from .ray.services import running_services

        room = ClusterRoom({"num_cpus": 0, "num_gpus": gpus_each}, None, least=count, role=role)
        with running_services(self._assignment(lambda _: make()), room, count, self.must_stop) as handles:
            yield handles

    def hand_over(self, work: Callable[[Piece], Result]) -> Callable[[Piece], Result]:
        """`work` for Ray Data to run on its workers later. So Ray is started now, and stays until the process ends."""
        self._connect(for_data=True)
        atexit.register(self._resources.close)
        assignment = self._assignment(work)
        return lambda piece: assignment.run(piece).result

    def map(self, work: Callable[[Piece], Result], pieces: Sequence[Piece], seconds: float, unit: str) -> list[Result]:
        """Every piece's result, in order. For planning, of which a part is no use, so the time limit waits for it."""
        results: list[Result] = []

        def receive(piece: Piece, result: Result) -> int:
            results.append(result)
            return 1

        deadline, self._stop.deadline = self._stop.deadline, math.inf
        try:
            self.run(work, pieces, receive, total=len(pieces), seconds=seconds, unit=unit, ordered=True)
        finally:
            self._stop.deadline = deadline
        if self._stop.signalled:
            raise Interrupted(_INTERRUPTED)
        return results

    def _drive(
        self,
        executor: Executor,
        schedule: Schedule,
        receive: Callable[[Any, Any], None],
        commit: Callable[[], object],
        progress: Progress,
    ) -> None:
        interval = _FIRST_COMMIT_SECONDS
        commit_at = time.monotonic() + interval
        while True:
            if self._stop.is_due:
                schedule.withdraw_surplus()
            else:
                schedule.fill()
            if not schedule.is_busy:
                return
            last_look = self._stop.signalled or (self._stop.is_due and schedule.is_stalled)
            errors = []
            for attempt in executor.wait(0 if last_look else _POLL_SECONDS):
                try:
                    schedule.settle(attempt, receive)
                except Exception as error:  # The other finished pieces are still worth keeping.
                    errors.append(error)
            if errors and not self._stop.signalled:
                raise errors[0]
            if last_look:
                return
            progress.advance(0)
            if time.monotonic() >= commit_at:
                commit()
                self._export_metrics()
                interval = min(2 * interval, _LONGEST_COMMIT_SECONDS)
                commit_at = time.monotonic() + interval

    def _connect(self, cpus_each: float = 1, *, for_data: bool = False) -> None:
        if not self._has_ray:
            cpus = local_cores()
            if self._options.workers:
                cpus = math.ceil(self._options.workers * cpus_each)
            session = ray_session(self._address, cpus, send_folder=self._sends_folder, for_data=for_data)
            self._sent_folder = self._resources.enter_context(session)
            self._has_ray = True
            _log.info("Connected to Ray at %s", self._address or "this machine")

    def _requirements(self) -> preflight.Requirements:
        return preflight.Requirements(preflight.this_build(), tuple(self._needs))

    def _assignment(self, work: Callable[[Piece], object]) -> Assignment:
        requirements = self._requirements()
        return Assignment.here(work, self._stop.deadline, requirements, None if self._sent_folder else os.getcwd())

    def _room(self, resources: Mapping[str, Any], seconds_left: Callable[[], float]) -> ClusterRoom:
        self._connect(max(1, resources.get("num_cpus", 1)))
        room = ClusterRoom(resources, self._most_workers())
        room.seconds_left = seconds_left
        self._capacities.append(room)
        return room

    def _on_ray(
        self, work: Callable[[Piece], object], room: ClusterRoom, *, actors: bool, overlapping: bool
    ) -> Executor:
        from .ray.executors import RayActors, RayTasks

        if actors:
            return RayActors(self._assignment(work), room, overlapping=overlapping)
        return RayTasks(self._assignment(work), room)

    def _export_metrics(self) -> None:
        if self._has_ray:
            self._metrics.export()

    def usage(self) -> RuntimeUsage:
        """What the job has taken so far, for its report."""
        return {
            "seconds": round(time.monotonic() - self._started, 3),
            "workers": max((capacity.peak for capacity in self._capacities), default=0),
            "retries": self._metrics.totals["retries"],
        }

    def finish(self, report: Report, error: RollmillError | None = None) -> Report:
        """Return a job's report; or raise, with the report, what ended the job."""
        failed = report.get("failed")
        if isinstance(failed, int):
            self._metrics.add(failures=failed)
        if isinstance(error, patience.CommitGivenUp):
            _log.warning("%s", error)
            report, error = cast(Report, {**report, "status": "stopped"}), None
        if error:
            error.report = {**report, "status": "failed"}
            raise error
        if self._stop.signalled:
            interruption = Interrupted(_INTERRUPTED)
            interruption.report = {**report, "status": "interrupted"}
            raise interruption
        return report
