"""Addresses on the Hugging Face Hub."""

from __future__ import annotations

import os
import re
from typing import NamedTuple
from urllib.parse import quote, unquote

PUBLIC_ENDPOINT = "https://huggingface.co"

_REVISION = r"refs/(?:pr|convert|heads|tags)/[^/]+|[^/]+"
_PATH = re.compile(
    r"(?:(?P<kind>datasets|spaces|models)(?:/|$))?+(?P<owner>[^/@]*)"
    rf"(?:/(?P<name>[^/@]+)(?:@(?P<revision>{_REVISION}))?(?:/(?P<inner>.*))?)?",
    re.DOTALL,
)
# A link with `resolve` is a file's download, which any web client can follow.
_PAGE = re.compile(
    rf"(?P<repo>datasets/[^/]+/[^/]+)(?:/(?:tree|blob|commit)/(?P<revision>{_REVISION})(?P<inner>/.*)?|/viewer.*)?"
)


class HubAddress(NamedTuple):
    """What follows `hf://`: `datasets/OWNER/NAME@REVISION/INNER`, or a first part of that."""

    kind: str  # Empty for a model.
    owner: str
    name: str = ""
    revision: str | None = None
    inner: str = ""

    @classmethod
    def of(cls, path: str) -> HubAddress | None:
        match = _PATH.fullmatch(path)
        if match is None:
            return None
        kind = (match["kind"] or "").replace("models", "")
        revision = match["revision"] and unquote(match["revision"])
        return cls(kind, match["owner"], match["name"] or "", revision, match["inner"] or "")

    @property
    def repo_id(self) -> str:
        return f"{self.owner}/{self.name}"

    @property
    def path(self) -> str:
        name = self.name
        if self.revision:
            name += f"@{quote(self.revision, safe='')}"
        return "/".join(filter(None, (self.kind, self.owner, name, self.inner)))

    @property
    def api(self) -> str:
        return f"/api/{self.kind or 'models'}/{quote(self.repo_id)}"

    @property
    def download(self) -> str:
        repo = self._replace(revision=None, inner="").path
        return f"/{quote(repo)}/resolve/{self.revision}/{quote(self.inner)}"


def own_endpoint() -> str:
    """The Hub that this machine's login is for."""
    return os.environ.get("HF_ENDPOINT", PUBLIC_ENDPOINT).rstrip("/")


def from_page(url: str) -> str | None:
    """The path of the dataset, folder or file that a page of the Hub shows."""
    page = re.split("[?#]", url)[0].rstrip("/")
    for site in (PUBLIC_ENDPOINT, "https://www.huggingface.co", "https://hf.co", own_endpoint()):
        match = _PAGE.fullmatch(page.removeprefix(f"{site}/"))
        if match and match["revision"]:
            return f"{match['repo']}@{match['revision']}{unquote(match['inner'] or '')}"
        if match:
            return match["repo"]
    return None
