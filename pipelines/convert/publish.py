"""The driver's commits for a conversion."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...operators.corpus.append import KNOWN, append
from ...operators.corpus.batch import Batch
from ...operators.corpus.commit import Chain
from ...operators.corpus.datasets import DatasetEntry, DatasetRecord
from ...operators.corpus.draft import Draft
from ...operators.corpus.tables import EPISODES, PAIR_SIDES, PAIRS, live, with_values
from ...operators.formats.blame import with_advice
from .piece import Outcome, Piece
from .receipt import Receipt
from .survey import Survey

_OPERATION = "convert"


class Publisher:
    def __init__(self, chain: Chain, receipts: dict[str, Receipt], *, skip_errors: bool) -> None:
        self._chain, self._receipts, self._skip_errors = chain, receipts, skip_errors
        self._datasets: dict[str, DatasetEntry] = {}
        self._waiting: dict[str, list[Batch]] = defaultdict(list)

    def begin(self, *, overwrite: bool) -> None:
        """Enter every dataset, which fixes their order."""

        def claim(draft: Draft) -> dict[str, DatasetEntry]:
            datasets = {}
            for name, receipt in self._receipts.items():
                recipe = receipt.survey.recipe
                record = DatasetRecord(receipt.survey.metadata, recipe.settings)
                datasets[name] = draft.claim_dataset(name, record, source=recipe.found.identity, overwrite=overwrite)
                _move(draft, datasets[name], receipt.survey.moved)
            draft.put_datasets(datasets.values())
            return datasets

        self._datasets = self._chain.commit(_OPERATION, claim)

    def receive(self, piece: Piece, outcome: Outcome) -> int:
        self._waiting[piece.recipe.name].append(outcome.batch)
        self._receipts[piece.recipe.name].note(outcome)
        if outcome.failures and not self._skip_errors:
            raise with_advice(next(iter(outcome.failures.values())))
        return len(outcome.batch.rows)

    def commit(self) -> None:
        def add(draft: Draft) -> dict[str, Counter[str]]:
            return {name: append(draft, self._datasets[name], batches) for name, batches in waiting.items()}

        waiting, self._waiting = self._waiting, defaultdict(list)
        for name, outcomes in (self._chain.commit(_OPERATION, add) if waiting else {}).items():
            self._receipts[name].outcomes += outcomes

    def end(self) -> None:
        """After a complete pass, remove what vanished and add the pairs. Keep the receipt of each changed dataset."""

        def close(draft: Draft) -> None:
            reports = {}
            for name, receipt in self._receipts.items():
                dataset, before = draft.still_there(self._datasets[name]), draft.snapshot
                if not receipt.remaining:
                    if len(gone := draft.find(dataset.id, receipt.survey.vanished)):
                        draft.forget(gone)
                    receipt.removed = len(live(gone))
                    self._add_pairs(draft, dataset, receipt.survey)
                did_work = receipt.outcomes.total() > receipt.outcomes[KNOWN]
                if did_work or draft.snapshot != before or draft.run(dataset.id) is None:
                    reports[dataset.id] = receipt.to_plain()
            draft.put_runs(reports)

        self._chain.commit(_OPERATION, close)

    def _add_pairs(self, draft: Draft, dataset: DatasetEntry, survey: Survey) -> None:
        """Add the source's pairs whose episodes are live, unless the corpus has them."""
        if not survey.pairs:
            return
        members = {
            other.member: self._datasets[name].id
            for name, receipt in self._receipts.items()
            if (other := receipt.survey.recipe.found).location == survey.recipe.found.location
        }
        steps = {
            (row["dataset"], row["key"]): row["num_steps"]
            for id in {dataset.id, *(members.get(pair.other_member, dataset.id) for pair in survey.pairs)}
            for rows in draft.ledger(id)
            for row in live(rows).select(["dataset", "key", "num_steps"]).to_pylist()
        }
        stored = Counter(
            _identity(row)
            for rows in draft.table(PAIRS).scan()
            for row in rows.filter(pc.equal(rows["dataset"], dataset.id)).to_pylist()
        )
        new = []
        for pair in survey.pairs:
            ids = dataset.id, dataset.id if pair.other_member is None else members.get(pair.other_member)
            if not all(side in steps for side in zip(ids, pair.keys, strict=True)):
                continue
            row: dict[str, Any] = {}
            for n, side in enumerate(PAIR_SIDES):
                start, stop = pair.spans[n] if pair.spans else (0, steps[ids[n], pair.keys[n]])
                start, stop = (min(step, steps[ids[n], pair.keys[n]]) for step in (start, stop))  # After transforms.
                values = {"dataset": ids[n], "key": pair.keys[n], "start": start, "stop": stop, "votes": pair.votes[n]}
                values["beta_priori"] = pair.priors and pair.priors[n]
                row |= {name + side: value for name, value in values.items()}
            stored[_identity(row)] -= 1
            if stored[_identity(row)] < 0:
                new.append(row)
        draft.add_pairs(new)


def _identity(pair: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(pair[name + side] for side in PAIR_SIDES for name in ("dataset", "key", "start", "stop"))


def _move(draft: Draft, dataset: DatasetEntry, places: dict[str, int]) -> None:
    """Follow the source's order, where it has gained or lost episodes."""
    if len(rows := draft.find(dataset.id, list(places))):
        positions = pa.array([places[key] for key in rows["key"].to_pylist()])
        draft.put(EPISODES, with_values(rows, position=positions), remove=rows)
