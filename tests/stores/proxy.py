"""A proxy on loopback in front of a test's own object store. It counts what passes, and can refuse or stall."""

import contextlib
import http.client
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit


class Request(NamedTuple):
    method: str  # with LIST for a GET that lists
    path: str
    answer_bytes: int


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections += 1
        self.onward = http.client.HTTPConnection(self.server.target)
        with contextlib.closing(self.onward), contextlib.suppress(ConnectionError):
            super().handle()

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if status := self.server.interfere(self):
            headers, data = [("Content-Length", "0")], b""
        else:
            self.onward.request(self.command, self.path, body, dict(self.headers))
            answer = self.onward.getresponse()
            status, data = answer.status, answer.read()
            headers = [pair for pair in answer.getheaders() if pair[0].lower() != "transfer-encoding"]
            headers += [] if answer.getheader("Content-Length") else [("Content-Length", str(len(data)))]
        method = "LIST" if "list-type=" in self.path else self.command
        self.server.requests.append(Request(method, unquote(self.path), len(data)))
        self.send_response_only(status)
        for pair in headers:
            self.send_header(*pair)
        self.end_headers()
        self.wfile.write(data)

    def reset(self):
        """Ends the connection with a TCP reset, and gives no answer."""
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.rfile.close()
        self.connection.close()
        raise ConnectionResetError

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


@contextlib.contextmanager
def proxy_for(endpoint):
    """`interfere(handler)` may return a status to answer with, in place of the store."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.target, server.url = urlsplit(endpoint).netloc, f"http://127.0.0.1:{server.server_port}"
        server.requests, server.connections, server.interfere = [], 0, lambda handler: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
