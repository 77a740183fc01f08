"""`lint`: what in a corpus would ruin training."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..operators.corpus.reading.selection import Selection
from ..operators.errors import UsageError
from ..operators.lint.census import Census, extreme_lengths
from ..operators.lint.dataset_facts import fold
from ..operators.lint.finding import RULES, Finding, choose_rules
from ..operators.lint.scan import Expectations, scan_episode
from ..operators.pieces import cut
from ..operators.query.conditions import select
from ..operators.storage import Location
from .options.checking import LintOptions
from .reports.checking import LintFinding, LintReport
from .runtime import RunOptions, Runtime, should_stop, status_of
from .runtime.job import job

_BYTES_PER_SECOND = 10e6  # Stored bytes, most of which are pictures to decode.
_SECONDS_PER_EPISODE = 0.0005
_PIECE_SECONDS = 2


@dataclass(frozen=True)
class _LintPiece:
    first: int  # The place of its first episode.
    episodes: Selection

    def __str__(self) -> str:
        return f"episodes {self.first} to {self.first + len(self.episodes) - 1}"


@dataclass
class _Scanned:
    """What the scan of some episodes gave."""

    episodes: int = 0
    findings: list[Finding] = field(default_factory=list)
    census: Census = field(default_factory=Census)


@job(LintOptions)
def lint(options: LintOptions) -> LintReport:
    """Scan a snapshot with all rules, or only `rules`, except `skip`. The report is also saved to `output`."""
    chosen = choose_rules(options.rules, options.skip)
    selection = select(Selection.open(options.url, options=options.storage_options), options.where)
    file = None
    if options.output is not None:
        file = Location.parse(options.output, options.storage_options)
        info = file.info()
        if info and info.is_folder:
            raise UsageError(f"{file} is a folder. Give --output a file's name, such as findings.json.")
    report = lint_selection(selection, chosen, options)
    if file:
        file.write(json.dumps(report).encode())
    return report


def lint_selection(
    selection: Selection, rules: frozenset[str], options: RunOptions, on_episode: Callable[[], None] | None = None
) -> LintReport:
    """`on_episode` is called after each episode, where it was scanned. It may raise to end the scan."""
    costs = selection.rows()["bytes"].to_numpy() / _BYTES_PER_SECOND + _SECONDS_PER_EPISODE
    total = _Scanned()

    def pieces() -> Iterator[_LintPiece]:
        for run in cut(costs, _PIECE_SECONDS):
            yield _LintPiece(run.start, selection.take(slice(run.start, run.stop)))

    def receive(piece: _LintPiece, result: _Scanned) -> int:
        total.episodes += result.episodes
        total.findings += result.findings
        total.census.merge(result.census)
        return result.episodes

    with Runtime("lint", options) as runtime:
        runtime.require(reads=[selection.index.store.root])
        runtime.run(partial(_scan, rules, on_episode), pieces(), receive, total=len(costs), seconds=costs.sum())
        is_whole = total.episodes == len(costs)
        found = _conclude(total, selection.table(), rules, is_whole)
        counts = Counter(finding.rule for finding in found)
        report: LintReport = {
            "status": status_of(faults=found, remaining=not is_whole),
            "corpus": str(selection.index.store.root),
            "version": selection.index.snapshot.version,
            "episodes": total.episodes,
            "remaining": len(costs) - total.episodes,
            "flagged": len({finding.episode for finding in found} - {None}),
            "counts": {rule: counts[rule] for rule in RULES if rule in counts},
            "findings": [_describe(finding) for finding in found],
            **runtime.usage(),
        }
        return runtime.finish(report)


def _scan(rules: frozenset[str], on_episode: Callable[[], None] | None, piece: _LintPiece) -> _Scanned:
    result = _Scanned()
    expectations = cache(partial(Expectations.of, piece.episodes.index, rules=rules))
    for place, episode in enumerate(piece.episodes, piece.first):
        if should_stop():
            break
        scan = scan_episode(episode, expectations(episode.dataset), rules)
        result.episodes += 1
        result.findings += scan.findings
        result.census.add(place, episode.dataset, episode.num_steps, scan)
        if on_episode:
            on_episode()
    return result


def _conclude(scanned: _Scanned, episodes: pa.Table, rules: frozenset[str], is_whole: bool) -> list[Finding]:
    """The findings of the scan, with those that show only across episodes."""
    census = scanned.census
    found = list(fold([*scanned.findings, *census.duplicate_episodes(episodes)], census.episodes, episodes))
    found += fold(extreme_lengths(episodes), Counter(episodes["dataset"].to_pylist()), episodes)
    if is_whole:  # Otherwise the rest could still differ.
        found += census.column_findings()
    return _in_order([finding for finding in found if finding.rule in rules], episodes)


def _describe(finding: Finding) -> LintFinding:
    return {
        "rule": finding.rule,
        "message": finding.message,
        "dataset": finding.dataset,
        "episode": finding.episode,
        "column": finding.column,
        "steps": [list(span) for span in finding.steps],
        "original": finding.original,
    }


def _in_order(findings: list[Finding], episodes: pa.Table) -> list[Finding]:
    """Those about whole datasets, and then episode by episode, whichever piece finished first."""
    ids = pa.array([finding.episode for finding in findings], pa.string())
    places = pc.index_in(ids, episodes["id"].combine_chunks()).fill_null(-1).to_numpy()
    return [findings[number] for number in np.argsort(places, kind="stable")]
