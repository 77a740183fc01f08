"""Ranges of S3 objects, at a fraction of the client's CPU time.

The client spends milliseconds on building and signing each request, and takes a body in through many small copies. But
a signature need not cover the range. So the client makes an object's first request, and the next ones repeat that with
other ranges. Endpoints, regions and credentials remain the client's business.
"""

from __future__ import annotations

import os
import re
import threading
import weakref
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from cachetools import TTLCache

from .. import failures

_SIGNATURE_SECONDS = 60  # Stores accept one for five minutes or more.
_OBJECTS_REMEMBERED = 1024
_MOST_CONNECTIONS = 1024  # They are opened as needed. urllib3 logs a warning for each one beyond its limit.
_ERROR_CODE = re.compile(rb"<Code>(\w+)</Code>")
_PARTIAL_CONTENT, _NOT_FOUND = 206, 404
_NOT_SENT_RIGHTLY = (407, 501)  # A proxy wants a login, or the server does not take such a request.


@dataclass
class _SignedRequest:
    """A GET that holds for any range of one object. Its headers are secret."""

    range: str
    url: str = ""
    headers: dict[str, Any] = field(default_factory=dict, repr=False)


_being_signed: ContextVar[_SignedRequest | None] = ContextVar("being_signed", default=None)


def _hide_range(request: Any, **_: object) -> None:
    if _being_signed.get():
        del request.headers["Range"]


def _note_signature(request: Any, operation_name: str, **_: object) -> None:
    signed = _being_signed.get()
    if signed and operation_name == "GetObject":
        del request.headers["Range"]
        request.headers["Range"] = signed.range
        prepared = request.prepare()
        signed.url, signed.headers = prepared.url, dict(prepared.headers)


class S3Reader:
    """Makes one try of each read, with the s3fs client that it is given or with what that has signed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watched: weakref.WeakSet[Any] = weakref.WeakSet()
        self._signed: TTLCache[str, _SignedRequest] = TTLCache(_OBJECTS_REMEMBERED, _SIGNATURE_SECONDS)
        self._session: Any = None
        self._repeat_has_worked = self._repeat_has_failed = False

    @property
    def _can_repeat(self) -> bool:
        return self._repeat_has_worked or not self._repeat_has_failed

    def read(self, fs: Any, path: str, start: int, stop: int | None) -> bytes:
        with self._lock:
            self._watch(fs.s3)
            signed = self._signed.get(path)
        if stop is None or not self._can_repeat:
            return _through_client(fs, path, start, stop)
        wanted = f"bytes={start}-{stop - 1}"
        if signed:
            data = self._repeat(fs, signed, wanted)
            if data is not None:
                return data
            with self._lock:
                self._signed.pop(path, None)
        signed = _SignedRequest(wanted)
        token = _being_signed.set(signed)
        try:
            data = _through_client(fs, path, start, stop)
        finally:
            _being_signed.reset(token)
        if signed.url:
            with self._lock:
                self._signed[path] = signed
        return data

    def _watch(self, client: Any) -> None:
        if client not in self._watched:
            client.meta.events.register_last("request-created.s3", _note_signature)
            client.meta.events.register("before-sign.s3.GetObject", _hide_range)
            self._watched.add(client)

    def _repeat(self, fs: Any, signed: _SignedRequest, wanted: str) -> bytes | None:
        """None where the client may do better: it renews keys, follows redirects and turns to other credentials."""
        from botocore.awsrequest import AWSPreparedRequest

        with self._lock:
            self._session = self._session or _session_like(fs)
        request = AWSPreparedRequest("GET", signed.url, signed.headers | {"Range": wanted}, None, True)
        try:
            status, body = _send(self._session, request)
        except Exception:
            self._repeat_has_failed = True  # The client may know a way to the server that this does not.
            raise
        if status >= _NOT_FOUND and status not in _NOT_SENT_RIGHTLY:
            code = _ERROR_CODE.search(body)
            raise failures.Refusal(status, code[1].decode() if code else None)
        if status != _PARTIAL_CONTENT:
            self._repeat_has_failed = True
            return None
        self._repeat_has_worked = True
        return body


def _through_client(fs: Any, path: str, start: int, stop: int | None) -> bytes:
    span: dict[str, int | None] = {}
    if start or stop is not None:
        span = {"start": start, "end": stop}
    data: bytes = fs.cat_file(f"s3://{path}", **span)
    return data


def _session_like(fs: Any) -> Any:
    """Blocking connections with the client's certificates, proxies and timeouts."""
    from botocore.httpsession import URLLib3Session
    from botocore.utils import get_environ_proxies

    config, proxies = fs.s3.meta.config, fs.s3.meta.config.proxies
    if proxies is None:
        proxies = get_environ_proxies(fs.s3.meta.endpoint_url)
    verify = fs.client_kwargs.get("verify")
    if verify is None:
        verify = fs.session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE", True)
    return URLLib3Session(
        verify=verify,
        proxies=proxies,
        timeout=(config.connect_timeout, config.read_timeout),
        max_pool_connections=_MOST_CONNECTIONS,
        client_cert=config.client_cert,
        proxies_config=config.proxies_config,
    )


def _send(session: Any, request: Any) -> tuple[int, bytes]:
    """The status and the body. That of a server that has ignored the range is left unread."""
    reply = session.send(request).raw
    try:
        if reply.status < _PARTIAL_CONTENT:
            reply.close()
            return reply.status, b""
        return reply.status, reply.read()
    except Exception as error:  # urllib3's, for a body that stalls or is cut short.
        raise ConnectionError(f"the reply broke off: {error}") from error
    finally:
        reply.release_conn()
