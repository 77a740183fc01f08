"""Google Cloud Storage."""

from __future__ import annotations

import datetime
import json
import os
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from ...extras import require
from .. import failures
from ..store import FileInfo
from .bucket import OWN, BucketStore, ListingPage, ListingQuery, file_part, listed_object
from .generic import UNCACHED

T = TypeVar("T")

_PART_BYTES = 16 * 2**20


class GcsStore(BucketStore):
    variables = ("STORAGE_EMULATOR_HOST", "GOOGLE_CLOUD_PROJECT")
    login_advice = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."

    @classmethod
    def parse(cls, scheme: str, path: str) -> tuple[str, str]:
        require("gcsfs", extra="gs", purpose=f"Using {scheme}://")
        return scheme.lower(), path.rstrip("/")

    def logins(self) -> list[str]:
        return [OWN]  # gcsfs itself goes on to be anonymous.

    def connect(self, login: str) -> Any:
        options = {**UNCACHED, **self.options}
        if options.pop("anon", False) or os.environ.get("STORAGE_EMULATOR_HOST"):
            options.setdefault("token", "anon")
        return _client_class()(**options)

    def ask(self, action: str, path: str, call: Callable[[Any], T]) -> T:
        def with_status(client: Any) -> T:
            try:
                return call(client)
            except Exception as error:
                status = _hidden_status(error)
                if client.credentials.method == "anon" and (status or failures.reply_of(error)[0]) in (401, 403):
                    raise failures.NoCredentials from error
                if status:
                    raise failures.Refusal(status) from error
                raise

        return super().ask(action, path, with_status)

    def is_anonymous(self) -> bool:
        return bool(self.client(OWN).credentials.method == "anon")

    def endpoint(self, path: str) -> str:
        return str(urlsplit(self.client(OWN).base).netloc)

    def read(self, path: str, start: int, stop: int | None) -> bytes:
        span: dict[str, int | None] = {}
        if start or stop is not None:
            span = {"start": start, "end": stop}
        data: bytes = self.ask("read", path, lambda fs: fs.cat_file(path, **span))
        return data

    def head(self, client: Any, path: str) -> FileInfo:
        return _object(client.call("GET", "b/{}/o/{}", *self.split(path), json_out=True))

    def page(self, client: Any, query: ListingQuery) -> ListingPage:
        options = {"prefix": query.prefix, "maxResults": query.limit, "pageToken": query.token}
        if query.after:
            options["startOffset"] = query.after
        if not query.is_flat:
            options["delimiter"] = "/"
        try:
            headers, body = client.call("GET", "b/{}/o", query.bucket, **options)
        except FileNotFoundError as error:
            raise failures.Refusal(404, "NoSuchBucket") from error
        reply = json.loads(body)
        entries = [_object(item) for item in reply.get("items") or ()]
        entries += [FileInfo(prefix, True) for prefix in reply.get("prefixes") or ()]
        return ListingPage(entries, reply.get("nextPageToken"), headers.get("Date", ""))

    def put(self, client: Any, path: str, data: bytes, *, exclusive: bool) -> None:
        mode = "overwrite"
        if exclusive:
            mode = "create"
        try:
            client.pipe_file(path, data, mode=mode)
        except FileNotFoundError as error:
            raise failures.Refusal(404, "NoSuchBucket") from error

    def upload(self, path: str, file: Path) -> None:
        """Each part is a request of its own. Of one that is sent again, GCS ignores the bytes that it has."""
        from fsspec.asyn import sync
        from gcsfs.core import initiate_upload, upload_chunk

        def call(request: Any, *arguments: object) -> Any:
            return self.ask("write", path, lambda client: sync(client.loop, request, client, *arguments))

        size = file.stat().st_size
        if size <= _PART_BYTES:
            self.write(path, file_part(file, 0, size))
            return
        session = call(initiate_upload, *self.split(path))
        for start in range(0, size, _PART_BYTES):
            call(upload_chunk, session, file_part(file, start, _PART_BYTES), start, size, "application/octet-stream")

    def copy(self, path: str, target: str) -> None:
        self.ask("copy", path, lambda fs: fs.cp_file(path, target))

    def remove(self, path: str) -> None:
        if self.split(path)[1]:  # Or gcsfs would remove the bucket.
            self.ask("remove", path, lambda fs: fs.rm_file(path))


@cache
def _client_class() -> Any:
    """The JSON client, without its own retries, which take half a minute and log tracebacks."""
    from gcsfs.core import GCSFileSystem

    once = getattr(GCSFileSystem._request, "__wrapped__", GCSFileSystem._request)
    return type("GCSFileSystem", (GCSFileSystem,), {"_request": once})


def _hidden_status(error: Exception) -> int | None:
    """gcsfs turns two answers into errors that do not carry them."""
    if type(error) is OSError and str(error).startswith("Forbidden"):
        return 403
    if type(error).__name__ == "ProxyError":
        return 502
    return None


def _object(item: Mapping[str, Any]) -> FileInfo:
    """The ETag would change with metadata too."""
    modified = datetime.datetime.fromisoformat(item.get("timeCreated") or item["updated"]).timestamp()
    return listed_object(item["name"], int(item.get("size", 0)), item["generation"], modified)
