"""The driver's commits for `optimize`."""

from __future__ import annotations

from collections import Counter, defaultdict

import pyarrow as pa
import pyarrow.compute as pc

from ...operators.corpus.commits.chain import Chain
from ...operators.corpus.commits.draft import Draft
from ...operators.corpus.comparing.distortion import Distortion
from ...operators.corpus.index.overlays import shards_text
from ...operators.corpus.index.provenance import as_edited
from ...operators.corpus.index.schemas import SHARDS, qualified_keys, with_values
from .plan import RewritePiece
from .rewrite import RewriteOutcome, loses_detail

OPERATION = "optimize"


class OptimizePublisher:
    """Takes the rewritten shards from the workers, and commits their episodes' moves."""

    def __init__(self, chain: Chain) -> None:
        self.counts: Counter[str] = Counter()
        self.distortions: dict[str, Distortion] = defaultdict(Distortion)
        self.failures: list[str] = []
        self.new_shards: set[str] = set()
        self.left_alone: set[str] = set()  # Shards that another try would not help.
        self.finished = 0
        self._chain = chain
        self._waiting: list[tuple[RewritePiece, RewriteOutcome]] = []

    def receive(self, piece: RewritePiece, outcome: RewriteOutcome) -> int:
        if not outcome.stopped:
            self.finished += 1
        if outcome.moves is not None:
            self._waiting.append((piece, outcome))
            for name, distortion in outcome.distortions.items():
                self.distortions[name] += distortion
            return len(outcome.moves)
        if outcome.failure:
            self.failures.append(outcome.failure)
            if outcome.damaged:
                self.left_alone.add(outcome.damaged)
            else:
                self.left_alone.update(old.shard.id for old in piece.shards)
        return piece.episodes

    def commit(self) -> None:
        waiting, self._waiting = self._waiting, []
        if waiting:
            draft = self._chain.commit(OPERATION, lambda draft: _move(draft, waiting))
            self.counts += draft.counts
            self.counts["bytes_written"] += sum(shard.bytes for shard in draft.new_shards)
            self.new_shards.update(shard.id for shard in draft.new_shards)


def _move(draft: Draft, finished: list[tuple[RewritePiece, RewriteOutcome]]) -> Draft:
    """Change where episodes are, and nothing else; and only for those that are still where they were read."""
    moves = pa.concat_tables([outcome.moves for _, outcome in finished])
    old = draft.rows_like(moves)
    moves = moves.take(pc.index_in(qualified_keys(old), qualified_keys(moves).combine_chunks()))
    in_place = pc.equal(shards_text(old), moves["old_shards"]).fill_null(False)
    old, moves = old.filter(in_place), moves.filter(in_place)
    new = with_values(old, shard=moves["shard"], slot=moves["slot"], bytes=moves["bytes"], overlays=None)
    lossy = pc.sum(moves["lossy"]).as_py()
    if lossy:
        edited = as_edited(new.filter(moves["lossy"]), old.filter(moves["lossy"]), draft.time, steps=True)
        new = pa.concat_tables([new.filter(pc.invert(moves["lossy"])), edited])
        codecs = {
            f"{name}={shard.targets[name].codec}"
            for piece, _ in finished
            for shard in piece.shards
            for name in shard.recoded
            if loses_detail(shard.shard.columns[name].storage, shard.targets[name])
        }
        draft.counts["re_encoded"] += lossy
        draft.details["lossy"] = " ".join(sorted(codecs))
    before = draft.count(SHARDS)
    draft.replace_episodes(old, new, [shard for _, outcome in finished for shard in outcome.shards])
    written = len(draft.new_shards)
    draft.counts.update(moved=len(new), shards_written=written, shards_dropped=before + written - draft.count(SHARDS))
    return draft
