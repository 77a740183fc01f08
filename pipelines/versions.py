"""`tag` and `rollback`: naming a snapshot, and going back to one."""

import re
import time
from collections.abc import Iterable

from ..operators.corpus.commits import dates
from ..operators.corpus.commits.chain import Chain
from ..operators.corpus.commits.draft import Draft
from ..operators.corpus.files.store import CorpusFiles
from ..operators.corpus.index import history
from ..operators.corpus.index.snapshot import Snapshot
from ..operators.errors import ConflictError, NotFoundError, UsageError
from ..operators.options import whole_number
from .options.maintaining import RollbackOptions, TagOptions
from .reports.maintaining import Restoration, RollbackReport, TagReport
from .runtime.job import job

_TAG = re.compile(r"(?!\d+$)\w[\w.+-]{0,99}")


@job(TagOptions)
def tag(options: TagOptions) -> TagReport:
    """Name the newest snapshot, or the one that `version` or `URL@VERSION` says. `gc` keeps a tagged snapshot.

    `{date}` and `{time}` in the name become the local ones. Such a tag moves if it is made again.
    """
    name = _name_of(options)
    may_move = options.overwrite or name != options.name
    removed: list[str] = []
    store, label = history.parse_address(options.url, options.storage_options)
    chain = Chain(store)
    wanted = options.version
    if wanted is None:
        wanted = label
    if wanted is None:
        wanted = _present_version(store, chain.snapshot, name)

    def add(draft: Draft) -> int:
        tags = draft.base.tags
        target = history.version_named(store, draft.base, wanted)
        if tags.get(name, target) != target and not may_move:
            raise ConflictError(
                f"In {store.root}, {name!r} already tags version {tags[name]}. Nothing was changed. "
                "Choose another name, or move the tag with --overwrite."
            )
        if options.keep is not None:
            removed[:] = _newest_first(options.name, tags.keys() - {name})[options.keep - 1 :]
        draft.set(tags={each: version for each, version in tags.items() if each not in removed} | {name: target})
        draft.details.update(tag=name, version=target)
        if removed:
            draft.details["removed"] = list(removed)
        return target

    def remove(draft: Draft) -> int:
        tags = dict(draft.base.tags)
        if name not in tags:
            raise NotFoundError(f"{store.root} has no tag {name!r}. Its tags are {list(tags)[:10]}.")
        target = tags.pop(name)
        draft.details.update(tag=name, version=target)
        draft.set(tags=tags)
        return target

    if options.delete:
        tagged = chain.commit("untag", remove)
    else:
        tagged = chain.commit("tag", add)
    return {
        "status": "done",
        "version": chain.snapshot.version,
        "tag": name,
        "tagged": tagged,
        "deleted": options.delete,
        "removed": removed,
    }


def _name_of(options: TagOptions) -> str:
    name = options.name
    if isinstance(name, str):
        now = time.localtime()
        name = name.replace("{date}", time.strftime("%Y-%m-%d", now)).replace("{time}", time.strftime("%H%M%S", now))
    if not (isinstance(name, str) and _TAG.fullmatch(name)):
        raise UsageError(
            "Expected a tag of up to 100 letters, digits and _.+-, not only digits, such as v1.0 or nightly-{date}; "
            f"found {options.name!r:.120}."
        )
    if options.keep is not None:
        whole_number("keep", options.keep, 1)
        if "{date}" not in options.name or options.delete:
            raise UsageError("--keep is for making a dated tag. Give a name such as nightly-{date}, and no --delete.")
    return name


def _newest_first(template: str, tags: Iterable[str]) -> list[str]:
    """The tags that a name with `{date}` may have made."""
    pattern = re.escape(template)
    for field, digits in (("date", r"\d{4}-\d\d-\d\d"), ("time", r"\d{6}")):
        typed = re.escape(f"{{{field}}}")
        pattern = pattern.replace(typed, f"(?P<{field}>{digits})", 1).replace(typed, digits)
    moments = {}
    for each in tags:
        match = re.fullmatch(pattern, each)
        if match:
            moments[each] = match["date"], match.groupdict().get("time", "")
    return sorted(moments, key=moments.__getitem__, reverse=True)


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
