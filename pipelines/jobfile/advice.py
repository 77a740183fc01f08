"""The last line of a job's report: which step needs somebody, and what for."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...operators.errors import describe
from ...operators.storage.failures import without_secrets
from ..runtime import Status

_AGAIN = "Run the job again to do the rest."
_BY_STATUS = {
    "interrupted": f"was interrupted. {_AGAIN}",
    "stopped": f"reached the time limit. {_AGAIN}",
    "partial": "set some input aside. Mend what it lists, and run the job again.",
    "fault": "found a fault. Mend what it lists, and run the job again.",
}
_REPAIR = "Restore the files that it names from a copy, or give up their episodes with `rollmill verify --repair`."
_BY_STEP = {
    ("verify", "fault"): f"found a fault. If it is a source's, convert again. If it is damage: {_REPAIR}",
    ("optimize", "fault"): f"met damaged shards. {_REPAIR}",
    ("lint", "fault"): (
        "has findings that remain. Mend them, or name their rules under `skip`. Those that name episodes go if the "
        "next step is `delete`, with lint's `output` as its `findings`."
    ),
    ("replay", "fault"): "could not reproduce some episodes. Check the environment's version and arguments.",
    ("diff", "fault"): "found differences. Check that those that it lists are meant.",
    ("call", "fault"): "returned False. Mend what your function checks, and run the job again.",
    ("collect", "partial"): "has episodes that failed. Mend the cause that it lists; the next run plays them again.",
}


def advice_on(steps: Sequence[Mapping[str, Any]], status: Status, error: BaseException | None) -> str | None:
    """About the first step that gave the job its status."""
    if status == "done":
        return None
    statuses = [step["status"] for step in steps]
    if status in statuses:
        place = statuses.index(status)
        name = steps[place]["step"]
        what = _BY_STEP.get((name, status), _BY_STATUS.get(status))
    else:
        place = statuses.index("not run")
        name, what = steps[place]["step"], f"was not reached within the time limit. {_AGAIN}"
    if error and status == "failed":
        what = f"failed: {' '.join(without_secrets(describe(error)).split())}"
    cells = [cell["name"] for cell in steps[place].get("cells", ()) if cell["status"] == status]
    if cells:
        name += f", cell {cells[0]}"
    if len(cells) > 1:
        name += f" and {len(cells) - 1:,} more"
    return f"Step {place + 1} ({name}) {what}"
