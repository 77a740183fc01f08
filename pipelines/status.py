"""`status`: how far each collection run has come, from the corpus alone."""

import time
from typing import Any

from ..operators.corpus.index.index import Index
from ..operators.corpus.reading.selection import Selection
from .collect.tally import tally
from .options.looking import StatusOptions
from .reports.looking import DatasetProgress, RunPace, StatusReport
from .runtime.job import job

# A run commits every few seconds while episodes finish. After this long, and many episodes' time, it is presumed dead.
_SILENT_SECONDS, _SILENT_EPISODES = 60, 200
_LONGEST_SILENCE = 3600
_NO_RUN = RunPace(state=None, episodes=None, rate=None, seconds_left=None, seconds_since_update=None, host=None)


@job(StatusOptions)
def status(options: StatusOptions) -> StatusReport:
    """Each dataset's progress, rate, mean return and success rate. Those that `collect` did not make have no target."""
    return describe_runs(Selection.open(options.url, None, options.storage_options).index)


def describe_runs(index: Index) -> StatusReport:
    runs: list[DatasetProgress] = []
    for entry in index.datasets.values():
        totals, failures = tally(index.ledger(entry.id))
        done = totals["kept"] + totals["filtered"] + totals["failed"] + totals["deleted"]
        runs.append(
            {"name": entry.name, "done": done, **_pace(index.run(entry.id), done), **totals, "failures": failures}
        )
    return {"status": "done", "corpus": str(index.store.root), "version": index.snapshot.version, "runs": runs}


def _pace(run: dict[str, Any] | None, done: int) -> RunPace:
    """How a run stands, going by the record of its last commit."""
    if not run or run.get("job") != "collect":
        return _NO_RUN
    state, rate = run["status"], run["rate"]
    silence = max(0.0, time.time() - run["updated_at"])
    patience: float = _SILENT_SECONDS
    if rate:
        patience = max(patience, min(_SILENT_EPISODES / rate, _LONGEST_SILENCE))
    if state == "running" and silence > patience:
        state = "silent"
    episodes = max(run["episodes"], done)
    seconds_left = None
    if state == "running" and rate:
        seconds_left = (episodes - done) / rate
    return {
        "state": state,
        "episodes": episodes,
        "rate": rate,
        "seconds_left": seconds_left,
        "seconds_since_update": silence,
        "host": run["host"],
    }
