"""What a rule reports."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import UsageError
from ..model.columns import Array
from ..options import Place
from ..storage import Location
from ..units import counted

StepSpan: TypeAlias = tuple[int, int]

RULES = {
    "non-finite": "NaN or infinite values",
    "action-range": "actions outside their space",
    "constant-column": "an observation or action that never changes",
    "duplicate-column": "an observation or action that copies another",
    "frozen-camera": "a camera that repeats one frame",
    "black-camera": "black frames",
    "duplicate-episode": "a copy of an earlier episode",
    "timestamp-gap": "a clock that skips or runs backwards",
    "extreme-length": "an episode far shorter or longer than the others",
    "state-jump": "a state that jumps between two steps",
    "early-end-flag": "an end flag before the last step",
}
_LISTED_SPANS = 20
_SPOKEN_SPANS = 3


@dataclass(frozen=True, slots=True)
class Finding:
    rule: str
    message: str
    dataset: str
    episode: str | None = None  # None where the whole dataset is meant.
    column: str | None = None
    steps: tuple[StepSpan, ...] = ()  # The first few ranges, each from a start to before a stop.
    original: str | None = None  # The episode that this one copies.


def spans_of(flags: Array) -> list[StepSpan]:
    """The runs of true values."""
    edges = np.flatnonzero(np.diff(flags.astype(np.int8), prepend=0, append=0)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def at_steps(rule: str, what: str, dataset: str, episode: str, column: str, spans: list[StepSpan]) -> Finding:
    count = sum(stop - start for start, stop in spans)
    named = [f"{start}" if stop == start + 1 else f"{start}–{stop - 1}" for start, stop in spans[:_SPOKEN_SPANS]]
    rest = f", … ({counted(count, 'step')} in all)" if len(spans) > _SPOKEN_SPANS else ""
    message = f"{column} {what} at step{'s' * (count > 1)} {', '.join(named)}{rest}"
    return Finding(rule, message, dataset, episode, column, tuple(spans[:_LISTED_SPANS]))


def choose_rules(only: Iterable[str] | None = None, skip: Iterable[str] | None = None) -> frozenset[str]:
    chosen, skipped = (set(_split(names)) for names in (only, skip))
    if unknown := (chosen | skipped) - set(RULES):
        raise UsageError(f"There is no lint rule {min(unknown)!r}. The rules are {', '.join(RULES)}.")
    if not (rules := frozenset((chosen or set(RULES)) - skipped)):
        raise UsageError("--skip leaves no rule to apply. Skip fewer.")
    return rules


def _split(names: Iterable[str] | None) -> list[str]:
    return [name.strip() for item in ([names] if isinstance(names, str) else names or ()) for name in item.split(",")]


def load_findings(report: Place | Mapping[str, Any], corpus: Location) -> list[Finding]:
    """The findings in a report about this corpus, or in the file that it was saved to."""
    file = None if isinstance(report, Mapping) else Location.parse(report, corpus.options)
    try:
        plain: Any = json.loads(file.read()) if file else report
        about, findings = plain["corpus"], [_from_plain(finding) for finding in plain["findings"]]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"{file or 'That'} is not a lint report. Make one with `rollmill lint --output`.") from error
    if about != str(corpus):  # Other episodes may well have the same ids.
        raise UsageError(f"The lint report is about {about}, not {corpus}. Lint this corpus, and use that report.")
    return findings


def live_findings(findings: list[Finding], episodes: pa.Table) -> list[Finding]:
    """Without those whose episode is not among `episodes`, or is the first copy left of an original that is not."""
    named = pa.array([id for finding in findings for id in (finding.episode, finding.original)], pa.string())
    live = {None, *named.filter(pc.is_in(named, episodes["id"].combine_chunks())).to_pylist()}
    kept, replaced = [], set()
    for finding in findings:
        if finding.episode in live and (finding.original in live or finding.original in replaced):
            kept.append(finding)
        elif finding.episode in live:
            replaced.add(finding.original)
    return kept


def _from_plain(plain: dict[str, Any]) -> Finding:
    texts = [str(plain[name]) for name in ("rule", "message", "dataset")]
    names = [None if plain[name] is None else str(plain[name]) for name in ("episode", "column", "original")]
    steps = tuple((int(start), int(stop)) for start, stop in plain["steps"])
    return Finding(texts[0], texts[1], texts[2], names[0], names[1], steps, names[2])
