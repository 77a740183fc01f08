"""`status`: how far each collection run has come, from the corpus alone."""

import time
from typing import Any

from ..operators.corpus.index.index import Index
from ..operators.corpus.reading.selection import Selection
from .collect.tally import tally
from .options.looking import StatusOptions
from .runtime.job import job

# A run commits every few seconds while episodes finish. After this long, and many episodes' time, it is presumed dead.
_SILENT_SECONDS, _SILENT_EPISODES = 60, 200


@job(StatusOptions)
def status(options: StatusOptions) -> dict[str, Any]:
    """Each dataset's progress, rate, mean return and success rate. Those that `collect` did not make have no target."""
    return describe_runs(Selection.open(options.url, None, options.storage_options).index)


def describe_runs(index: Index) -> dict[str, Any]:
    runs = []
    for entry in index.datasets.values():
        run, totals = index.run(entry.id) or {}, tally(index.ledger(entry.id))
        done = sum(totals[state] for state in ("kept", "filtered", "failed", "deleted"))
        progress = _progress(run, done) if run.get("job") == "collect" else {}
        unknown = dict.fromkeys(("state", "episodes", "rate", "seconds_left", "seconds_since_update", "host"))
        runs.append({"name": entry.name, "done": done, **unknown, **progress, **totals})
    return {"corpus": str(index.store.root), "version": index.snapshot.version, "runs": runs}


def _progress(run: dict[str, Any], done: int) -> dict[str, Any]:
    state, rate, silence = run["status"], run["rate"], max(0.0, time.time() - run["updated_at"])
    if state == "running" and silence > max(_SILENT_SECONDS, rate and min(_SILENT_EPISODES / rate, 3600)):
        state = "silent"
    episodes = max(run["episodes"], done)
    return {
        "state": state,
        "episodes": episodes,
        "rate": rate,
        "seconds_left": (episodes - done) / rate if state == "running" and rate else None,
        "seconds_since_update": silence,
        "host": run["host"],
    }
