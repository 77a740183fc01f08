"""Reporting once what holds for a whole dataset, so that deleting the episodes that findings name does not empty it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from .finding import Finding

_SHARE = 0.9  # Of a dataset's episodes. A few are often too short to show what the others do.
_Place = Literal["start", "middle", "end"]


def fold(findings: Iterable[Finding], scanned: Mapping[str, int], episodes: pa.Table) -> Iterator[Finding]:
    """The findings, with one for the dataset in place of those that nearly all of its `scanned` episodes share."""
    groups: dict[tuple[str, str, str | None], list[Finding]] = defaultdict(list)
    findings = list(findings)
    for finding in findings:
        groups[finding.dataset, finding.rule, finding.column].append(finding)
    folded: set[Finding] = set()
    for (dataset, rule, column), group in sorted(groups.items()):
        share = _SHARE
        if rule == "duplicate-episode":
            share = 1  # Deleting duplicates loses nothing, so they are a fact only where all of them repeat others.
        if len(group) < max(2, share * scanned[dataset]):
            continue
        ids = pa.array([finding.episode for finding in group], pa.string())
        rows = pc.index_in(ids, episodes["id"].combine_chunks())
        first = group[pc.index(rows, pc.min(rows)).as_py()]
        message = f"in {len(group):,} of {scanned[dataset]:,} episodes, such as {first.episode}: {first.message}"
        yield Finding(rule, message, dataset, column=column)
        own_faults = _unlike_the_others(group, episodes["num_steps"].take(rows).to_pylist())
        folded.update(set(group).difference(own_faults))
    yield from (finding for finding in findings if finding not in folded)


def _unlike_the_others(findings: list[Finding], lengths: list[int]) -> Iterator[Finding]:
    """Where episodes have something only at their start or end, one that has it elsewhere has a fault of its own."""
    places = [_places(finding, steps) for finding, steps in zip(findings, lengths, strict=True)]
    usual, count = Counter(places).most_common(1)[0]
    if "middle" in usual or 2 * count <= len(findings):
        return
    for finding, own in zip(findings, places, strict=True):
        if not own <= usual:
            yield finding


def _places(finding: Finding, steps: int) -> frozenset[_Place]:
    places: set[_Place] = set()
    for start, stop in finding.steps:
        at_start, at_end = start == 0, stop >= steps - 1  # No rule counts an end flag on the last step.
        if at_start == at_end:  # Touching neither end, or reaching from one to the other.
            places.add("middle")
        elif at_start:
            places.add("start")
        else:
            places.add("end")
    return frozenset(places)
