from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator

from ...operators.corpus.commits.chain import Chain
from ...operators.corpus.commits.draft import Draft
from ...operators.corpus.files.store import CorpusFiles
from ...operators.corpus.index import history
from ...operators.corpus.index.index import Index
from ...operators.corpus.index.schemas import SHARDS
from ...operators.corpus.index.snapshot import DIFFERENCES, Snapshot
from ...operators.corpus.shards.candidates import check_goal
from ...operators.corpus.shards.description import TABLE
from ...operators.corpus.shards.layout import Layout
from ...operators.errors import RollmillError, UsageError
from ...operators.model.json_values import to_json
from ...operators.model.patterns import matches
from ...operators.units import counted
from ..options.maintaining import OptimizeOptions
from ..reports.maintaining import CorpusSize, ExpectedLayout, OptimizeReport, PlannedRewrite, RewriteResults
from ..runtime import Runtime, status_of
from ..runtime.job import job
from .auto import Measurements, measure
from .estimate import estimate
from .plan import RewritePiece, RewritePlan, plan
from .publish import OPERATION, OptimizePublisher
from .rewrite import Rewriter

# A new codec changes sizes in a way that only writing shows, so what one pass leaves small the next merges.
_MOST_PASSES = 4


@job(OptimizeOptions)
def optimize(options: OptimizeOptions) -> OptimizeReport:
    """Rewrite the shards that are small, hold deleted episodes or differ from the layout, while others go on working.

    The corpus remembers the lossless options as its layout. A lossy `images` is an edit, and applies to this run only.
    """

    measured = Measurements()

    def layout_of(snapshot: Snapshot) -> Layout:
        return Layout.of(snapshot).updated(options).with_choices(measured.choices)

    asked = layout_of(Snapshot())  # Wrong options come first.
    check_goal(options.auto)
    with Runtime(OPERATION, options) as runtime:
        chain = Chain(history.store_for_writing(options.url, options.storage_options))
        before = chain.index
        if options.auto:
            measured = measure(before, layout_of(chain.snapshot), asked, options.auto, runtime.must_stop)
        layout = layout_of(chain.snapshot)
        work = plan(before, layout)
        _check_axes(asked, work)
        warnings = [*dict.fromkeys(_warnings(layout, work)), *measured.warnings]
        size_before = _totals(before)
        error, stopped = None, False
        results: RewriteResults
        if options.dry_run:
            results = {"expected": _expect(before, layout, work, warnings)}
        else:
            if work.pieces:
                runtime.require(writes=[chain.store.root])
            publisher = OptimizePublisher(chain)
            try:
                chain.commit(OPERATION, lambda draft: _remember(draft, layout_of))
                stopped = _run_passes(runtime, chain, publisher, before, layout, work)
            except RollmillError as failure:
                error = failure
            results = _results(publisher, chain.index)
            if results["evicted"]:
                warnings.append(
                    "The episodes outgrew the capacity in bytes, which evicted "
                    f"{counted(results['evicted'], 'episode')}. Version {before.snapshot.version} still has them."
                )
        report: OptimizeReport = {
            "status": status_of(faults=results.get("failures"), remaining=stopped or measured.stopped),
            "version": chain.snapshot.version,
            "corpus": str(chain.store.root),
            "dry_run": options.dry_run,
            "layout": layout.describe(),
            "warnings": warnings,
            "measured": measured.columns,
            "planned": _describe(work.pieces),
            "before": size_before,
            **results,
            **runtime.usage(),
        }
        return runtime.finish(report, error)


def _expect(index: Index, layout: Layout, work: RewritePlan, warnings: list[str]) -> ExpectedLayout:
    """What a dry run foresees. It may add to `warnings`."""
    columns = estimate(index, layout, work.pieces)
    growth = sum(column["after"]["bytes"] - column["before"]["bytes"] for column in columns)
    dead = sum(old.shard.bytes - old.bytes for piece in work.pieces for old in piece.shards if old.dead)
    if growth > 0 and index.total("bytes") + growth > index.snapshot.capacity.get("bytes", math.inf):
        warnings.append("The episodes would outgrow the capacity in bytes, and the oldest be evicted.")
    return {"bytes": index.total("bytes", SHARDS) + growth - dead, "columns": columns}


def _results(publisher: OptimizePublisher, after: Index) -> RewriteResults:
    counts = publisher.counts
    return {
        "moved": counts["moved"],
        "re_encoded": counts["re_encoded"],
        "shards_dropped": counts["shards_dropped"],
        "shards_written": counts["shards_written"],
        "bytes_written": counts["bytes_written"],
        "evicted": counts["evicted"],
        "pairs_dropped": counts["pairs_dropped"],
        "quality": {name: distortion.to_plain() for name, distortion in publisher.distortions.items()},
        "failures": publisher.failures,
        "after": _totals(after),
    }


def _run_passes(
    runtime: Runtime, chain: Chain, publisher: OptimizePublisher, index: Index, layout: Layout, work: RewritePlan
) -> bool:
    """Rewrite until all is in line, and return whether it stopped early. Shards that others add meanwhile wait."""
    known = work.shards
    for _ in range(_MOST_PASSES):
        if not work.pieces:
            break
        publisher.finished = 0
        planned = Index(history.pin(CorpusFiles(index.store.root), index.snapshot.version), index.snapshot)
        runtime.run(
            Rewriter(planned, layout),
            work.pieces,
            publisher.receive,
            commit=publisher.commit,
            total=sum(piece.episodes for piece in work.pieces),
            seconds=sum(piece.seconds for piece in work.pieces),
        )
        if publisher.finished < len(work.pieces):
            return True
        index = chain.refresh()
        work = plan(index, layout, (known | publisher.new_shards) - publisher.left_alone)
    return False


def _check_axes(asked: Layout, work: RewritePlan) -> None:
    """Refuse more chunk lengths than a named column has axes. A pattern may also match columns that have fewer."""
    for name, storage in work.columns:
        axes = len(storage.type.shape or ()) + 1
        lengths = asked.chunks.get(name, ())
        if len(lengths) > axes:
            raise UsageError(f"{name!r} has {axes} axes, time included; found chunks {lengths}.")


def _remember(draft: Draft, layout_of: Callable[[Snapshot], Layout]) -> None:
    layout = layout_of(draft.base)
    draft.set(layout=layout.remembered())
    if layout.has_differences:
        draft.use_feature(DIFFERENCES)
    draft.details["layout"] = to_json(layout.describe())


def _totals(index: Index) -> CorpusSize:
    return {"episodes": index.total("episodes"), "shards": index.count(SHARDS), "bytes": index.total("bytes", SHARDS)}


def _describe(pieces: list[RewritePiece]) -> PlannedRewrite:
    shards = [old for piece in pieces for old in piece.shards]
    return {
        "tasks": len(pieces),
        "shards": len(shards),
        "episodes": sum(old.live for old in shards),
        "bytes": sum(old.bytes for old in shards),
        "reasons": dict(Counter(old.reason for old in shards)),
    }


def _warnings(layout: Layout, work: RewritePlan) -> Iterator[str]:
    """Where an option does less than a user may expect."""
    columns = sorted(work.columns, key=lambda column: column[0])
    for option, patterns in layout.rules.items():
        if option == "raw_images":  # What is remembered of an earlier run's `images`.
            continue
        for pattern in patterns:
            matching = [storage for name, storage in columns if matches(name, pattern)]
            flag = "--" + option.replace("_", "-")
            if columns and not matching:
                yield f"The {flag} pattern {pattern!r} matches no column."
            elif matching and option != "images" and not any(s.codec and s.codec.is_compressor for s in matching):
                kind = "in Parquet"
                if any(storage.kind != TABLE for storage in matching):
                    kind += " or pictures"
                yield f"{flag} changes nothing for {pattern!r}: those columns are {kind}, not compressed arrays."
    for name, storage in columns:
        yield from layout.unmet_image_codecs({name: storage})
