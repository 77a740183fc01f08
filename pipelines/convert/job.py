from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

from ...operators.corpus.commits.chain import Chain
from ...operators.corpus.commits.patience import CommitGivenUp
from ...operators.corpus.index import history
from ...operators.corpus.index.index import Index
from ...operators.corpus.shards.layout import Layout
from ...operators.corpus.writing.replacement import LOSSES
from ...operators.errors import RollmillError, SourceError, UsageError, UserCodeError, reworded
from ...operators.options.layout import ShardOptions
from ...operators.sources.discovery import Discovery
from ...operators.sources.registry import is_user_code
from ...operators.units import parse_size
from ..options.adding import ConvertOptions
from ..reports.adding import ConvertCounts, ConvertReport
from ..runtime import Runtime, status_of
from ..runtime.job import job
from .departures import foresee
from .mapped import with_mapping
from .piece import BYTES_PER_SECOND, Converter, ConvertPiece, plan_pieces, total_cost
from .publish import ConvertPublisher, allow_mending
from .receipt import Receipt
from .recipe import ConvertRecipe
from .sources import find_recipes, parse_sources
from .survey import Survey, survey

_SECONDS_PER_SURVEY = 0.1
_FEW_DATASETS = 8
_LISTED_FILES = 20


@job(ConvertOptions)
def convert(options: ConvertOptions) -> ConvertReport:
    """Convert the datasets found in each source into the corpus at `url`, and return the receipt.

    A source is a file, folder, glob or bucket prefix; or a dict with that as `path` and options of its own.
    Running it again converts only what is new, changed or failed. Stored episodes that the source no longer shows
    in full stay, if they are many or carry labels or votes, unless `prune` is set.
    """
    if options.on_error not in ("stop", "skip"):
        raise UsageError(f"Expected on_error to be 'stop' or 'skip', found {options.on_error!r}.")
    skip_errors, dry_run = options.on_error == "skip", options.dry_run
    sources = [(place, with_mapping(place, own)) for place, own in parse_sources(options)]
    task_bytes = None if options.task_size is None else parse_size(options.task_size)
    with Runtime("convert", options) as runtime:
        store = history.store_for_writing(options.url, options.storage_options)
        snapshot = history.latest_or_none(store)
        index = Index(store, snapshot) if snapshot else None
        layout = Layout.of(snapshot).updated(options.narrowed(ShardOptions))  # The rest may differ by source.

        runtime.require(
            reads=[*(place for place, _ in sources), store.root],
            writes=[] if dry_run else [store.root],
            user_code=any(own.transform or is_user_code(own.format) for _, own in sources),
        )
        recipes, findings = find_recipes(sources, store.root, index, layout, runtime.map)
        plan = partial(survey, index, options.prune)
        try:
            surveys = _survey_all(runtime, recipes, plan, findings, skip_errors or dry_run)
        except UserCodeError:
            if not dry_run:
                allow_mending(store, recipes)
            raise
        receipts = {each.recipe.name: Receipt(each, dry_run=dry_run) for each in surveys if not each.failure}

        seconds = sum(total_cost(each.to_confirm) + total_cost(each.todo) for each in surveys) / BYTES_PER_SECOND
        pieces = plan_pieces(surveys, task_bytes, runtime.expected_workers(seconds))
        for piece in pieces:
            receipts[piece.recipe.name].tasks += 1

        error = None
        if dry_run and index:
            for receipt in receipts.values():
                receipt.effect = foresee(index, receipt.survey)
        elif receipts and not dry_run and len(surveys) == len(recipes):
            chain = Chain(store, create=True)
            publisher = ConvertPublisher(chain, receipts, skip_errors=skip_errors)
            error = _run(runtime, Converter(store, index, skip_errors, options.check), pieces, publisher, seconds)
            if isinstance(error, UserCodeError):
                allow_mending(store, recipes)
                chain.refresh()
            snapshot = chain.snapshot

        datasets = [receipt.to_plain(receipt.effect) for receipt in receipts.values()]
        totals = _sum_of(datasets)
        stopped = len(surveys) < len(recipes) or (totals["remaining"] and not dry_run)
        skipped = totals["failed"] or findings.broken or (totals["outdated"] and not stopped)
        report: ConvertReport = {
            "corpus": str(store.root),
            "version": snapshot.version if snapshot else None,
            "status": status_of(faults=findings.broken and not datasets, skipped=skipped, remaining=stopped),
            "dry_run": dry_run,
            **totals,
            "datasets": datasets,
            "unreadable": [{"source": source, "reason": str(error)} for source, error in findings.broken.items()],
            "ignored_files": len(findings.ignored),
            "ignored": findings.ignored[:_LISTED_FILES],
            **runtime.usage(),
        }
        return runtime.finish(report, error)


def _run(
    runtime: Runtime, converter: Converter, pieces: list[ConvertPiece], publisher: ConvertPublisher, seconds: float
) -> RollmillError | None:
    """Convert and commit, and return the error that ended it early. What must be confirmed comes before any change."""

    def run(pieces: list[ConvertPiece]) -> None:
        total = sum(len(piece.entries) for piece in pieces)
        try:
            runtime.run(
                converter, pieces, publisher.receive, commit=publisher.commit_if_due, total=total, seconds=seconds
            )
        finally:
            publisher.commit()
        if publisher.error:
            raise publisher.error

    error = None
    try:
        run([piece for piece in pieces if piece.only_confirms])
        publisher.begin()
        run([piece for piece in pieces if not piece.only_confirms])
    except (SourceError, UserCodeError) as failure:
        error = publisher.error or failure  # A source that changes under its reader looks damaged.
    except RollmillError as failure:
        return failure
    try:
        publisher.end()
    except CommitGivenUp as failure:
        return error or failure
    return error


def _survey_all(
    runtime: Runtime,
    recipes: list[ConvertRecipe],
    plan: Callable[[ConvertRecipe], Survey],
    findings: Discovery,
    tolerant: bool,
) -> list[Survey]:
    surveys: dict[str, Survey] = {}

    def refuse_broken() -> None:
        if findings.broken and not tolerant:
            others = len(recipes) + len(findings.broken) > 1 + len([s for s in surveys.values() if s.failure])
            advice = " To convert the rest all the same, use --on-error skip." if others else ""
            first = next(iter(findings.broken.values()))
            raise reworded(first, f"{first}\nNothing was converted.{advice}")

    def receive(recipe: ConvertRecipe, result: Survey) -> int:
        surveys[recipe.name] = result
        if result.is_blank and not (len(surveys) == len(recipes) and all(s.is_blank for s in surveys.values())):
            findings.ignored.insert(0, recipe.found.identity)
        elif result.failure:
            findings.broken[recipe.found.identity] = result.failure
        refuse_broken()
        return 1

    refuse_broken()
    runtime.run(
        plan,
        recipes,
        receive,
        total=len(recipes),
        unit="datasets planned",
        seconds=_SECONDS_PER_SURVEY * len(recipes),
        preparatory=len(recipes) <= _FEW_DATASETS,
    )
    return [surveys[recipe.name] for recipe in recipes if recipe.name in surveys]


def _sum_of(datasets: Sequence[Mapping[str, Any]]) -> ConvertCounts:
    names = [name for name in ConvertCounts.__annotations__ if name != "curation_lost"]
    counts = {name: sum(dataset[name] for dataset in datasets) for name in names}
    losses = {name: sum(dataset["curation_lost"][name] for dataset in datasets) for name in LOSSES}
    return cast(ConvertCounts, {**counts, "curation_lost": losses})
