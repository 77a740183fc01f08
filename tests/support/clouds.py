"""fake-gcs-server and Azurite on loopback, as `scripts/emulators` installs them."""

import contextlib
import os
import platform
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.s3 import free_port

ROOT = Path(__file__).parents[2]
AZURE_KEY = "dGVzdHNlY3JldA=="
EVERYTHING = bool(os.environ.get("ROLLMILL_ALL_STORES"))  # Every sample and every race, on every store.
HOMES = ["s3", "gcs", "azure"] if EVERYTHING else ["s3"]


def new_bucket(kind, request):
    """The URL of an empty bucket, with the variables pointing at its server."""
    server = request.getfixturevalue(f"{kind}_server")
    for name, value in server.environment.items():
        request.getfixturevalue("monkeypatch").setenv(name, value)
    return server.new_bucket()


@dataclass
class GcsServer:
    port: int

    @property
    def environment(self):
        return {"STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{self.port}"}

    def new_bucket(self):
        name = f"test-{uuid.uuid4().hex[:12]}"
        address = f"http://127.0.0.1:{self.port}/storage/v1/b"
        urllib.request.urlopen(address, f'{{"name": "{name}"}}'.encode()).close()
        return f"gs://{name}"


@dataclass
class AzureServer:
    port: int

    @property
    def environment(self):
        login = f"DefaultEndpointsProtocol=http;AccountName=test;AccountKey={AZURE_KEY}"
        return {"AZURE_STORAGE_CONNECTION_STRING": f"{login};BlobEndpoint=http://127.0.0.1:{self.port}/test;"}

    def new_bucket(self, **options):
        from azure.storage.blob import BlobServiceClient

        name = f"test-{uuid.uuid4().hex[:12]}"
        with BlobServiceClient.from_connection_string(*self.environment.values()) as client:
            client.create_container(name, **options)
        return f"az://{name}"


@contextlib.contextmanager
def running_gcs():
    processor = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
    binary = next(ROOT.glob(f".gcs/*/vendor/fake-gcs-server/bin/*-{sys.platform}-{processor}"), None)
    if binary is None:
        pytest.skip("needs fake-gcs-server: run scripts/emulators")
    port = free_port()
    host = f"127.0.0.1:{port}"
    flags = f"-scheme http -host 127.0.0.1 -port {port} -backend memory -public-host {host} -external-url http://{host}"
    with _running([binary, *flags.split(), "-log-level", "error"], port):
        yield GcsServer(port)


@contextlib.contextmanager
def running_azure():
    script = ROOT / ".az/node_modules/azurite/dist/src/blob/main.js"
    node = shutil.which("node", path=f"{ROOT / '.az/node/bin'}{os.pathsep}{os.environ['PATH']}")
    if not (node and script.exists()):
        pytest.skip("needs Azurite: run scripts/emulators")
    port = free_port()
    flags = f"--blobHost 127.0.0.1 --blobPort {port} --inMemoryPersistence --disableTelemetry --skipApiVersionCheck"
    with _running([node, script, *flags.split(), "--silent"], port, AZURITE_ACCOUNTS=f"test:{AZURE_KEY}"):
        yield AzureServer(port)


@contextlib.contextmanager
def _running(command, port, **variables):
    process = subprocess.Popen(
        command, env=os.environ | variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        deadline = time.monotonic() + 120
        while True:
            try:
                socket.create_connection(("127.0.0.1", port)).close()
                break
            except OSError:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise
                time.sleep(0.05)
        yield
    finally:
        process.kill()
        process.wait()
