"""An HTTP proxy that passes requests on unchanged, records them, and injects faults."""

import http.client
import random
import socket
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MIXED = ["reset", "silence", "cut", "flip", "lose reply", (500, "InternalError"), (503, "SlowDown")]


@dataclass
class Request:
    method: str
    path: str
    headers: object
    body: bytes
    fault: object = None
    reply_size: int = 0

    @property
    def is_data(self):
        return self.method == "GET" and ("/shards/" in self.path or "/large/" in self.path)


class Proxy(ThreadingHTTPServer):
    """`choose` gives each request's fault: None, one like those of MIXED, "trickle" or "stall"."""

    request_queue_size = 256

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_port}"
        self.choose = lambda request: None
        self.requests = []
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def fail(self, fault, when=lambda request: True, times=float("inf")):
        lock, left = threading.Lock(), [times]

        def choose(request):
            with lock:
                if when(request) and left[0] > 0:
                    left[0] -= 1
                    return fault

        self.choose = choose

    def fail_a_fifth(self, faults=MIXED):
        dice = random.Random(0)
        self.choose = lambda request: dice.choice(faults) if dice.random() < 0.2 else None

    def data_requests(self):
        return [request for request in self.requests if request.is_data]

    def close(self):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        pass  # Clients hang up on purpose.


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, body)
        self.server.requests.append(request)
        fault = request.fault = self.server.choose(request)
        if isinstance(fault, tuple):
            text = f"<Error><Code>{fault[1]}</Code><Message>Injected</Message></Error>".encode()
            if self.command == "POST":  # It is for STS, which wraps its errors.
                text = b"<ErrorResponse>%s</ErrorResponse>" % text
            self.start_reply(fault[0], [("Content-Length", len(text))])
            self.wfile.write(text)
        elif fault in ("reset", "silence"):
            self.server.closed.wait(60 * (fault == "silence"))
            self.reset()
        else:
            self.forward(request, fault)

    do_GET = do_PUT = do_POST = do_DELETE = do_HEAD = serve

    def forward(self, request, fault):
        body = _flipped(request.body) if fault == "flip" else request.body
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        upstream.request(request.method, request.path, body, dict(request.headers))
        reply = upstream.getresponse()
        data = reply.read()
        upstream.close()
        request.body, request.reply_size = b"", len(data)
        if fault == "lose reply":
            return self.reset()
        ours = ("connection", "transfer-encoding", "content-length")
        headers = [(name, value) for name, value in reply.getheaders() if name.lower() not in ours]
        size = reply.getheader("Content-Length", 0) if request.method == "HEAD" else len(data)
        self.start_reply(reply.status, [*headers, ("Content-Length", size)])
        if fault in ("cut", "stall"):
            self.wfile.write(data[: len(data) // 2])
            self.server.closed.wait(60 * (fault == "stall"))
            self.close_connection = True
        elif fault == "trickle":
            for place in range(len(data)):
                self.wfile.write(data[place : place + 1])
                self.server.closed.wait(0.2)
        else:
            self.wfile.write(_flipped(data) if fault == "flip" and "?" not in self.path else data)

    def start_reply(self, status, headers):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()

    def reset(self):
        self.close_connection = True
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        # Not `close`: a process that the test has forked holds the socket open too.
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)


def _flipped(data):
    middle = len(data) // 2
    return (
        data[:middle] + bytes(byte ^ 1 for byte in data[middle : middle + 1]) + data[middle + 1 :]
    )
