"""Amazon S3, and the stores that speak its protocol."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ...errors import StorageError
from ...options import StorageOptions
from .. import failures
from ..store import PARALLEL_REQUESTS, FileInfo, in_parallel
from .bucket import ANONYMOUS, OWN, BucketStore, ListingPage, ListingQuery, file_part, listed_object
from .generic import UNCACHED, file_info
from .s3_reads import S3Reader

_PART_BYTES = 16 * 2**20
_MOST_PARTS = 9000  # S3 takes 10,000.
_PARTS_AT_ONCE = 4

_KEYS = {"key": "AWS_ACCESS_KEY_ID", "secret": "AWS_SECRET_ACCESS_KEY", "token": "AWS_SESSION_TOKEN"}
# Temporary keys never renew, so they travel under names that hide nothing of a node's own.
_LENT_KEYS = {option: f"ROLLMILL_LENT_{name}" for option, name in _KEYS.items()}
_LENT, _MACHINE = "lent", "machine"


class S3Store(BucketStore):
    login = tuple(_KEYS.values())
    variables = (
        *login,
        *_LENT_KEYS.values(),
        "AWS_PROFILE",
        "AWS_ENDPOINT_URL",
        "AWS_ENDPOINT_URL_S3",
        "AWS_REGION",
        "AWS_DEFAULT_REGION",
        "AWS_REQUEST_CHECKSUM_CALCULATION",
        "AWS_RESPONSE_CHECKSUM_VALIDATION",
    )
    login_advice = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."

    def __init__(self, scheme: str, options: StorageOptions) -> None:
        super().__init__(scheme, options)
        self._reader = S3Reader()

    @classmethod
    def parse(cls, scheme: str, path: str) -> tuple[str, str]:
        return "s3", path.rstrip("/")

    @classmethod
    def for_workers(cls, addresses: str) -> dict[str, str]:
        variables = super().for_workers(addresses)
        variables.pop("AWS_PROFILE", None)
        if variables.get("AWS_SESSION_TOKEN"):
            for option, name in _KEYS.items():
                variables[_LENT_KEYS[option]] = variables.pop(name, "")
        return variables

    def logins(self) -> list[str]:
        if self.options.keys() & {"anon", "key", "username", "profile", "session"}:
            return [OWN]
        logins = [OWN]
        if os.environ.get("AWS_SESSION_TOKEN"):
            logins.append(_MACHINE)
        if os.environ.get(_LENT_KEYS["token"]):
            logins.append(_LENT)
        return [*logins, ANONYMOUS]

    def may_have_expired(self, error: Exception) -> bool:
        return failures.has_expired(error) or failures.reply_of(error) == (400, "400")  # A reply to HEAD has no code.

    def connect(self, login: str) -> Any:
        import fsspec

        pool = {"max_pool_connections": 2 * PARALLEL_REQUESTS, "retries": {"total_max_attempts": 1}}
        # Ranged parts of one read are not retried when cut short, so a read is one request.
        options = {**UNCACHED, "max_concurrency": 1, **self.options}
        options["config_kwargs"] = pool | options.get("config_kwargs", {})
        if login == ANONYMOUS:
            options["anon"] = True
        elif login == _LENT:
            options |= {option: os.environ[name] for option, name in _LENT_KEYS.items()}
        elif login == _MACHINE:
            from aiobotocore.session import AioSession

            options["session"] = AioSession()
            options["session"].get_component("credential_provider").remove("env")
        client = fsspec.filesystem("s3", **options)
        client.retries = 1
        return client

    def endpoint(self, path: str) -> str:
        url = urlsplit(self.ask("reach", path, lambda fs: fs.s3.meta.endpoint_url))
        server = url.netloc.rpartition("@")[2].lower().removesuffix(":80").removesuffix(":443")
        if server.startswith("s3") and server.endswith(".amazonaws.com"):
            return "s3.amazonaws.com"  # Its regions share one set of bucket names.
        return f"{server}{url.path.rstrip('/')}"

    def read(self, path: str, start: int, stop: int | None) -> bytes:
        return self.ask("read", path, lambda fs: self._reader.read(fs, path, start, stop))

    def info(self, path: str) -> FileInfo | None:
        return self.ask("look at", path, lambda fs: self.head(fs, path))

    def head(self, client: Any, path: str) -> FileInfo:
        """s3fs finds folders too, and knows what to make of a refusal."""
        return file_info("", client.info(f"s3://{path}"))

    def page(self, client: Any, query: ListingQuery) -> ListingPage:
        given = {"StartAfter": query.after, "ContinuationToken": query.token}
        if not query.is_flat:
            given["Delimiter"] = "/"
        options = {name: value for name, value in given.items() if value} | client.req_kw
        reply = client.call_s3(
            "list_objects_v2", Bucket=query.bucket, Prefix=query.prefix, MaxKeys=query.limit, **options
        )
        entries = [
            listed_object(item["Key"], item["Size"], item["ETag"], item["LastModified"].timestamp())
            for item in reply.get("Contents", ())
        ]
        entries += [FileInfo(item["Prefix"], True) for item in reply.get("CommonPrefixes", ())]
        date = reply["ResponseMetadata"]["HTTPHeaders"].get("date", "")
        return ListingPage(entries, reply.get("NextContinuationToken"), date)

    def files(self, path: str) -> Iterator[FileInfo]:
        if self._is_express(path):
            return iter(sorted(super().files(path), key=lambda file: file.name))
        return super().files(path)

    def files_after(self, path: str, name: str, limit: int) -> list[FileInfo] | None:
        if self._is_express(path):
            return None
        return super().files_after(path, name, limit)

    def _is_express(self, path: str) -> bool:
        """Such a bucket lists in no order."""
        return self.split(path)[0].endswith("--x-s3")

    def put(self, client: Any, path: str, data: bytes, *, exclusive: bool) -> None:
        mode = "overwrite"
        if exclusive:
            mode = "create"
        client.pipe_file(f"s3://{path}", data, mode=mode)

    def upload(self, path: str, file: Path) -> None:
        size = file.stat().st_size
        part_bytes = max(_PART_BYTES, size // _MOST_PARTS)
        if size < 2 * _PART_BYTES:
            self.ask("write", path, lambda fs: fs.put_file(str(file), f"s3://{path}"))
            return
        bucket, key = self.split(path)

        def call(method: str, **arguments: Any) -> Any:
            return self.ask("write", path, lambda fs: fs.call_s3(method, Bucket=bucket, Key=key, **arguments))

        upload = call("create_multipart_upload")["UploadId"]

        def send(number: int) -> dict[str, Any]:
            data = file_part(file, (number - 1) * part_bytes, part_bytes)
            reply = call("upload_part", UploadId=upload, PartNumber=number, Body=data)
            return {"PartNumber": number, "ETag": reply["ETag"]}

        numbers = range(1, -(-size // part_bytes) + 1)
        try:
            parts = in_parallel(send, numbers, _PARTS_AT_ONCE)
            try:
                call("complete_multipart_upload", UploadId=upload, MultipartUpload={"Parts": parts})
            except StorageError as error:
                if failures.reply_of(error)[1] != "NoSuchUpload" or not self._has_parts(path, size, len(parts)):
                    raise
        except BaseException:
            with contextlib.suppress(StorageError), failures.impatient():
                call("abort_multipart_upload", UploadId=upload)
            raise

    def _has_parts(self, path: str, size: int, parts: int) -> bool:
        """Whether an upload was completed by a request whose reply was lost."""
        info = self.info(path)
        return info is not None and info.size == size and info.version.endswith(f"-{parts}")

    def copy(self, path: str, target: str) -> None:
        self.ask("copy", path, lambda fs: fs.cp_file(f"s3://{path}", f"s3://{target}"))

    def remove(self, path: str) -> None:
        self.ask("remove", path, lambda fs: fs.rm_file(f"s3://{path}"))
