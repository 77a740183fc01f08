"""The account of one dataset's conversion: every episode found, and every field of the source."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from typing import Any

from ...operators.corpus.append import ADDED, KNOWN, REPLACED
from ...operators.corpus.quality import Distortion
from ...operators.corpus.tables import DELETED, FAILED, FILTERED
from ...operators.formats.source import FieldFate
from ...operators.transforms import Changes
from .piece import Outcome
from .survey import Survey, already_there

# found = converted + already_there + filtered + failed + remaining. The others are part of those, or stand apart.
COUNTS = ("found", "converted", "already_there", "filtered", "failed", "remaining", "replaced", "deleted", "removed")
_LISTED_FAILURES = 100


class Receipt:
    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self.outcomes: Counter[str] = Counter()  # As the commits decided them.
        self.removed = 0
        self.tasks = 0
        self._failures: dict[str, str] = {}
        self._distortions: dict[str, Distortion] = {}
        self._frames_checked = 0

    @property
    def remaining(self) -> int:
        return len(self.survey.todo) - self.outcomes.total()

    def note(self, outcome: Outcome) -> None:
        self.survey.account.merge(outcome.account)
        self.survey.changes.merge(outcome.changes)
        for key, error in list(outcome.failures.items())[: _LISTED_FAILURES - len(self._failures)]:
            self._failures[key] = str(error)
        self._frames_checked += outcome.frames_checked
        for name, distortion in outcome.distortions.items():
            self._distortions[name] = self._distortions.get(name, Distortion()) + distortion

    def to_plain(self) -> dict[str, Any]:
        survey, outcomes, account = self.survey, self.outcomes, self.survey.account
        return {
            "job": "convert",
            "name": survey.recipe.name,
            "source": survey.recipe.found.identity,
            "format": survey.recipe.found.format,
            "found": survey.found,
            "converted": outcomes[ADDED] + outcomes[REPLACED],
            "already_there": already_there(survey) + outcomes[KNOWN],
            "filtered": survey.settled[FILTERED] + survey.beyond_limit + outcomes[FILTERED],
            "failed": outcomes[FAILED],
            "remaining": self.remaining,
            "replaced": outcomes[REPLACED],
            "deleted": survey.settled[DELETED],
            "removed": self.removed,
            "bytes": sum(entry.size for _, entry in survey.todo),
            "tasks": self.tasks,
            "columns": {name: storage.describe() for name, storage in survey.columns.items()},
            "fields": {name: asdict(fate) for name, fate in _transformed(account.fields, survey.changes).items()},
            "guesses": account.guesses,
            "warnings": [*survey.recipe.transforms.warnings(survey.changes), *account.warnings],
            "failures": [{"key": key, "reason": reason} for key, reason in self._failures.items()],
            "quality": {name: distortion.to_plain() for name, distortion in self._distortions.items()},
            "frames_checked": self._frames_checked,
        }


def _transformed(fields: dict[str, FieldFate], changes: Changes) -> dict[str, FieldFate]:
    """The importer's account, carried on through the transforms."""
    unaccounted = changes.columns.keys() - {fate.target for fate in fields.values()}
    fates = fields | {name: FieldFate("kept", name) for name in sorted(unaccounted) if name not in fields}
    for field, fate in fates.items():
        if change := changes.columns.get(fate.target or ""):
            why = "; ".join(filter(None, [fate.why, *change.notes]))
            if change.name is None:
                fates[field] = FieldFate("dropped", None, change.notes[0])
            elif change.has_new_values or fate.fate == "transformed":
                fates[field] = FieldFate("transformed", change.name, why)
            else:
                fates[field] = FieldFate("kept" if change.name == field else "renamed", change.name, why)
    return fates | {
        f"(new) {name}": FieldFate("transformed", name, f"made by {by}") for name, by in changes.added.items()
    }
