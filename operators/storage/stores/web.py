"""A web server that honours byte ranges."""

from __future__ import annotations

import re
from pathlib import Path
from urllib.parse import quote, unquote

from ...errors import MissingFileError
from ..store import FileInfo, in_parallel
from .generic import FsspecStore
from .hub import HubStore
from .hub_address import from_page


class WebStore(FsspecStore):
    """It is only read. A folder is a page of links."""

    can_list = False

    @classmethod
    def parse(cls, scheme: str, path: str) -> tuple[str, str]:
        on_the_hub = from_page(f"{scheme}://{path}")
        if on_the_hub:
            return HubStore.parse("hf", on_the_hub)
        return scheme.lower(), path.rstrip("/")

    @classmethod
    def to_path(cls, names: str) -> str:
        return quote(names)

    @classmethod
    def to_names(cls, path: str) -> str:
        return unquote(path)

    def child_name(self, listed: str) -> str:
        return unquote(re.split("[?#]", listed)[0])

    def children(self, path: str) -> list[FileInfo]:
        """A page of links gives no sizes, and may link to what is not there."""

        def look_at(name: str) -> FileInfo | None:
            try:
                return self.file_info(name, self.ask("look at", f"{path}/{quote(name)}", lambda fs, url: fs.info(url)))
            except MissingFileError:
                return None

        return [info for info in in_parallel(look_at, self.listing(path)) if info]

    def write(self, path: str, data: bytes) -> None:
        raise self.read_only(path)

    def upload(self, path: str, file: Path) -> None:
        raise self.read_only(path)

    def remove(self, path: str) -> None:
        raise self.read_only(path)
