"""HTTP on loopback, for this viewer's own page and no other."""

from __future__ import annotations

import errno
import json
import re
import socketserver
import threading
import traceback
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Self
from urllib.parse import parse_qsl, urlsplit

from ..operators.errors import ConflictError, NotFoundError, RollmillError, UsageError, describe
from ..operators.options import Place, StorageOptions
from ..operators.strict_json import to_strict_json
from . import editing, episode, listing, overview
from .session import Query, ViewerSession

DEFAULT_PORT = 8750

_STATIC = Path(__file__).parent / "static"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_PAGES = ("/", "/episodes", "/episode", "/compare", "/findings", "/report")
_READS: dict[str, Callable[[ViewerSession, Query], object]] = {
    "/api/corpus": overview.identity,
    "/api/overview": overview.overview,
    "/api/runs": overview.runs,
    "/api/episodes": listing.page,
    "/api/pair": listing.random_pair,
    "/api/findings": listing.findings,
    "/api/report": listing.scores,
    "/api/episode": episode.describe,
    "/api/episode-findings": episode.findings,
    "/api/series": episode.series,
    "/api/frames": episode.frames,
    "/api/votes": editing.votes,
}
_ACTIONS: dict[str, Callable[[ViewerSession, Query], object]] = {
    "/api/lint": listing.start_scan,
    "/api/cancel-lint": listing.cancel_scan,
    "/api/instruction": editing.set_instruction,
    "/api/trim": editing.trim,
    "/api/split": editing.split,
    "/api/success": editing.mark_success,
    "/api/delete": editing.delete,
    "/api/vote": editing.vote,
}
_STATUSES: dict[type, HTTPStatus] = {
    UsageError: HTTPStatus.BAD_REQUEST,
    NotFoundError: HTTPStatus.NOT_FOUND,
    ConflictError: HTTPStatus.CONFLICT,
    editing.ReadOnlyError: HTTPStatus.FORBIDDEN,
}
# Any port will do, as an SSH tunnel may change it. Any other name could be another site's, pointed at this machine.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_LARGEST_BODY = 65_536


class Viewer(socketserver.ThreadingTCPServer):
    """The server of one corpus's pages. It listens once it is made, and a `with` block serves from a thread."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(
        self,
        url: Place,
        *,
        port: int | None = None,
        edit: bool = False,
        findings: Place | None = None,
        storage_options: StorageOptions | None = None,
    ) -> None:
        self.session = ViewerSession(url, edit, findings, storage_options)
        candidates = [DEFAULT_PORT, 0]
        if port is not None:
            candidates = [port]
        for candidate in candidates:
            try:
                super().__init__(("127.0.0.1", candidate), _Handler)
                break
            except OSError as error:
                if port is not None or error.errno != errno.EADDRINUSE:
                    raise UsageError(f"Cannot listen on port {candidate}: {error.strerror}. Try --port 0.") from error
        self.url = f"http://127.0.0.1:{self.server_address[1]}"

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Viewer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 120

    def handle(self) -> None:
        try:
            super().handle()
        except ConnectionError:  # The page has moved on.
            self.close_connection = True

    def log_message(self, format: str, *args: object) -> None:
        """Requests are not news."""

    def do_GET(self) -> None:
        _, _, path, query, _ = urlsplit(self.path)
        files = {f"/static/{file.name}": file for file in _STATIC.iterdir() if file.suffix in _TYPES}
        files |= dict.fromkeys(_PAGES, _STATIC / "index.html")
        if not self._is_trusted(is_page=path in _PAGES):
            self._refuse(HTTPStatus.FORBIDDEN, f"The viewer answers only its own page, at {self.server.url}.")
        elif path in _READS:
            self._answer(_READS[path], Query(parse_qsl(query)))
        elif path in files:
            file = files[path]
            self._send(HTTPStatus.OK, f"{_TYPES[file.suffix]}; charset=utf-8", file.read_bytes())
        else:
            self._refuse(HTTPStatus.NOT_FOUND, f"There is nothing here. Start at {self.server.url}.")

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not (length.isdecimal() and len(length) < 10 and int(length) <= _LARGEST_BODY):
            return self._refuse(HTTPStatus.BAD_REQUEST, f"Expected a body of at most {_LARGEST_BODY} bytes.")
        body = self.rfile.read(int(length))
        # No form can send JSON, and no other site's script can without a permission that is never given.
        if not self._is_trusted() or self.headers.get_content_type() != "application/json":
            return self._refuse(HTTPStatus.FORBIDDEN, "The viewer takes only JSON from its own page.")
        if self.path not in _ACTIONS:
            return self._refuse(HTTPStatus.NOT_FOUND, "There is no such action.")
        try:
            query = Query(json.loads(body))
        except (ValueError, TypeError, RecursionError):
            return self._refuse(HTTPStatus.BAD_REQUEST, "Expected a JSON object.")
        return self._answer(_ACTIONS[self.path], query)

    def _is_trusted(self, *, is_page: bool = False) -> bool:
        """Whether the request is from our own page. A link from elsewhere may open a page, which holds no data."""
        host, origin = self.headers.get("Host", ""), self.headers.get("Origin")
        is_ours = self.headers.get("Sec-Fetch-Site", "none") in ("same-origin", "none")
        return bool(_LOOPBACK.fullmatch(host)) and origin in (None, f"http://{host}") and (is_ours or is_page)

    def _answer(self, handler: Callable[[ViewerSession, Query], object], query: Query) -> None:
        try:
            result = handler(self.server.session, query)
        except Exception as error:
            if not isinstance(error, RollmillError):
                traceback.print_exception(error)
            return self._refuse(_STATUSES.get(type(error), HTTPStatus.INTERNAL_SERVER_ERROR), describe(error))
        if isinstance(result, bytes):
            return self._send(HTTPStatus.OK, "application/octet-stream", result)
        return self._send(HTTPStatus.OK, "application/json", to_strict_json(result).encode())

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        self.close_connection = True
        self._send(status, "application/json", json.dumps({"error": message}).encode())

    def _send(self, status: HTTPStatus, type: str, body: bytes) -> None:
        self.send_response(status)
        headers = _HEADERS | {"Content-Type": type, "Content-Length": str(len(body))}
        if self.close_connection:
            headers["Connection"] = "close"
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
