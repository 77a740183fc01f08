"""Azure Blob Storage."""

from __future__ import annotations

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Self, TypeVar

from ...errors import UsageError
from ...extras import require
from ...options import StorageOptions
from .. import failures
from ..store import FileInfo, in_parallel
from .bucket import ANONYMOUS, OWN, BucketStore, ListingPage, ListingQuery, file_part, listed_object
from .generic import UNCACHED

T = TypeVar("T")

_BLOCK_BYTES = 16 * 2**20
_MOST_BLOCKS = 45_000  # Azure takes 50,000.
_BLOCKS_AT_ONCE = 4
_COPY_POLL_SECONDS = 0.5
_ONE_TRY = {"retry_total": 0, "connection_timeout": 10, "read_timeout": 60}

# It warns at length that it found no identity, which for a public container is no fault.
logging.getLogger("azure.identity").addHandler(logging.NullHandler())


class AzureStore(BucketStore):
    """adlfs finds the credentials. The requests go to the client inside it, for which `?` and `#` are just letters."""

    login = tuple(
        f"AZURE_STORAGE_{name}"
        for name in ("CONNECTION_STRING", "ACCOUNT_KEY", "SAS_TOKEN", "CLIENT_ID", "CLIENT_SECRET", "TENANT_ID")
    )
    variables = (*login, "AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ANON")
    login_advice = "Run `az login`, or set AZURE_STORAGE_CONNECTION_STRING."

    @classmethod
    def parse(cls, scheme: str, path: str) -> tuple[str, str]:
        require("adlfs", extra="azure", purpose=f"Using {scheme}://")
        return scheme.lower(), path.rstrip("/")

    @classmethod
    def earlier_paths(cls, path: str, revision: str | None) -> list[str]:
        """It took the container for a password, and lost the account from the matches of a pattern."""
        place, slash, key = path.partition("/")
        container, _, host = place.partition("@")
        if not host:
            return []
        return [host + slash + key, container + slash + key]

    @classmethod
    def shared(cls, scheme: str, path: str, options: StorageOptions) -> Self:
        host = path.partition("/")[0].partition("@")[2]
        if host:
            options = {**options, "account_name": host.partition(".")[0]}
        return super().shared(scheme, path, options)

    def split(self, path: str) -> tuple[str, str]:
        container, key = super().split(path)
        return container.partition("@")[0], key

    def connect(self, login: str) -> Any:
        from adlfs import AzureBlobFileSystem

        options = {**UNCACHED, **self.options}
        if login == ANONYMOUS:
            options["anon"] = True
        client = AzureBlobFileSystem(**options)
        asked, found = self.options.get("account_name"), client.service_client.account_name
        if asked and found and asked != found:
            raise UsageError(
                f"The address names the Azure account {asked!r}, but the connection string is that of {found!r}. "
                "Give the right one as the storage option connection_string, or unset AZURE_STORAGE_CONNECTION_STRING."
            )
        return client

    def endpoint(self, path: str) -> str:
        return str(self.client(OWN).service_client.primary_hostname)

    def _on_blob(self, client: Any, path: str, call: Callable[[Any], Awaitable[T]]) -> T:
        return _run(client, lambda: call(client.service_client.get_blob_client(*self.split(path))))

    def read(self, path: str, start: int, stop: int | None) -> bytes:
        span = {}
        if start or stop is not None:
            span["offset"] = start
        if stop is not None:
            span["length"] = stop - start

        async def download(blob: Any) -> bytes:
            data: bytes = await (await blob.download_blob(**span, **_ONE_TRY)).readall()
            return data

        return self.ask("read", path, lambda client: self._on_blob(client, path, download))

    def head(self, client: Any, path: str) -> FileInfo:
        return _blob(self._on_blob(client, path, lambda blob: blob.get_blob_properties(**_ONE_TRY)))

    def page(self, client: Any, query: ListingQuery) -> ListingPage:
        dates = []
        options = {
            "name_starts_with": query.prefix,
            "include": ["metadata"],
            "results_per_page": query.limit,
            "raw_response_hook": lambda reply: dates.append(reply.http_response.headers.get("Date", "")),
            **_ONE_TRY,
        }
        if query.after:
            options["start_from"] = query.after

        async def fetch() -> ListingPage:
            container = client.service_client.get_container_client(query.bucket)
            listing = container.walk_blobs
            if query.is_flat:
                listing = container.list_blobs
            pages = listing(**options).by_page(query.token)
            entries = [_blob(item) async for item in await anext(pages)]
            return ListingPage(entries, pages.continuation_token, dates[-1])

        try:
            return _run(client, fetch)
        except Exception as error:
            if failures.reply_of(error)[1] == "ResourceNotFound":  # How a container hides from the anonymous.
                raise failures.NoCredentials from error
            raise

    def put(self, client: Any, path: str, data: bytes, *, exclusive: bool) -> None:
        self._on_blob(client, path, lambda blob: blob.upload_blob(bytes(data), overwrite=not exclusive, **_ONE_TRY))

    def upload(self, path: str, file: Path) -> None:
        size = file.stat().st_size
        block_bytes = max(_BLOCK_BYTES, size // _MOST_BLOCKS)
        upload = secrets.token_hex(8)

        def call(request: Callable[[Any], Awaitable[object]]) -> None:
            self.ask("write", path, lambda client: self._on_blob(client, path, request))

        def send(start: int) -> str:
            name, data = f"{upload}{start:020d}", file_part(file, start, block_bytes)
            call(lambda blob: blob.stage_block(name, data, **_ONE_TRY))
            return name

        if size <= block_bytes:
            self.write(path, file_part(file, 0, size))
            return
        names = in_parallel(send, range(0, size, block_bytes), _BLOCKS_AT_ONCE)
        call(lambda blob: blob.commit_block_list(names, **_ONE_TRY))

    def copy(self, path: str, target: str) -> None:
        """The server copies in its own time, and the source must stay until it is done."""

        def copy(client: Any) -> None:
            source = client.service_client.get_blob_client(*self.split(path)).url

            async def start_and_wait(blob: Any) -> None:
                status = (await blob.start_copy_from_url(source, **_ONE_TRY))["copy_status"]
                while status == "pending":
                    await asyncio.sleep(_COPY_POLL_SECONDS)
                    status = (await blob.get_blob_properties(**_ONE_TRY)).copy.status
                if status != "success":
                    raise OSError(f"the copy ended as {status}")

            self._on_blob(client, target, start_and_wait)

        self.ask("copy", path, copy)

    def remove(self, path: str) -> None:
        async def delete(blob: Any) -> None:
            try:
                await blob.delete_blob(**_ONE_TRY)
            except Exception as error:
                if failures.reply_of(error)[1] != "DirectoryIsNotEmpty":  # With a hierarchy, emptied folders stay.
                    raise

        if self.split(path)[1]:
            self.ask("remove", path, lambda client: self._on_blob(client, path, delete))


def _run(client: Any, call: Callable[[], Awaitable[T]]) -> T:
    from azure.core.exceptions import ClientAuthenticationError
    from fsspec.asyn import sync

    async def run() -> T:
        return await call()

    try:
        result: T = sync(client.loop, run)
    except ClientAuthenticationError as error:
        if error.status_code is None:  # No request was made.
            raise failures.NoCredentials from error
        raise
    return result


def _blob(item: Any) -> FileInfo:
    if item.get("etag") is None:  # A common prefix.
        return FileInfo(item.name, True)
    marks = {name.lower(): value for name, value in (item.metadata or {}).items()}
    is_folder = "true" in (marks.get("hdi_isfolder"), marks.get("is_directory"))
    return listed_object(item.name, item.size, item.etag, item.last_modified.timestamp(), is_folder=is_folder)
