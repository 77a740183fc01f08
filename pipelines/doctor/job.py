"""The same checks on the driver and on each node."""

from __future__ import annotations

import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

from ...operators.corpus.index import history
from ...operators.errors import RollmillError, WorkerError
from ...operators.storage import Location, failures
from ...operators.units import format_size
from ..options.checking import DoctorOptions
from ..reports.checking import DoctorReport, MachineCheck, MachineReport
from ..runtime import RunOptions, Runtime, status_of
from ..runtime.job import job
from ..runtime.ray import preflight
from .findings import compare_clock, fault, ok, warning
from .installation import Installation
from .store_checks import check_store, is_for_writing

_NODE_SECONDS = 120
_LEAST_SCRATCH_BYTES = 2 * 10**9


@dataclass(frozen=True)
class _Examination:
    """What one machine is to check. Without a place, that is only itself."""

    driver: Installation
    place: Location | None = None
    writes: bool = False
    same_disk: preflight.Need | None = None

    def __call__(self) -> list[MachineCheck]:
        checks = [*Installation.here().checks(self.driver), _check_scratch()]
        if not self.place:
            return checks
        try:
            Location.parse(self.place.url)  # It names the extra that the store needs.
            if self.same_disk:
                self.same_disk.check(socket.gethostname())
        except RollmillError as error:
            return [*checks, fault("access", str(error))]
        with failures.impatient():
            return [*checks, *check_store(self.place, writes=self.writes)]


def _check_scratch() -> MachineCheck:
    folder = tempfile.gettempdir()
    free = shutil.disk_usage(folder).free
    found = f"{format_size(free)} free in {folder}"
    if free >= _LEAST_SCRATCH_BYTES:
        return ok("temporary space", found, free)
    return warning("temporary space", f"{found}, where workers build shards. Point TMPDIR at a larger disk.", free)


@job(DoctorOptions)
def doctor(options: DoctorOptions) -> DoctorReport:
    """Check this machine, each node of a cluster, and their way to a store. What is wrong is reported, not raised."""
    examination = _Examination(Installation.here())
    refusals = []
    with ExitStack() as markers:
        try:
            with failures.impatient():
                examination = _with_place(examination, options, markers)
        except RollmillError as error:
            refusals.append(fault("access", str(error)))
        checks = [*examination(), *refusals]
        machines: list[MachineReport] = [{"name": socket.gethostname(), "role": "driver", "checks": checks}]
        with Runtime("doctor", RunOptions(address=options.address, progress=False)) as runtime:
            try:
                machines += _examine_nodes(runtime, examination)
            except RollmillError as error:
                checks.append(fault("cluster", str(error)))
    outcomes = [check["outcome"] for machine in machines for check in machine["checks"]]
    faults = outcomes.count("fault")
    return {"status": status_of(faults=faults), "faults": faults, "machines": machines}


def _with_place(examination: _Examination, options: DoctorOptions, markers: ExitStack) -> _Examination:
    if options.url is None:
        return examination
    place = history.parse_address(options.url, options.storage_options)[0].root
    if not place.exists():
        place = place.above_pattern or place
    writes = is_for_writing(place)
    if not place.is_local:
        return replace(examination, place=place, writes=writes)
    while not place.exists():  # No folder is left behind.
        place = place.parent
    same_disk = preflight.reading([place])[0]
    if writes and same_disk.witness == place.path:  # It is empty, as it would be where nothing is mounted.
        same_disk = markers.enter_context(preflight.writing(place))
    return replace(examination, place=place, writes=writes, same_disk=same_disk)


def _examine_nodes(runtime: Runtime, examination: _Examination) -> Iterator[MachineReport]:
    answers = runtime.ask_nodes(examination, _NODE_SECONDS)
    clocks = {answer.node_id: answer for answer in runtime.ask_nodes(time.time, _NODE_SECONDS / 4)}
    for answer in sorted(answers, key=lambda answer: answer.name):
        checks = answer.result
        if isinstance(checks, WorkerError):
            checks = [fault("cluster", str(checks))]
        clock = clocks.get(answer.node_id)
        if clock and isinstance(clock.result, float):
            # It was read at some time between the question and the answer, so this is the least that it is off by.
            ahead = clock.result - min(max(clock.result, clock.asked), clock.answered)
            checks.append(compare_clock("driver's clock", ahead, "the driver's"))
        yield {"name": answer.name, "role": "node", "checks": checks}
