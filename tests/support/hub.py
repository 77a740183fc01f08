"""A stand-in for the Hugging Face Hub on loopback, for the real `huggingface_hub` to talk to. It counts requests."""

import base64
import hashlib
import json
import math
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

TOKEN = "hf_testtoken"
PAGE = 20
REPO = r"datasets/([^/]+/[^/]+)"


@dataclass
class Repo:
    private: bool = False
    gated: bool = False
    commits: dict = field(default_factory=dict)  # Each has the bytes of its files, by path.
    messages: dict = field(default_factory=dict)
    refs: dict = field(default_factory=dict)

    def commit(self, files, branch="main", message=""):
        sha = hashlib.sha1(repr((len(self.commits), sorted(map(oid, files.values())))).encode()).hexdigest()
        self.commits[sha], self.messages[sha], self.refs[branch] = files, message, sha
        return sha

    @property
    def files(self):
        return self.commits[self.refs["main"]]


@dataclass
class Seen:
    method: str
    kind: str  # "api", "file", or "cdn" for where a file's request is sent on.
    path: str
    token: str | None
    status: int = 0
    downloaded: int = 0


def oid(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def read_folder(path):
    path = Path(path)
    if path.is_file():
        return {path.name: path.read_bytes()}
    return {str(file.relative_to(path)): file.read_bytes() for file in sorted(path.rglob("*")) if file.is_file()}


class Hub:
    """`fault(request)` may return a status to answer with, or "lose". `quota` is (file requests, seconds).

    Its clock stands still, until a client that has been given it in place of `time` sleeps.
    """

    def __init__(self):
        self.repos, self.blobs, self.requests = {}, {}, []
        self.fault = lambda request: None
        self.quota = None
        self._now = 0.0
        self._window = [0.0, 0]
        self._lock = threading.Lock()
        self._servers = [_Server(("127.0.0.1", 0), _Handler) for _ in range(2)]
        self.port = self._servers[0].server_port
        self.endpoint, self.cdn = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)

    def __enter__(self):
        for server in self._servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def push(self, name, files, branch="main", **settings):
        """Commit a folder, or the bytes of each file, in place of what is there. Returns the commit."""
        if not isinstance(files, dict):
            files = read_folder(files)
        return self.repos.setdefault(name, Repo(**settings)).commit(files, branch)

    def be_forgotten(self):
        """Make this process like a new one, and start to count again."""
        from rollmill.operators.storage import store
        from rollmill.operators.storage.stores import hub

        hub._memory.__init__()
        for key in [key for key in store._stores if key[1] == "hf"]:
            del store._stores[key]
        self.requests.clear()

    def of_kind(self, kind):
        return [request for request in self.requests if request.kind == kind and request.method != "HEAD"]

    @property
    def downloaded(self):
        return sum(request.downloaded for request in self.requests if request.kind != "api")

    def monotonic(self):
        return self._now

    def sleep(self, seconds):
        with self._lock:
            self._now += seconds

    def spend(self):
        """Count a file request. Returns whether it is allowed, and the headers that say what is left."""
        if not self.quota:
            return True, {}
        most, seconds = self.quota
        with self._lock:
            now = self._now
            if now >= self._window[0]:
                self._window = [now + seconds, 0]
            self._window[1] += 1
            ends, used = self._window
        return used <= most, {
            "RateLimit": f'"resolvers";r={max(0, most - used)};t={math.ceil(ends - now)}',
            "RateLimit-Policy": f'"fixed window";"resolvers";q={most};w={seconds}',
        }


class Refused(Exception):
    pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        pass  # Clients are killed on purpose.


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self):
        hub = self.hub = self.server.hub
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        kind = "cdn" if self.server.server_port != hub.port else "file" if "/resolve/" in url.path else "api"
        self.seen = Seen(self.command, kind, unquote(url.path), self.headers.get("Authorization"))
        hub.requests.append(self.seen)
        fault = hub.fault(self.seen)
        allowed, self.extra = hub.spend() if kind == "file" else (True, {})
        try:
            if isinstance(fault, int) or not allowed:
                raise Refused(fault or 429, None)
            status, body = self.route(url.path)
        except Refused as refusal:
            status, code = refusal.args
            body = {"error": code or "Refused"}
            if code:
                self.extra["X-Error-Code"] = code
        if fault == "lose":
            self.close_connection = True
            return
        if not isinstance(body, bytes):
            body = json.dumps(body).encode()
        elif self.command == "GET":
            self.seen.downloaded = len(body)
        self.seen.status = status
        self.send_response_only(status)
        for header in (*self.extra.items(), ("Content-Length", len(body))):
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    def route(self, path):
        routes = {
            "GET /api/datasets": self.owner,
            f"GET /api/{REPO}(?:/revision/([^/]+))?": self.revision,
            f"GET /api/{REPO}/tree/([^/]+)/?(.*)": self.tree,
            f"GET /api/{REPO}/commits/([^/]+)": self.log,
            f"GET /{REPO}/resolve/([^/]+)/(.+)": self.resolve,
            "GET /blobs/(.+)": lambda id: self.ranged(self.hub.blobs[id]),
            "PUT /blobs/(.+)": self.take_blob,
            "POST /api/repos/create": self.create,
            "POST /api/validate-yaml": lambda: (200, {}),
            f"POST /api/{REPO}/preupload/[^/]+": self.preupload,
            rf"POST /{REPO}\.git/info/lfs/objects/batch": self.batch,
            f"POST /api/{REPO}/commit/([^/]+)": self.commit,
            f"POST /api/{REPO}/branch/([^/]+)": self.branch,
            f"POST /api/{REPO}/tag/([^/]+)": self.tag,
            f"DELETE /api/{REPO}/tag/([^/]+)": self.untag,
        }
        if self.command in ("POST", "DELETE") and not self.is_logged_in:
            raise Refused(401, None)
        for pattern, method in routes.items():
            match = re.fullmatch(pattern, f"{self.command.replace('HEAD', 'GET')} {path}")
            if match:
                return method(*(unquote(part or "") for part in match.groups()))
        raise Refused(404, None)

    @property
    def is_logged_in(self):
        return self.seen.token == f"Bearer {TOKEN}"

    def find(self, name, revision="main"):
        repo = self.hub.repos.get(name)
        if repo is None or (repo.private and not self.is_logged_in):
            raise Refused(404, "RepoNotFound") if self.is_logged_in else Refused(401, None)
        sha = repo.refs.get(revision or "main", revision)
        if sha not in repo.commits:
            raise Refused(404, "RevisionNotFound")
        return repo, sha

    def paged(self, items):
        start = int(self.query.get("cursor", 0))
        if start + PAGE < len(items):
            query = "&".join(f"{key}={value}" for key, value in (self.query | {"cursor": start + PAGE}).items())
            self.extra["Link"] = f'<{self.hub.endpoint}{urlsplit(self.path).path}?{query}>; rel="next"'
        return 200, items[start : start + PAGE]

    def owner(self):
        names = [name for name, repo in self.hub.repos.items() if self.is_logged_in or not repo.private]
        return self.paged([{"id": name} for name in names if name.startswith(self.query["author"] + "/")])

    def revision(self, name, revision):
        return 200, {"id": name, "sha": self.find(name, revision)[1]}

    def log(self, name, revision):
        repo, sha = self.find(name, revision)
        return 200, [{"id": sha, "message": repo.messages[sha]}]

    def tree(self, name, revision, folder):
        repo, sha = self.find(name, revision)
        files = {path: data for path, data in repo.commits[sha].items() if path.startswith(folder and f"{folder}/")}
        if folder and not files:
            raise Refused(404, "EntryNotFound")
        folders = {str(above) for path in files for above in Path(path).parents if len(str(above)) > len(folder) + 1}
        items = [{"type": "directory", "path": path, "size": 0, "oid": "0" * 40} for path in sorted(folders)]
        items += [{"type": "file", "path": path, "size": len(data), "oid": oid(data)} for path, data in files.items()]
        return self.paged(items)

    def resolve(self, name, revision, path):
        repo, sha = self.find(name, revision)
        if repo.gated and not self.is_logged_in:
            raise Refused(401, "GatedRepo")
        if path not in repo.commits[sha]:
            raise Refused(404, "EntryNotFound")
        data = repo.commits[sha][path]
        if not is_large(path):
            return self.ranged(data)
        self.hub.blobs[str(id(data))] = data
        self.extra["Location"] = f"{self.hub.cdn}/blobs/{id(data)}"
        return 302, b""

    def ranged(self, data):
        if "Range" not in self.headers:
            return 200, data
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        if int(first) >= len(data):
            raise Refused(416, None)
        return 206, data[int(first) : int(last or len(data)) + 1]

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        reply = {"url": f"{self.hub.endpoint}/datasets/{name}"}
        if name in self.hub.repos:
            return 409, reply
        private = asked.get("private") or asked.get("visibility") == "private"
        self.hub.push(name, {".gitattributes": b"*.mp4 filter=lfs\n"}, private=private)
        return 200, reply

    def preupload(self, name):
        files, held = [], self.find(name)[0].files
        for path in (file["path"] for file in json.loads(self.body)["files"]):
            files.append({"path": path, "uploadMode": "lfs" if is_large(path) else "regular", "shouldIgnore": False})
            if path in held:
                files[-1]["oid"] = hashlib.sha256(held[path]).hexdigest() if is_large(path) else oid(held[path])
        return 200, {"files": files}

    def batch(self, name):
        objects = json.loads(self.body)["objects"]
        for each in objects:
            each["actions"] = {"upload": {"href": f"{self.hub.cdn}/blobs/{each['oid']}"}}
        return 200, {"objects": objects}

    def take_blob(self, id):
        self.hub.blobs[id] = self.body
        return 200, {}

    def commit(self, name, branch):
        repo, sha = self.find(name, branch)
        header, *lines = map(json.loads, self.body.splitlines())
        if header["value"].get("parentCommit", sha) != sha:
            raise Refused(412, None)
        files = dict(repo.commits[sha])
        for key, value in ((line["key"], line["value"]) for line in lines):
            if key == "deletedFile":
                del files[value["path"]]
            elif key == "lfsFile":
                files[value["path"]] = self.hub.blobs[value["oid"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"])
        sha = repo.commit(files, branch, header["value"]["description"])
        return 200, {"commitOid": sha, "commitUrl": f"{self.hub.endpoint}/datasets/{name}/commit/{sha}"}

    def branch(self, name, branch):
        repo, sha = self.find(name)
        repo.refs.setdefault(branch, sha)
        return 200, {}

    def tag(self, name, revision):
        repo, sha = self.find(name, revision)
        if repo.refs.setdefault(json.loads(self.body)["tag"], sha) != sha:
            raise Refused(409, None)
        return 200, {}

    def untag(self, name, tag):
        repo, _ = self.find(name, tag)
        del repo.refs[tag]
        return 200, {}


def is_large(path):
    """The Hub keeps these in another store, whatever their size."""
    return path.endswith((".mp4", ".parquet", ".hdf5", ".bin"))
