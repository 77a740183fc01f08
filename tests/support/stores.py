"""One place in each kind of store, behind a proxy that counts requests and injects faults."""

import contextlib
import functools
import http.server
import threading
import uuid
from dataclasses import dataclass
from pathlib import Path

from rollmill.operators.storage import Location
from support.hub import read_folder
from support.proxy import Proxy
from support.s3 import S3Server

BUCKETS = ["s3", "gcs", "azure"]
HOMES = ["disk", *BUCKETS]
REMOTE = [*BUCKETS, "hub", "http"]
KINDS = ["disk", *REMOTE]


@dataclass
class Place:
    url: str
    fill: object  # Puts files there: the bytes of each, by path.
    proxy: Proxy | None = None

    @property
    def root(self):
        return Location.parse(self.url)

    def upload(self, path):
        """Copy a file or a folder here, and return its URL."""
        path = Path(path)
        files = read_folder(path)
        if path.is_dir():
            files = {f"{path.name}/{name}": data for name, data in files.items()}
        self.fill(files)
        return (self.root / path.name).url.removeprefix("file://")


def _write_all(url, files):
    root = Location.parse(url)
    root.for_each(files, lambda name: (root / name).write(files[name]))


@contextlib.contextmanager
def place_in(kind, request, *, proxied=True):
    monkeypatch, folder = request.getfixturevalue("monkeypatch"), request.getfixturevalue("tmp_path") / "served"
    folder.mkdir()
    with contextlib.ExitStack() as stack:
        if kind == "disk":
            yield Place(str(folder), functools.partial(_write_all, folder))
        elif kind == "http":
            proxy = stack.enter_context(Proxy(S3Server(stack.enter_context(web_server(folder)))))
            yield Place(f"http://127.0.0.1:{proxy.port}", functools.partial(_write_all, folder), proxy)
        elif kind == "hub":
            hub, name = request.getfixturevalue("hub"), f"lab/{uuid.uuid4().hex[:8]}"
            proxy = stack.enter_context(Proxy(hub))
            monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{proxy.port}")
            hub.push(name, {})

            def push(files):
                hub.push(name, hub.repos[name].files | files)
                hub.be_forgotten()

            yield Place(f"hf://datasets/{name}", push, proxy)
        else:
            server, proxy = request.getfixturevalue(f"{kind}_server"), None
            url = server.new_bucket()
            if proxied:
                proxy = stack.enter_context(Proxy(server))
                server = type(server)(proxy.port)
            for name, value in server.environment.items():
                monkeypatch.setenv(name, value)
            yield Place(url, functools.partial(_write_all, url), proxy)


class RangeHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        path = Path(self.translate_path(self.path))
        if "Range" not in self.headers or not path.is_file():
            return super().do_GET()
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        size = path.stat().st_size
        if int(first) >= size:
            return self.send_error(416)
        with path.open("rb") as file:
            file.seek(int(first))
            data = file.read(int(last or size) + 1 - int(first))
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {first}-{int(first) + len(data) - 1}/{size}")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return self.wfile.write(data)


@contextlib.contextmanager
def web_server(folder, handler=RangeHandler):
    """Serve a folder on loopback, and give the port."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(handler, directory=folder)) as server:
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
