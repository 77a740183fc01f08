"""An HTTP proxy in front of a test server that counts requests and injects faults."""

import http.client
import socket
import struct
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.s3 import S3Server


@dataclass
class Request:
    method: str
    path: str
    uploaded: int
    downloaded: int = 0
    client_host: str = ""
    client_port: int = 0


class Proxy(S3Server):
    """`fault(request)` may return "503", "429", "reset" (the request), "cut" (half a body) or "lose" (the reply).

    It may also return a status with an S3 error code.
    """

    def __init__(self, upstream, host="127.0.0.1"):
        self.upstream = upstream
        self.requests = []
        self.faults_fired = 0
        self.fault = lambda request: None
        self.latency = 0.0
        self._server = _Server((host, 0), _Handler)
        self._server.proxy = self
        super().__init__(self._server.server_port)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def fail(self, fault, method, path_part, times=1):
        """Apply `fault` to the next `times` matching requests."""
        left = iter(range(times, 0, -1))
        self.fault = lambda r: fault if r.method == method and path_part in r.path and next(left, 0) else None

    @property
    def downloaded(self):
        return sum(request.downloaded for request in self.requests)

    @property
    def uploaded(self):
        return sum(request.uploaded for request in self.requests)


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        pass  # Clients are killed on purpose.


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def forward(self):
        proxy = self.server.proxy
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, len(body), 0, *self.client_address)
        proxy.requests.append(request)
        fault = proxy.fault(request)
        proxy.faults_fired += bool(fault)
        time.sleep(proxy.latency)
        if fault in ("503", "429"):
            fault = int(fault), "SlowDown"
        if isinstance(fault, tuple):
            error = f"<Error><Code>{fault[1]}</Code><Message>Injected</Message></Error>".encode()
            headers = [("Content-Length", str(len(error))), ("x-ms-error-code", fault[1])]  # Azure's client reads that.
            return self.reply(fault[0], headers, b"" if self.command == "HEAD" else error)
        if fault == "reset":
            return self.hang_up()
        status, headers, data = self.ask(proxy.upstream, body)
        if fault == "lose":
            return self.hang_up()
        request.downloaded = len(data)
        self.reply(status, headers, data[: len(data) // 2] if fault == "cut" else data)
        self.close_connection |= fault == "cut"
        return None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def ask(self, upstream, body):
        connection = http.client.HTTPConnection("127.0.0.1", upstream.port)
        try:
            connection.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            response = connection.getresponse()
            data = response.read()
        finally:
            connection.close()
        headers = [(k, v) for k, v in response.getheaders() if k.lower() not in ("transfer-encoding", "connection")]
        if response.getheader("Content-Length") is None:
            headers.append(("Content-Length", str(len(data))))
        return response.status, headers, data

    def reply(self, status, headers, data):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)

    def hang_up(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True
