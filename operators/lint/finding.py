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
from ..options import Place, listed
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
    """One thing that a rule found, in an episode or in a whole dataset."""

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
    """A finding about some steps of one column, whose message names the first few."""
    count = sum(stop - start for start, stop in spans)
    noun = "steps" if count > 1 else "step"
    message = f"{column} {what} at {noun} {', '.join(map(_spoken, spans[:_SPOKEN_SPANS]))}"
    if len(spans) > _SPOKEN_SPANS:
        message += f", … ({counted(count, 'step')} in all)"
    return Finding(rule, message, dataset, episode, column, tuple(spans[:_LISTED_SPANS]))


def _spoken(span: StepSpan) -> str:
    start, stop = span
    if stop == start + 1:
        return str(start)
    return f"{start}–{stop - 1}"


def choose_rules(only: Iterable[str] | None = None, skip: Iterable[str] | None = None) -> frozenset[str]:
    chosen, skipped = _rule_names(only), _rule_names(skip)
    unknown = (chosen | skipped) - set(RULES)
    if unknown:
        raise UsageError(f"There is no lint rule {min(unknown)!r}. The rules are {', '.join(RULES)}.")
    rules = frozenset(chosen or RULES) - skipped
    if not rules:
        raise UsageError("--skip leaves no rule to apply. Skip fewer.")
    return rules


def _rule_names(given: Iterable[str] | None) -> set[str]:
    return {name.strip() for item in listed(given) for name in item.split(",")}


def load_findings(report: Place | Mapping[str, Any], corpus: Location) -> list[Finding]:
    """The findings in a report about this corpus, or in the file that it was saved to."""
    file = None
    if not isinstance(report, Mapping):
        file = Location.parse(report, corpus.options)
    try:
        plain: Any = report
        if file:
            plain = json.loads(file.read())
        about, findings = plain["corpus"], [_from_plain(finding) for finding in plain["findings"]]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"{file or 'That'} is not a lint report. Make one with `rollmill lint --output`.") from error
    if about != str(corpus):  # Other episodes may well have the same ids.
        raise UsageError(f"The lint report is about {about}, not {corpus}. Lint this corpus, and use that report.")
    return findings


def live_findings(findings: list[Finding], episodes: pa.Table) -> list[Finding]:
    """The findings that still hold for `episodes`. Where an original is gone, its first copy is no duplicate."""
    named = pa.array([id for finding in findings for id in (finding.episode, finding.original)], pa.string())
    live = {None, *named.filter(pc.is_in(named, episodes["id"].combine_chunks())).to_pylist()}
    kept, replaced = [], set()
    for finding in findings:
        if finding.episode not in live:
            continue
        if finding.original in live or finding.original in replaced:
            kept.append(finding)
        else:
            replaced.add(finding.original)
    return kept


def _from_plain(plain: dict[str, Any]) -> Finding:
    fields = {name: str(plain[name]) for name in ("rule", "message", "dataset")}
    fields |= {name: str(plain[name]) for name in ("episode", "column", "original") if plain[name] is not None}
    steps = tuple((int(start), int(stop)) for start, stop in plain["steps"])
    return Finding(**fields, steps=steps)
