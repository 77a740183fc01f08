"""An HDF5 file on disk or in a bucket, opened so that nothing in it leads anywhere else.

Take members through `Hdf5File`, never by indexing an h5py group: h5py follows links into other files on disk, and
silently looks them up in the wrong file when it reads from a bucket. `values` turns datasets into columns.
"""

from __future__ import annotations

import io
import posixpath
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import h5py
import hdf5plugin  # noqa: F401  Registers Zstandard, Blosc, LZ4 and other filters.
from h5py import h5d, h5g, h5l, h5o

from ...errors import SourceError, bad_content, bad_source, describe
from ...model.schema import MAX_NESTING
from ...storage import FileInfo, Location
from ...storage.failures import no_such_file
from ...storage.ranges import ByteSpan
from ..bands import SMALL_BYTES
from ..candidate import Candidate
from .stream import Hdf5Stream

Node: TypeAlias = h5py.Group | h5py.Dataset
MAX_MEMBERS = 10_000
_SIGNATURE = b"\x89HDF\r\n\x1a\n"


@dataclass(frozen=True, slots=True)
class Link:
    """A name in a group. A soft link has neither field."""

    address: int | None = None  # Where the member starts in this file.
    external: tuple[str, str] | None = None  # Another file, and the path inside it.


class Hdf5File:
    """Gives the groups and datasets that one file itself holds."""

    def __init__(self, location: Location, info: FileInfo | None = None, content: bytes | None = None) -> None:
        """`info` saves a request, and `content`, the whole file, saves them all."""
        self.location = location
        if content is None:
            info = info or location.info()
        else:
            info = info or FileInfo(location.name, False, len(content))
        if info is None:
            raise no_such_file(location)
        self.info: FileInfo = info
        self.stream: Hdf5Stream | None = None
        if content is None and not location.is_local:
            self.stream = Hdf5Stream(location, info)
        with ExitStack() as resources:
            if self.stream:
                resources.enter_context(self.stream)
            try:
                if self.stream or content is not None:
                    self.root = h5py.File(self.stream or io.BytesIO(content or b""), "r")
                else:
                    self.root = _open_on_disk(location.path)
            except OSError as error:
                raise bad_source(
                    location,
                    f"is not a readable HDF5 file ({describe(error)})",
                    "If it is cut short or still being written, copy it again once it is complete; if it is a Git "
                    "LFS pointer, run `git lfs pull`.",
                ) from error
            resources.enter_context(self.root)
            self.close = resources.pop_all().close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def reading(self, node: Node | str) -> Iterator[None]:
        """Name the file, and the member or path, in whatever HDF5 raises."""
        try:
            yield
        except (OSError, KeyError, RuntimeError) as error:
            what = getattr(node, "name", node)
            raise bad_source(self.location, f"is damaged at {what!r} ({describe(error)})", "Restore it.") from error

    def prefetch(self, spans: Iterable[ByteSpan]) -> None:
        if self.stream:
            self.stream.prefetch(spans)

    def links(self, group: h5py.Group) -> dict[str, Link]:
        """The names in a group, without opening its members."""
        found: list[tuple[bytes, int, int]] = []
        with self.reading(group), ExitStack() as listing:
            if self.stream:
                listing.enter_context(self.stream.listing())
            group.id.links.iterate(lambda name, link: found.append((name, link.type, link.u)), info=True)
            return {_text(name): _link(group, name, kind, address) for name, kind, address in found}

    def has(self, name: str) -> bool:
        """Whether the root has such a member, which stays unopened."""
        with self.reading(name):
            return bool(self.root.id.links.exists(name.encode()))

    def any_name(self) -> str:
        """That of one of the root's members, or nothing. It takes no listing."""
        with self.reading("/"):
            name, _ = self.root.id.links.iterate(lambda name: name, order=h5py.h5.ITER_NATIVE)
        return _text(name or b"")

    def get(self, path: str, group: Any = None, _hops: int = 0) -> Any:
        """The h5py group or dataset at a path below `group` or the root, or None."""
        node = group
        if group is None or path.startswith("/"):
            node = self.root
        with self.reading(path):
            for part in path.split("/"):
                if part in ("", "."):
                    continue
                name = part.encode(errors="surrogateescape")
                if not is_group(node) or not node.id.links.exists(name):
                    return None
                node = self._open(node, name, node.id.links.get_info(name).type, _hops)
        return node

    def datasets(self, group: h5py.Group, skip: Collection[str] = ()) -> dict[str, h5py.Dataset]:
        """Every dataset below a group by its path, leaving out the paths in `skip`."""
        return {path: node for path, node in self.members(group, skip).items() if not is_group(node)}

    def members(self, group: h5py.Group, skip: Collection[str] = ()) -> dict[str, Node]:
        """Like `datasets`, with the groups too."""
        found: dict[str, Node] = {}
        with self.reading(group):
            self._walk(group, "", skip, found)
        if self.stream:
            self.stream.collect_garbage()
            with self.reading(group):
                self.stream.prefetch(_small_spans(found.values()))
        return found

    def _walk(self, group: h5py.Group, prefix: str, skip: Collection[str], found: dict[str, Node]) -> None:
        links: list[tuple[bytes, int]] = []
        group.id.links.iterate(lambda name, link: links.append((name, link.type)), info=True)
        for name, kind in links:
            path = prefix + _text(name)
            if path in skip:
                continue
            node = self._open(group, name, kind, 0)
            if node is None:
                continue
            if path.count("/") >= MAX_NESTING or len(found) >= MAX_MEMBERS:
                raise bad_source(
                    self.location,
                    f"has groups nested over {MAX_NESTING} deep, or over {MAX_MEMBERS:,} members, around "
                    f"{path[:100]!r}",
                    "A link may lead back to its own group: remove it.",
                )
            found[path] = node
            if is_group(node):
                self._walk(node, path + "/", skip, found)

    def _open(self, group: h5py.Group, name: bytes, kind: int, hops: int) -> Node | None:
        if kind == h5l.TYPE_SOFT:
            target = _text(group.id.links.get_val(name))
            if hops < MAX_NESTING // 2:
                node = self.get(target, group, hops + 1)
                if node is not None:
                    return node
            raise self._refusal(group, name, f"a link to {target!r}, which leads nowhere")
        if kind != h5l.TYPE_HARD:
            raise self._refusal(group, name, f"a link into another file, {_text(group.id.links.get_val(name)[0])!r}")
        member = h5o.open(group.id, name)
        if isinstance(member, h5g.GroupID):
            return h5py.Group(member)
        if not isinstance(member, h5d.DatasetID):
            return None  # A named type holds no data.
        dataset = h5py.Dataset(member, readonly=True)
        creation = member.get_create_plist()
        if creation.get_layout() == h5d.VIRTUAL or creation.get_external_count():
            raise self._refusal(group, name, "a dataset whose values lie elsewhere (virtual, or external storage)")
        return dataset

    def _refusal(self, group: h5py.Group, name: bytes, what: str) -> SourceError:
        return bad_content(
            self.location,
            f"{posixpath.join(group.name, _text(name))!r} is {what}",
            "Only what the file itself holds is read: copy the values into it.",
        )


def is_group(node: object) -> bool:
    return isinstance(node, h5py.Group)


def is_dataset(node: object) -> bool:
    return isinstance(node, h5py.Dataset)


def look_inside(candidate: Candidate) -> Hdf5File | None:
    """The candidate as an HDF5 file, or None if it is something else. All formats share one opening."""
    return candidate.shared(_open_candidate)


def _open_candidate(candidate: Candidate) -> Hdf5File | None:
    if not any(candidate.head.startswith(_SIGNATURE, start) for start in (0, 512)):
        return None
    return candidate.resources.enter_context(Hdf5File(candidate.location, candidate.info))


def _open_on_disk(path: str) -> h5py.File:
    """Without a lock, which network disks often refuse, unless this process already holds the file with one."""
    try:
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        if "locking" not in str(error):
            raise
        return h5py.File(path, "r")


def _small_spans(nodes: Iterable[Node]) -> Iterator[ByteSpan]:
    """Where the small datasets that are stored in one piece lie. Those of a group are worth fetching side by side."""
    for dataset in filter(is_dataset, nodes):
        start = dataset.id.get_offset()
        if start is None:
            continue
        size = dataset.id.get_storage_size()
        if size <= SMALL_BYTES:
            yield start, start + size


def _link(group: h5py.Group, name: bytes, kind: int, address: int) -> Link:
    if kind == h5l.TYPE_EXTERNAL:
        file, path = group.id.links.get_val(name)
        return Link(external=(_text(file), _text(path)))
    if kind == h5l.TYPE_HARD:
        return Link(address)
    return Link()


def _text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")
