import functools
import ssl
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from shardfmt import Pack
from tests.support import loader, plain


def packed(source, **options):
    shared = {"batch_size": 8, "layout": Pack(256), "shuffle": True, "window_size": 40_000}
    return loader(source, **shared | options)


def epoch(source, **options):
    return plain(list(packed(source, **options)))


def cached_files(folder):
    return list(Path(folder).glob("*/*.range"))


def cached_bytes(folder):
    sizes = []
    for path in cached_files(folder):
        try:
            sizes.append(min(path.stat().st_size, 512 * path.stat().st_blocks))
        except FileNotFoundError:
            continue
    return sum(sizes)


class _Files(SimpleHTTPRequestHandler):
    """Python's own server, which ignores ranges. As a proxy, it serves its own files."""

    def do_GET(self):
        self.server.seen.append((self.path, self.headers.get("Authorization")))
        if answer := self.server.answer(self.path):
            self.send_response(answer[0])
            for name, value in {"Content-Length": 0, **answer[1]}.items():
                self.send_header(name, value)
            self.end_headers()
        else:
            self.path = urlsplit(self.path).path
            super().do_GET()

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(folder, certificate=None, answer=lambda path: None):
    """Yields the host, and each request's path and login. `answer` may give (status, headers)."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Files, directory=folder))
    server.seen, server.answer, server.handle_error = [], answer, lambda *_: None
    server.socket.listen(64)
    if certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, certificate.with_name("key.pem"))
        server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield f"127.0.0.1:{server.server_port}", server.seen
    finally:
        server.shutdown()
        server.server_close()
