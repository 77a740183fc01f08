from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from ...operators.corpus.commits.chain import Chain
from ...operators.corpus.commits.draft import Draft
from ...operators.corpus.files.store import CorpusFiles
from ...operators.corpus.index import history
from ...operators.corpus.index.index import Index
from ...operators.corpus.index.schemas import SHARDS
from ...operators.corpus.index.snapshot import Snapshot
from ...operators.corpus.shards.description import TABLE
from ...operators.corpus.shards.layout import Layout
from ...operators.errors import RollmillError, UsageError
from ...operators.model.json_values import to_json
from ...operators.model.patterns import matches, rule_for
from ...operators.units import counted
from ..options.maintaining import OptimizeOptions
from ..runtime import Runtime, status_of
from ..runtime.job import job
from .estimate import estimate
from .plan import RewritePiece, RewritePlan, plan
from .publish import OPERATION, OptimizePublisher
from .rewrite import Rewriter

# A new codec changes sizes in a way that only writing shows, so what one pass leaves small the next merges.
_MOST_PASSES = 4
_COUNTS = ("moved", "re_encoded", "shards_dropped", "shards_written", "bytes_written", "evicted", "pairs_dropped")


@job(OptimizeOptions)
def optimize(options: OptimizeOptions) -> dict[str, Any]:
    """Rewrite the shards that are small, hold deleted episodes or differ from the layout, while others go on working.

    The corpus remembers the lossless options as its layout. A lossy `images` is an edit, and applies to this run only.
    """

    def layout_of(snapshot: Snapshot) -> Layout:
        return Layout.of(snapshot).updated(options)

    asked = layout_of(Snapshot())  # Wrong options come first.
    with Runtime(OPERATION, options) as runtime:
        chain = Chain(history.store_for_writing(options.url, options.storage_options))
        before, layout = chain.index, layout_of(chain.snapshot)
        work = plan(before, layout)
        _check_axes(asked, work)
        warnings = list(dict.fromkeys(_warnings(layout, work)))
        report = {
            "corpus": str(chain.store.root),
            "dry_run": options.dry_run,
            "layout": layout.remembered(),
            "warnings": warnings,
            "planned": _describe(work.pieces),
            "before": _totals(before),
        }
        if options.dry_run:
            columns = estimate(before, layout, work.pieces)
            recoded = sum(column["after"]["bytes"] - column["before"]["bytes"] for column in columns)
            dead = sum(old.shard.bytes - old.bytes for piece in work.pieces for old in piece.shards if old.dead)
            expected = {"bytes": before.total("bytes", SHARDS) + recoded - dead, "columns": columns}
            if recoded > 0 and before.total("bytes") + recoded > chain.snapshot.capacity.get("bytes", math.inf):
                warnings.append("The episodes would outgrow the capacity in bytes, and the oldest be evicted.")
            return runtime.finish({"status": "done", "version": chain.snapshot.version, **report, "expected": expected})

        if work.pieces:
            runtime.require(writes=[chain.store.root])
        chain.commit(OPERATION, lambda draft: _remember(draft, layout_of))
        publisher, error, stopped = OptimizePublisher(chain), None, False
        try:
            stopped = _run_passes(runtime, chain, publisher, before, layout, work)
        except RollmillError as failure:
            error = failure
        report |= {name: publisher.counts[name] for name in _COUNTS}
        if evicted := publisher.counts["evicted"]:
            warnings.append(
                f"The episodes outgrew the capacity in bytes, which evicted {counted(evicted, 'episode')}. "
                f"Version {before.snapshot.version} still has them."
            )
        report["quality"] = {name: distortion.to_plain() for name, distortion in publisher.distortions.items()}
        report |= {"failures": publisher.failures, "after": _totals(chain.index)}
        status = status_of(faults=publisher.failures, remaining=stopped)
        return runtime.finish({"status": status, "version": chain.snapshot.version, **report}, error)


def _run_passes(
    runtime: Runtime, chain: Chain, publisher: OptimizePublisher, index: Index, layout: Layout, work: RewritePlan
) -> bool:
    """Returns whether the job had to stop early. Shards that others add meanwhile wait for the next run."""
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
    """A pattern may also match columns with fewer axes than it gives lengths. A column's own name may not."""
    for name, storage in work.columns:
        axes = len(storage.type.shape or ()) + 1
        if len(lengths := asked.chunks.get(name, ())) > axes:
            raise UsageError(f"{name!r} has {axes} axes, time included; found chunks {lengths}.")


def _remember(draft: Draft, layout_of: Callable[[Snapshot], Layout]) -> None:
    draft.set(layout=layout_of(draft.base).remembered())
    draft.details["layout"] = to_json(draft.snapshot.layout)


def _totals(index: Index) -> dict[str, int]:
    return {"episodes": index.total("episodes"), "shards": index.count(SHARDS), "bytes": index.total("bytes", SHARDS)}


def _describe(pieces: list[RewritePiece]) -> dict[str, Any]:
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
                kind = "in Parquet" if all(storage.kind == TABLE for storage in matching) else "in Parquet or pictures"
                yield f"{flag} changes nothing for {pattern!r}: those columns are {kind}, not compressed arrays."
    for name, storage in columns:
        if rule_for(name, layout.images):
            yield from (note for note in layout.unmet_image_options({name: storage}) if "matches no" not in note)
