"""Planning one dataset: what its source holds, against what the ledger has settled."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from ...operators.columns import as_column
from ...operators.corpus.datasets import Shapes, shapes_of
from ...operators.corpus.draft import conflict_with
from ...operators.corpus.index import Index
from ...operators.corpus.shard import ColumnStorage
from ...operators.corpus.tables import DELETED, EVICTED, FILTERED, UNSETTLED
from ...operators.errors import ConflictError, SourceError
from ...operators.formats.blame import is_source_fault, locate
from ...operators.formats.source import Account, Entry, NoSteps, Pair, Plan, Source
from ...operators.plain import to_plain
from ...operators.transforms import Changes
from .recipe import Recipe

_SAMPLE_ATTEMPTS = 5


@dataclass
class Survey:
    recipe: Recipe
    failure: str | None = None  # Why the source cannot be read at all.
    is_blank: bool = False  # The failure is only that nothing has been recorded in it yet.
    found: int = 0
    todo: list[tuple[int, Entry]] = field(default_factory=list)  # With each one's place in the source.
    settled: Counter[str] = field(default_factory=Counter)  # By state.
    beyond_limit: int = 0
    moved: dict[str, int] = field(default_factory=dict)  # The new place of keys that stay.
    vanished: list[str] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    pairs: list[Pair] = field(default_factory=list)
    columns: dict[str, ColumnStorage] = field(default_factory=dict)  # Of the first episode to convert.
    shapes: Shapes = field(default_factory=dict)
    account: Account = field(default_factory=Account)
    changes: Changes = field(default_factory=Changes)


def survey(index: Index | None, recipe: Recipe) -> Survey:
    """`index` is None where nothing of the corpus counts: it is new, or the dataset is to be overwritten."""
    result, ledger = Survey(recipe), {}
    if index and (dataset := index.dataset_named(recipe.name)):
        if conflict := conflict_with(index, dataset, recipe.settings, recipe.found.identity):
            raise conflict
        result.shapes = dataset.record(index.store).shapes
        wanted = ["key", "state", "source_version", "position", "edited"]
        ledger = {row["key"]: row for rows in index.ledger(dataset.id) for row in rows.select(wanted).to_pylist()}
    try:
        with recipe.open() as source:
            result.account = source.account
            if recipe.namesake:
                source.account.warn(
                    f"The corpus has {recipe.found.name!r} from {recipe.namesake}. If this is that data, moved or "
                    f"copied, it is now there twice: to replace it, use --name {recipe.found.name} --overwrite."
                )
            plan = source.plan()
            _check(plan)
            result.found, result.metadata, result.pairs = len(plan.entries), to_plain(plan.metadata), plan.pairs
            _reconcile(result, plan, ledger)
            _sample(result, source)
            _follow_transforms(result)
    except NoSteps as reason:
        failure = f"{recipe.found.location} holds no episodes: {reason}. Check the path."
        return Survey(recipe, failure, is_blank=not ledger)
    except Exception as error:
        if isinstance(error, ConflictError) or not is_source_fault(error):
            raise
        return Survey(recipe, locate(recipe.found.location, error))
    return result


def _check(plan: Plan) -> None:
    if not plan.entries:
        raise SourceError("It holds no episodes. Check that it was written completely.")
    key, count = Counter(entry.key for entry in plan.entries).most_common(1)[0]
    if count > 1:
        raise SourceError(f"{count} of its episodes are named {key!r}; expected each name once.")


def _reconcile(result: Survey, plan: Plan, ledger: dict[str, dict[str, Any]]) -> None:
    recipe = result.recipe
    for position, entry in enumerate(plan.entries):
        row = ledger.pop(entry.key, None)
        if row and row["position"] != position:
            result.moved[entry.key] = position
        if recipe.limit is not None and position >= recipe.limit:
            result.beyond_limit += 1
        elif row is None or row["state"] in UNSETTLED:
            result.todo.append((position, entry))
        elif row["source_version"] in (None, entry.version):
            result.settled[row["state"]] += 1
        elif plan.positional_keys:
            raise _needs_overwrite(recipe, "its episodes are known only by their place in it")
        elif row["state"] in (DELETED, EVICTED):
            result.settled[row["state"]] += 1
        elif row["edited"]:
            raise _needs_overwrite(recipe, f"episode {entry.key!r} has been edited in the corpus")
        else:
            result.todo.append((position, entry))
    if recipe.limit is None and not plan.is_partial:
        # Rows without a version came from elsewhere, and a deleted key must stay known in case it returns.
        result.vanished = [
            key
            for key, row in ledger.items()
            if row["source_version"] and not row["edited"] and row["state"] != DELETED
        ]


def _needs_overwrite(recipe: Recipe, why: str) -> ConflictError:
    return ConflictError(
        f"{recipe.found.location} has changed since it became dataset {recipe.name!r}, and {why}. "
        "Nothing was changed. Replace the dataset with --overwrite, or choose another --name."
    )


def _sample(result: Survey, source: Source) -> None:
    """Fix the dataset's shapes now, so that which episodes break them does not depend on which task ends first."""
    recipe = result.recipe
    for _, entry in result.todo[:_SAMPLE_ATTEMPTS]:
        try:
            episode = recipe.read(source, entry, result.changes)
            columns = {name: as_column(column) for name, column in episode.columns.items()}
        except Exception as error:
            if not is_source_fault(error):
                raise
            continue  # Its task will report it.
        result.columns = {name: recipe.layout.storage_for(name, column) for name, column in columns.items()}
        result.shapes = shapes_of({name: c.type for name, c in columns.items() if len(c)}) | result.shapes
        for note in recipe.layout.unmet_image_options(result.columns):
            result.account.warn(note)
        return


def _follow_transforms(result: Survey) -> None:
    transforms = result.recipe.transforms
    result.metadata = transforms.dataset_metadata(result.metadata, result.changes)
    result.pairs = [
        replace(pair, spans=pair.spans and (transforms.span(*pair.spans[0]), transforms.span(*pair.spans[1])))
        for pair in result.pairs
    ]


def already_there(result: Survey) -> int:
    return result.settled.total() - result.settled[FILTERED]
