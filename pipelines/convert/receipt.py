"""The account of one dataset's conversion: every episode found, and every field of the source."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from ...operators.containers.account import FieldFate
from ...operators.containers.licence import stated_licence
from ...operators.corpus.comparing.distortion import Distortion
from ...operators.corpus.index.schemas import DELETED, FAILED, FILTERED
from ...operators.corpus.writing.append import ADDED, KNOWN, REPLACED
from ...operators.corpus.writing.replacement import Kept, loss_warnings
from ...operators.logs import logger_for
from ...operators.transforms import Changes
from ...operators.units import counted
from ..reports.adding import DatasetReceipt
from .piece import ConvertOutcome
from .survey import Survey, already_there

_LISTED = 100

_log = logger_for(__name__)


@dataclass
class Effect:
    """What one commit did to a dataset, or what a dry run expects."""

    outcomes: Counter[str] = field(default_factory=Counter)  # Of the entries that were read.
    removed: list[str] = field(default_factory=list)  # Keys of live episodes.
    kept: dict[str, Kept] = field(default_factory=dict)
    lost: Counter[str] = field(default_factory=Counter)
    carried: list[str] = field(default_factory=list)  # Keys whose labels or votes describe new content.
    outdated: int = 0  # Episodes that an overwrite has yet to replace.
    pairs_brought: int = 0
    pairs_disputed: int = 0

    def __add__(self, later: Effect) -> Effect:
        return Effect(
            self.outcomes + later.outcomes,
            self.removed + later.removed,
            self.kept | later.kept,
            self.lost + later.lost,
            self.carried + later.carried,
            later.outdated,
            later.pairs_brought,
            later.pairs_disputed,
        )


class Receipt:
    """Gathers what a run did to one dataset, for the report and the log."""

    def __init__(self, survey: Survey, *, dry_run: bool) -> None:
        self.survey, self._dry_run = survey, dry_run
        self.effect = Effect()
        self._licence = stated_licence(survey.recipe.found.location)
        self.tasks = 0
        self._failures: dict[str, str] = {}
        self._distortions: dict[str, Distortion] = {}
        self._frames_checked = 0
        self._has_outcome = False

    def remaining(self, effect: Effect) -> int:
        return len(self.survey.todo) + len(self.survey.to_confirm) - effect.outcomes.total()

    def is_complete(self, effect: Effect) -> bool:
        """Whether every entry was read, and none failed."""
        return not (self.remaining(effect) or effect.outcomes[FAILED])

    def fail(self, key: str, error: Exception) -> None:
        _log.warning("Episode %r of %r failed: %s", key, self.survey.recipe.name, error)
        if len(self._failures) < _LISTED or key in self._failures:
            self._failures[key] = str(error)

    def log_departures(self) -> None:
        """Name every episode that was kept back or removed. The report names only some, or counts them."""
        name = self.survey.recipe.name
        for key, why in self.effect.kept.items():
            _log.warning("Episode %r of %r was kept as stored. %s", key, name, why.value)
        for key in self.effect.removed:
            _log.warning("Episode %r of %r was removed: the source or the options leave it out.", key, name)

    def note(self, outcome: ConvertOutcome) -> None:
        if not self._has_outcome:
            self.survey.account.streams.clear()  # Planning read a sample, which a task reads again.
        self._has_outcome = True
        self.survey.account.merge(outcome.account)
        self.survey.changes.merge(outcome.changes)
        for key, error in outcome.failures.items():
            self.fail(key, error)
        self._frames_checked += outcome.frames_checked
        for name, distortion in outcome.distortions.items():
            self._distortions[name] = self._distortions.get(name, Distortion()) + distortion

    def to_plain(self, effect: Effect) -> DatasetReceipt:
        survey, outcomes, account = self.survey, effect.outcomes, self.survey.account
        replaced, overwritten, removed, dropped = outcomes[REPLACED], 0, len(effect.removed), 0
        if survey.overwrites:
            replaced, overwritten = 0, replaced
        if survey.terms.mixes or survey.surplus:
            removed, dropped = 0, removed
        return {
            "job": "convert",
            "name": survey.recipe.name,
            "source": survey.recipe.found.address,
            "revision": survey.recipe.found.location.revision,
            "licence": self._licence,
            "format": survey.recipe.found.format,
            "found": survey.found,
            "converted": outcomes[ADDED] + outcomes[REPLACED],
            "already_there": already_there(survey) + outcomes[KNOWN],
            "filtered": survey.settled[FILTERED] + survey.beyond_limit + outcomes[FILTERED],
            "failed": outcomes[FAILED],
            "remaining": self.remaining(effect),
            "replaced": replaced,
            "deleted": survey.settled[DELETED],
            "removed": removed,
            "kept": len(effect.kept),
            "overwritten": overwritten,
            "dropped": dropped,
            "outdated": effect.outdated,
            "pairs_brought": effect.pairs_brought,
            "pairs_disputed": effect.pairs_disputed,
            "curation_lost": {
                "deletions": effect.lost["deletions"],
                "labels": effect.lost["labels"],
                "pairs": effect.lost["pairs"],
                "edits": effect.lost["edits"],
            },
            "bytes": sum(survey.to_confirm.sizes) + sum(survey.todo.sizes),
            "tasks": self.tasks,
            "columns": {name: storage.describe() for name, storage in survey.columns.items()},
            "fields": {
                name: {"fate": fate.fate, "target": fate.target, "why": fate.why}
                for name, fate in _transformed(account.fields, survey.changes).items()
            },
            "streams": {name: timing.to_plain() for name, timing in account.streams.items()},
            "guesses": account.guesses,
            "warnings": [
                *self._warnings(effect),
                *survey.recipe.transforms.warnings(survey.changes),
                *account.warnings,
            ],
            "failures": [{"key": key, "reason": reason} for key, reason in self._failures.items()],
            "kept_episodes": [{"key": key, "reason": why.value} for key, why in list(effect.kept.items())[:_LISTED]],
            "quality": {name: distortion.to_plain() for name, distortion in self._distortions.items()},
            "frames_checked": self._frames_checked,
        }

    def _warnings(self, effect: Effect) -> list[str]:
        warnings = []
        examples = {why: key for key, why in reversed(effect.kept.items())}
        for why, count in Counter(effect.kept.values()).items():
            warnings.append(f"Kept as stored: {counted(count, 'episode')}, such as {examples[why]}. {why.value}")
        warnings += loss_warnings(effect.lost, dry_run=self._dry_run)
        if effect.carried:
            warnings.append(
                f"Labels or preference pairs now describe new content in {counted(len(effect.carried), 'episode')}, "
                f"such as {effect.carried[0]}. Check that they still apply."
            )
        if effect.outdated:
            warnings.append(
                f"The overwrite is unfinished: it has yet to replace {counted(effect.outdated, 'episode')}. The same "
                "command goes on with it."
            )
        if effect.pairs_disputed:
            warnings.append(
                f"The source has other votes for {counted(effect.pairs_disputed, 'preference pair')} that may have "
                "been voted on here too. The corpus keeps its own; to take the source's, use --prune."
            )
        return warnings


def _transformed(fields: dict[str, FieldFate], changes: Changes) -> dict[str, FieldFate]:
    """The importer's account, carried on through the transforms."""
    unaccounted = changes.columns.keys() - {fate.target for fate in fields.values()}
    fates = fields | {name: FieldFate("kept", name) for name in sorted(unaccounted) if name not in fields}
    for origin, fate in fates.items():
        change = changes.columns.get(fate.target or "")
        if change is None:
            continue
        why = "; ".join(filter(None, [fate.why, *change.notes]))
        if change.name is None:
            fates[origin] = FieldFate("dropped", None, change.notes[0])
        elif change.has_new_values or fate.fate == "transformed":
            fates[origin] = FieldFate("transformed", change.name, why)
        elif change.name == origin:
            fates[origin] = FieldFate("kept", change.name, why)
        else:
            fates[origin] = FieldFate("renamed", change.name, why)
    return fates | {
        f"(new) {name}": FieldFate("transformed", name, f"made by {by}") for name, by in changes.added.items()
    }
