"""`tag` and `rollback`: naming a snapshot, and going back to one."""

import re

from ..operators.corpus.commits import dates
from ..operators.corpus.commits.chain import Chain
from ..operators.corpus.commits.draft import Draft
from ..operators.corpus.files.store import CorpusFiles
from ..operators.corpus.index import history
from ..operators.corpus.index.snapshot import Snapshot
from ..operators.errors import ConflictError, NotFoundError, UsageError
from .options.maintaining import RollbackOptions, TagOptions
from .reports.maintaining import Restoration, RollbackReport, TagReport
from .runtime.job import job

_TAG = re.compile(r"(?!\d+$)\w[\w.+-]{0,99}")


@job(TagOptions)
def tag(options: TagOptions) -> TagReport:
    """Name the newest snapshot, or the one that `version` or `URL@VERSION` says. `gc` keeps a tagged snapshot."""
    if not (isinstance(options.name, str) and _TAG.fullmatch(options.name)):
        raise UsageError(
            "Expected a tag of up to 100 letters, digits and _.+-, not only digits, such as v1.0; "
            f"found {options.name!r:.120}."
        )
    store, label = history.parse_address(options.url, options.storage_options)
    chain = Chain(store)
    wanted = options.version
    if wanted is None:
        wanted = label
    if wanted is None:
        wanted = _present_version(store, chain.snapshot, options.name)

    def add(draft: Draft) -> int:
        tags = draft.base.tags
        target = history.version_named(store, draft.base, wanted)
        if tags.get(options.name, target) != target and not options.overwrite:
            raise ConflictError(
                f"In {store.root}, {options.name!r} already tags version {tags[options.name]}. Nothing was changed. "
                "Choose another name, or move the tag with --overwrite."
            )
        draft.set(tags=tags | {options.name: target})
        draft.details.update(tag=options.name, version=target)
        return target

    def remove(draft: Draft) -> int:
        tags = dict(draft.base.tags)
        if options.name not in tags:
            raise NotFoundError(f"{store.root} has no tag {options.name!r}. Its tags are {list(tags)[:10]}.")
        target = tags.pop(options.name)
        draft.details.update(tag=options.name, version=target)
        draft.set(tags=tags)
        return target

    if options.delete:
        tagged = chain.commit("untag", remove)
    else:
        tagged = chain.commit("tag", add)
    return {
        "status": "done",
        "version": chain.snapshot.version,
        "tag": options.name,
        "tagged": tagged,
        "deleted": options.delete,
    }


def _present_version(store: CorpusFiles, newest: Snapshot, name: str) -> int:
    """The version to tag by default. Tagging is itself a commit, so a repeat finds its tag on an earlier, equal one."""
    held = newest.tags.get(name)
    if held is not None and history.load(store, held).tables == newest.tables:
        return held
    return newest.version


@job(RollbackOptions)
def rollback(options: RollbackOptions) -> RollbackReport:
    """Commit an earlier snapshot's contents, layout and capacity again. History, tags and expiry stay."""
    chain = Chain(history.store_for_writing(options.url, options.storage_options))

    def restore(draft: Draft) -> Restoration:
        target = history.load(draft.store, history.version_named(draft.store, draft.base, options.version))
        before = draft.total("episodes")
        draft.set(tables=target.tables, layout=target.layout, capacity=target.capacity)
        if draft.snapshot != draft.base and target.committed_at > draft.time:
            dates.redate(draft)
        draft.details["to"] = target.version
        return {"restored": target.version, "episodes_before": before, "episodes": draft.total("episodes")}

    if options.dry_run:
        restoration = restore(Draft(chain.store, chain.snapshot))
    else:
        restoration = chain.commit("rollback", restore)
    return {"status": "done", "version": chain.snapshot.version, "dry_run": options.dry_run, **restoration}
