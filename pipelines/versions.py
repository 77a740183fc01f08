"""`tag` and `rollback`: naming a snapshot, and going back to one."""

import re
from typing import Any

from ..operators.corpus.commits import dates
from ..operators.corpus.commits.chain import Chain
from ..operators.corpus.commits.draft import Draft
from ..operators.corpus.index import history
from ..operators.errors import ConflictError, NotFoundError, UsageError
from .options.maintaining import RollbackOptions, TagOptions
from .runtime.job import job

_TAG = re.compile(r"(?!\d+$)\w[\w.+-]{0,99}")


@job(TagOptions)
def tag(options: TagOptions) -> dict[str, Any]:
    """Name the newest snapshot, or the one that `version` or `URL@VERSION` says. `gc` keeps a tagged snapshot."""
    if not (isinstance(options.name, str) and _TAG.fullmatch(options.name)):
        raise UsageError(
            "Expected a tag of up to 100 letters, digits and _.+-, not only digits, such as v1.0; "
            f"found {options.name!r:.120}."
        )
    store, label = history.parse_address(options.url, options.storage_options)
    chain = Chain(store)
    first = chain.snapshot
    wanted = label if options.version is None else options.version
    if wanted is None:
        # Tagging is itself a commit, so a repeat finds its tag on an earlier version with the same contents.
        held = first.tags.get(options.name)
        wanted = held if held is not None and history.load(store, held).tables == first.tables else first.version

    def add(draft: Draft) -> int:
        tags, target = draft.base.tags, history.version_named(store, draft.base, wanted)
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
        draft.details.update(tag=options.name, version=(target := tags.pop(options.name)))
        draft.set(tags=tags)
        return target

    tagged = chain.commit("untag", remove) if options.delete else chain.commit("tag", add)
    return {"version": chain.snapshot.version, "tag": options.name, "tagged": tagged, "deleted": options.delete}


@job(RollbackOptions)
def rollback(options: RollbackOptions) -> dict[str, Any]:
    """Commit an earlier snapshot's contents, layout and capacity again. History, tags and expiry stay."""
    chain = Chain(history.store_for_writing(options.url, options.storage_options))

    def restore(draft: Draft) -> dict[str, int]:
        target = history.load(draft.store, history.version_named(draft.store, draft.base, options.version))
        before = draft.total("episodes")
        draft.set(tables=target.tables, layout=target.layout, capacity=target.capacity)
        if draft.snapshot != draft.base and target.committed_at > draft.time:
            dates.redate(draft)
        draft.details["to"] = target.version
        return {"restored": target.version, "episodes_before": before, "episodes": draft.total("episodes")}

    report = restore(Draft(chain.store, chain.snapshot)) if options.dry_run else chain.commit("rollback", restore)
    return {"version": chain.snapshot.version, "dry_run": options.dry_run, **report}
