"""What the ledger says about a run. Filtered episodes count in the averages, so they describe the policy."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...operators.capped_list import CappedList
from ...operators.corpus.index.schemas import FAILED, FILTERED, LIVE, LOST, live
from ...operators.envs.tasks import TASK
from ..reports.adding import DatasetTally, FailedEpisode


def tally(ledger: Iterable[pa.Table]) -> tuple[DatasetTally, list[FailedEpisode]]:
    """The totals of some ledger rows, and their first failures."""
    states: Counter[str] = Counter()
    sums: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    failures: CappedList[FailedEpisode] = CappedList()
    for rows in ledger:
        states.update({each["values"]: each["counts"] for each in pc.value_counts(rows["state"]).to_pylist()})
        played = rows.filter(pc.is_in(rows["state"], pa.array([LIVE, FILTERED])))
        sums["steps"] += pc.sum(live(rows)["num_steps"]).as_py() or 0
        for name in ("num_steps", "total_reward", "success"):
            sums[name] += pc.sum(played[name]).as_py() or 0
            counts[name] += pc.count(played[name]).as_py()
        failed = rows.filter(pc.equal(rows["state"], FAILED))[: failures.room]
        failures.extend([_failure(row) for row in failed.to_pylist()])

    def mean(name: str) -> float | None:
        if not counts[name]:
            return None
        return sums[name] / counts[name]

    totals: DatasetTally = {
        "kept": states[LIVE],
        "filtered": states[FILTERED],
        "failed": states[FAILED],
        "deleted": states.total() - sum(states[state] for state in (LIVE, FILTERED, FAILED, LOST)),
        "steps": sums["steps"],
        "mean_steps": mean("num_steps"),
        "mean_return": mean("total_reward"),
        "labelled": counts["success"],
        "success_rate": mean("success"),
    }
    return totals, failures.items


def _failure(row: dict[str, Any]) -> FailedEpisode:
    failure: FailedEpisode = {"episode": row["position"], "seed": row["seed"], "reason": row["reason"]}
    task = json.loads(row["metadata"] or "{}").get(TASK)
    if isinstance(task, str):
        failure["task"] = task
    return failure
