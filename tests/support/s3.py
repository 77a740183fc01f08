"""A real S3 server on loopback: MinIO where it is installed, else moto."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

KEY, SECRET = "testkey", "testsecret"
MINIO = shutil.which("minio", path=f"{Path(__file__).parents[2] / '.s3/bin'}{os.pathsep}{os.environ['PATH']}")

# Above those of Ray's workers, and below those that the system hands out. Each process starts at a place of its own.
_PORTS = iter(range(20_000 + secrets.randbelow(12_000), 32_768))


def free_port():
    """One that stays free for the seconds that a server takes to start, whatever else opens sockets meanwhile."""
    for port in _PORTS:
        with socket.socket() as listener, contextlib.suppress(OSError):
            listener.bind(("127.0.0.1", port))
            return port
    raise OSError("No port is left")


@dataclass
class S3Server:
    port: int

    @property
    def options(self):
        return {"endpoint_url": f"http://127.0.0.1:{self.port}", "key": KEY, "secret": SECRET}

    @property
    def environment(self):
        endpoint = self.options["endpoint_url"]
        return {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}

    @property
    def fs(self):
        import s3fs

        return s3fs.S3FileSystem(use_listings_cache=False, **self.options)

    def new_bucket(self):
        name = f"test-{uuid.uuid4().hex[:12]}"
        self.fs.mkdir(name)
        return f"s3://{name}"

    def upload(self, path, url):
        """Copy a file or tree to exactly `url`."""
        path = Path(path)
        files = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
        for file in files:
            self.fs.put_file(str(file), url if file == path else f"{url}/{file.relative_to(path)}")
        return url


@contextlib.contextmanager
def running_server():
    server = S3Server(free_port())
    with tempfile.TemporaryDirectory(prefix="rollmill-s3-") as folder:
        if MINIO:
            command = [MINIO, "server", "--quiet", "--address", f"127.0.0.1:{server.port}", folder]
        else:
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(server.port)]
        environment = os.environ | {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
        process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            _wait_until_ready(server, process)
            yield server
        finally:
            process.kill()
            process.wait()


def _wait_until_ready(server, process):
    deadline = time.monotonic() + 120
    while True:
        try:
            socket.create_connection(("127.0.0.1", server.port)).close()
            server.fs.pipe_file(f"{server.new_bucket()}/ready", b"yes")
            return
        except Exception:
            if process.poll() is not None or time.monotonic() > deadline:
                raise
            time.sleep(0.1)
