"""Planning one dataset: what its source holds, against what the ledger has settled."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from ...operators.containers.account import Account
from ...operators.corpus.commits.draft import conflict_with, has_settled_rows
from ...operators.corpus.index.datasets import UNFINISHED, DatasetEntry, settings_conflict
from ...operators.corpus.index.index import Index
from ...operators.corpus.index.provenance import Row
from ...operators.corpus.index.schemas import DELETED, EPISODES, EVICTED, FILTERED, LIVE, STANDSTILL, UNSETTLED
from ...operators.corpus.index.snapshot import Snapshot
from ...operators.corpus.reading.where import Where, index_columns
from ...operators.corpus.shards.description import ColumnStorage
from ...operators.corpus.writing.replacement import Terms, is_outdated, version_of
from ...operators.errors import ConflictError, RollmillError, SourceError, bad_source
from ...operators.long_lists import PackedList, in_batches
from ...operators.model.columns import as_column
from ...operators.model.json_values import to_plain
from ...operators.model.roles import Roles, names_colour_of_depth_camera
from ...operators.model.schema import Shapes, shapes_of
from ...operators.model.step_runs import lineage, parent_key
from ...operators.sources.blame import is_source_fault, why_unreadable
from ...operators.sources.corpus import CorpusSource
from ...operators.sources.source import Entry, NoSteps, Pair, Plan, Source, SupportsPreview
from ...operators.sources.watch import Listing, Watch
from ...operators.transforms import Changes, Dropped
from .planning import standstill
from .planning.alignment import Alignment
from .planning.standstill import Standstill
from .planning.worklist import PlacedEntry, Worklist
from .recipe import ConvertRecipe

_SAMPLE_ATTEMPTS = 5
_ROWS_AT_ONCE = 1024


@dataclass
class Survey:
    """The plan for one dataset: which entries to read, and what becomes of the stored rows."""

    recipe: ConvertRecipe
    failure: RollmillError | None = None  # Why the source cannot be read at all.
    is_blank: bool = False  # The failure is only that nothing has been recorded in it yet.
    snapshot: Snapshot = field(default_factory=Snapshot)  # That the source was held against.
    dataset: DatasetEntry | None = None  # As the corpus has it, if it holds any work.
    terms: Terms = field(default_factory=Terms)
    starts_overwrite: bool = False
    resumes_overwrite: bool = False
    standstill: Standstill | None = None  # The last run's note, if it holds. Then the source was not listed.
    is_left_out: bool = False  # It gives no episode, and the corpus is to hold no trace of it.
    found: int = 0
    episodes_before: int = 0
    todo: Worklist = field(default_factory=Worklist)
    to_confirm: Worklist = field(default_factory=Worklist)  # Must be unchanged for the job to go on.
    settled: Counter[str] = field(default_factory=Counter)  # By state.
    beyond_limit: int = 0
    moved: PackedList[tuple[str, int]] = field(default_factory=PackedList)  # The new place of keys that stay.
    vanished: list[str] = field(default_factory=list)  # Keys that the source no longer lists.
    hidden: list[str] = field(default_factory=list)  # Episodes that it does not list because it is damaged.
    surplus: list[str] = field(default_factory=list)  # Keys that an overwrite is meant to be without.
    split: set[str] = field(default_factory=set)  # Keys that were split here, and live on as pieces.
    pieces: dict[str, list[str]] = field(default_factory=dict)  # The stored keys that a transform made of an entry.
    plan_messages: tuple[list[str], list[str]] = ([], [])  # The warnings and guesses from listing the source.
    watch: Watch = field(default_factory=Watch)
    metadata: dict[str, Any] = field(default_factory=dict)
    pairs: list[Pair] = field(default_factory=list)
    columns: dict[str, ColumnStorage] = field(default_factory=dict)  # Of the first episode to convert.
    lengths: tuple[int | None, int] = (None, 0)  # Of that episode, as it is stored and as it will be.
    shapes: Shapes = field(default_factory=dict)
    account: Account = field(default_factory=Account)
    changes: Changes = field(default_factory=Changes)

    @property
    def overwrites(self) -> bool:
        return self.starts_overwrite or self.resumes_overwrite

    def inputs(self, files: str) -> str:
        recipe = self.recipe
        return standstill.inputs_of(files, recipe.found.identity, recipe.settings, recipe.limit, recipe.roles.stated)


def survey(index: Index | None, prune: bool, recipe: ConvertRecipe) -> Survey:
    """`index` is None where the corpus is new."""
    result, overwrite = Survey(recipe, terms=Terms(prune)), recipe.overwrite
    if index:
        result.snapshot = index.snapshot
        _meet_dataset(result, index, overwrite)
    try:
        with result.recipe.open() as source:
            result.account = source.account
            if recipe.namesake:
                source.account.warn(
                    f"The corpus has {recipe.found.name!r} from {recipe.namesake}. If this is that data, moved or "
                    f"copied, it is now there twice: to replace it, use --name {recipe.found.name} --overwrite."
                )
            if _stands_still(result, index, source):
                return result
            plan = source.plan()
            result.plan_messages = list(source.account.warnings), list(source.account.guesses)
            entries = plan.entries
            if isinstance(source, CorpusSource):  # Its keys are known to differ, so those past the limit need no look.
                entries = entries[: recipe.limit]
            result.watch.planned = Listing(entries if result.dataset else _all_to_do(result, entries))
            _check(plan, result.watch.planned, may_be_empty=isinstance(source, CorpusSource))
            result.found, result.metadata, result.pairs = len(plan.entries), to_plain(plan.metadata), plan.pairs
            if isinstance(source, CorpusSource) and not result.dataset and not _selects_any(recipe, source, plan):
                return Survey(recipe, is_left_out=True, found=result.found, settled=Counter({FILTERED: result.found}))
            result.terms = replace(result.terms, positional_keys=plan.positional_keys)
            if index and result.dataset:
                _reconcile(result, index, result.dataset.id, plan, entries)
            else:
                result.beyond_limit = result.found - len(result.todo)
            stored_shapes = {} if result.starts_overwrite else result.shapes
            result.recipe = result.recipe.with_roles(result.metadata, stored_shapes)
            _sample(result, source, index)
            _follow_transforms(result)
            _record_roles(result, stored_shapes)
    except NoSteps as reason:
        failure = bad_source(recipe.found.location, f"holds no episodes: {reason}", "Check the path.")
        return Survey(recipe, failure, is_blank=not result.dataset)
    except Exception as error:
        if isinstance(error, ConflictError) or not is_source_fault(error):
            raise
        return Survey(recipe, why_unreadable(recipe.found.location, error))
    return result


def _meet_dataset(result: Survey, index: Index, overwrite: bool) -> None:
    """Decide whether this run adds to the stored dataset, starts to overwrite it, or goes on doing so."""
    recipe = result.recipe
    dataset = index.dataset_named(recipe.name)
    if dataset is None or not has_settled_rows(index, dataset):
        return
    conflict = conflict_with(index, dataset, recipe.settings, recipe.found.identity)
    if conflict and not overwrite:
        raise conflict
    record = dataset.record(index.store)
    unfinished = record.settings.get(UNFINISHED, {})
    result.dataset, result.shapes = dataset, unfinished.get("shapes", record.shapes)
    result.resumes_overwrite = bool(unfinished) and not conflict
    result.starts_overwrite = overwrite and not result.resumes_overwrite
    if not result.starts_overwrite:
        result.recipe = replace(recipe, stored_metadata=record.metadata)
    has_other_settings = settings_conflict(recipe.name, record.settings, recipe.settings) is not None
    result.terms = replace(
        result.terms,
        other_source=unfinished.get("other_source") or dataset.source != recipe.found.identity,
        other_settings=unfinished.get("other_settings") or has_other_settings,
    )


def _stands_still(result: Survey, index: Index | None, source: Source) -> bool:
    """Settle the survey from what the last run noted, if neither the source nor its rows have changed since."""
    recipe, note, is_dear = result.recipe, None, False
    if index and result.dataset and not (recipe.overwrite or result.overwrites):
        run = index.run(result.dataset.id) or {}
        note, is_dear = run.get(STANDSTILL), standstill.is_dear_to_plan(source.location, run.get("found", 0))
        is_dear |= note is not None
    if is_dear or recipe.overwrite or result.dataset is None or source.reads_planned_version:
        result.watch.note_files(source)
    files = result.watch.files_as_planned
    if not (index and result.dataset and note and files and note["inputs"] == result.inputs(files)):
        return False
    if note.get("pairs") not in (None, standstill.pairs_of(index)):
        return False
    rows = standstill.settled_rows(index, result.dataset.id, note["found"] - note["beyond_limit"])
    if rows is None or rows[0] != note["digest"]:
        return False
    result.found, result.beyond_limit, result.settled = note["found"], note["beyond_limit"], rows[1]
    result.episodes_before, result.standstill = result.settled[LIVE], note
    result.plan_messages = note["warnings"], note["guesses"]
    result.account.warnings[:], result.account.guesses[:] = result.plan_messages
    return True


def _check(plan: Plan, listing: Listing, *, may_be_empty: bool) -> None:
    if not plan.entries and not may_be_empty:
        raise SourceError("It holds no episodes. Check that it was written completely.")
    if not listing.may_repeat_a_key:
        return
    for key, count in Counter(entry.key for entry in plan.entries).most_common(1):
        if count > 1:
            raise SourceError(f"{count} of its episodes are named {key!r}; expected each name once.")


def _selects_any(recipe: ConvertRecipe, source: CorpusSource, plan: Plan) -> bool:
    entries = plan.entries[: recipe.limit]
    where = Where(recipe.where or "true")
    if not recipe.transforms.settings:
        rest = (entry.locator[1] | {"added_at": None} for entry in entries)
        for rows in in_batches(rest, _ROWS_AT_ONCE):
            if any(where.test(index_columns(EPISODES.rows(rows), recipe.name))):
                return True
        return False
    recipe = recipe.with_roles(to_plain(plan.metadata), {})
    for entry in entries:
        try:
            if any(recipe.selects(where, episode) for episode in recipe.read(source, entry)):
                return True
        except (Dropped, NoSteps):
            continue
        except Exception as error:
            if not is_source_fault(error):
                raise
            return True  # Its task will report it.
    return False


def _all_to_do(result: Survey, entries: Iterable[Entry]) -> Iterator[Entry]:
    """With no rows to hold them against, entries are sorted on their first pass. A huge source makes them for each."""
    limit = result.recipe.limit
    for position, entry in enumerate(entries):
        if limit is None or position < limit:
            result.todo.append((position, entry))
        yield entry


def _reconcile(result: Survey, index: Index, dataset: int, plan: Plan, entries: Sequence[Entry]) -> None:
    """Sort the entries and the stored rows. `entries` may leave out those past the limit."""
    stored = Alignment(index, dataset, result.watch.planned)
    if len(entries) < len(plan.entries) and not stored.lists_every_row:
        entries = plan.entries
        result.watch.planned = Listing(entries)
        stored = Alignment(index, dataset, result.watch.planned)
    if result.recipe.overwrite and plan.positional_keys and stored.has_changed_episodes():
        result.starts_overwrite, result.resumes_overwrite = True, False
        result.terms = replace(result.terms, other_source=True)
    result.episodes_before, result.beyond_limit = stored.episodes, len(plan.entries) - len(entries)

    unlisted = _without_transformed_pieces(result, stored.unlisted(outdated=result.starts_overwrite))
    pieces = _note_split_episodes(result, unlisted)
    for number, (position, entry, row) in enumerate(stored.walk(entries, outdated=result.starts_overwrite)):
        _sort_entry(result, plan, number, (position, entry), row)
    _sort_unlisted(result, plan, unlisted, pieces)
    if result.to_confirm and result.vanished:
        raise needs_overwrite(result.recipe)
    if result.todo or not stored.is_in_order:
        result.moved = stored.moves


def _note_split_episodes(result: Survey, unlisted: Iterable[Row]) -> set[str]:
    """Returns the keys of the pieces that were cut from listed episodes here."""
    pieces, cut = set(), set()
    for row in unlisted:
        whole = _whole_of(row)
        if whole is None or whole not in result.watch.planned:
            continue
        pieces.add(row["key"])
        if is_outdated(row):
            cut.add(whole)
        elif row["state"] == LIVE:
            result.split.add(whole)
    result.terms = replace(result.terms, cut=frozenset(cut))
    return pieces


def _without_transformed_pieces(result: Survey, unlisted: Iterable[Row]) -> PackedList[Row]:
    """The pieces that a transform made of a listed entry come and go with a read of that entry."""
    others: PackedList[Row] = PackedList()
    for row in unlisted:
        parent = row["key"].rpartition("[")[0]
        is_made = parent in lineage(row["key"]) and version_of(row) and parent in result.watch.planned
        if is_made and (result.recipe.transforms.functions or is_outdated(row)):
            result.pieces.setdefault(parent, []).append(row["key"])
        else:
            others.append(row)
    return others


def _sort_entry(result: Survey, plan: Plan, number: int, work: PlacedEntry, row: Row | None) -> None:
    """Decide whether one of the source's entries is to be read."""
    recipe, terms, entry = result.recipe, result.terms, work[1]
    if recipe.limit is not None and number >= recipe.limit:
        result.beyond_limit += 1
        if row and is_outdated(row) and row["state"] != DELETED:
            result.surplus.append(entry.key)
    elif row is None or row["state"] in UNSETTLED:
        result.todo.append(work)
    elif is_outdated(row):
        is_same_episode = entry.key not in terms.cut and terms.trusts_key(row, entry.version)
        stays_deleted = row["state"] == DELETED and is_same_episode
        stays_evicted = row["state"] == EVICTED and result.snapshot.capacity
        if stays_deleted or stays_evicted:
            result.settled[row["state"]] += 1
        else:
            result.todo.append(work)
    elif row["source_version"] == entry.version and row["state"] == FILTERED and entry.key in result.pieces:
        result.settled[LIVE] += 1
    elif row["source_version"] in (None, entry.version):
        result.settled[row["state"]] += 1
    elif plan.positional_keys:
        result.to_confirm.append(work)
    elif row["state"] in (DELETED, EVICTED) and entry.key not in result.split:
        result.settled[row["state"]] += 1
    else:
        result.todo.append(work)


def _sort_unlisted(result: Survey, plan: Plan, unlisted: Iterable[Row], pieces: Container[str]) -> None:
    """Decide for each stored row that the source does not list whether it may have to go."""
    recipe, terms = result.recipe, result.terms
    gone = set()  # Deleted keys that have left the source. One that was split takes its pieces along.
    others: PackedList[Row] = PackedList()
    for row in unlisted:
        key = row["key"]
        if plan.is_partial or key in plan.lost:
            if row["state"] == LIVE and row["source_version"]:
                result.hidden.append(key)
        elif is_outdated(row) and (terms.other_source or key in pieces):
            result.surplus.append(key)
        elif is_outdated(row) or (row["source_version"] and recipe.limit is None):  # Others came from elsewhere.
            result.vanished.append(key)
            if row["state"] == DELETED:
                gone.add(key)
        else:
            others.append(row)
    if gone:
        result.vanished += [row["key"] for row in others if _whole_of(row) in gone]


def _whole_of(row: Row) -> str | None:
    """The key of the episode that this one was cut from."""
    if version_of(row) is None:
        return parent_key(row["key"])
    return None


def needs_overwrite(recipe: ConvertRecipe) -> ConflictError:
    return ConflictError(
        f"{recipe.found.location} has changed since it became dataset {recipe.name!r}, and its episodes are known only "
        "by their place in it. No episode was changed. Replace the dataset with --overwrite, or choose another --name."
    )


def _sample(result: Survey, source: Source, index: Index | None) -> None:
    """Fix the dataset's shapes now, so that which episodes break them does not depend on which task ends first."""
    recipe, stored_shapes = result.recipe, result.shapes
    if result.starts_overwrite:
        result.shapes = {}
    source.stored_shapes = result.shapes
    for _, entry in islice(result.todo, _SAMPLE_ATTEMPTS):
        stored_lengths = []  # Of its row, if it has one.
        if index and result.dataset:
            stored_lengths = index.find(result.dataset.id, [entry.key])["num_steps"].to_pylist()
        try:
            episode = None
            if isinstance(source, SupportsPreview) and not stored_lengths and not recipe.transforms.settings:
                episode = source.preview(entry)
            if episode is None:
                episode = recipe.read(source, entry, result.changes)[0]
            columns = {name: as_column(column) for name, column in episode.columns.items()}
        except Exception as error:
            if not is_source_fault(error):
                raise
            continue  # Its task will report it.
        result.columns = {name: recipe.layout.storage_for(name, column) for name, column in columns.items()}
        result.shapes = shapes_of({name: c.type for name, c in columns.items() if len(c)}) | result.shapes
        result.lengths = next(iter(stored_lengths), None), episode.num_steps
        if any(stored_shapes.get(name) not in (None, shape) for name, shape in result.shapes.items() if shape):
            result.terms = replace(result.terms, other_settings=True)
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


def _record_roles(result: Survey, stored_shapes: Shapes) -> None:
    recipe = result.recipe
    roles = recipe.layout.roles
    if recipe.transforms.edits:  # See `with_roles`, which would take these for an earlier version's next time.
        for name, storage in result.columns.items():
            role = roles.of(name, storage.type)
            if role and name not in stored_shapes and names_colour_of_depth_camera(name):
                roles |= Roles({name: role})
    result.metadata |= roles.as_metadata()
    if result.columns:
        for warning in recipe.roles.unmatched([*result.columns, *result.changes.columns]):
            result.account.warn(warning)


def already_there(result: Survey) -> int:
    return result.settled.total() - result.settled[FILTERED]
