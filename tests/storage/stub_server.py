"""An in-process HTTP server on loopback, whose requests can be logged and broken. The S3 and GCS stubs build on it."""

import contextlib
import io
import itertools
import re
import socket
import ssl
import struct
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: object
    body: bytes
    action: str = ""  # The service's name for the call.
    name: str = ""  # The object's key, or the listing's prefix.


@dataclass
class Reply(Exception):
    """A handler may return one or raise it."""

    status: int
    headers: dict = field(default_factory=dict)
    body: bytes = b""


class Stub(ThreadingHTTPServer):
    """`fault(request)` may give a Reply, to send instead of acting, or one of these:

    "reset" and "lose" drop the connection before and after the server acts, and "cut" does so half way through the
    reply. "short" and "long" change the body, and state its new length. "shifted" and "unranged" serve another range.
    """

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.tls, self.lock, self.counter = tls, threading.RLock(), itertools.count(1)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        self.fault, self.log, self.traffic = None, [], 0
        self.objects = {}

    @property
    def kw(self):
        return {"storage_options": self.options}

    def actions(self):
        """What was requested since the last call."""
        log, self.log = self.log, []
        return [request.action for request in log]

    def finish_request(self, connection, address):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if self.tls:
                connection = stack.enter_context(self.tls.wrap_socket(connection, server_side=True))
            super().finish_request(connection, address)

    @contextlib.contextmanager
    def serving(self):
        with self:
            threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield self
            finally:
                self.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        stub, url = self.server, urlsplit(self.path)
        is_chunked = self.headers["Transfer-Encoding"] == "chunked"
        body = dechunked(self.rfile)[0] if is_chunked else self.rfile.read(int(self.headers["Content-Length"] or 0))
        request = Request(self.command, url.path, dict(parse_qsl(url.query, True)), self.headers, body)
        stub.classify(request)
        stub.log.append(request)
        fault = stub.fault and stub.fault(request)
        if fault == "reset":
            return self.reset()
        if fault in ("shifted", "unranged") and (wanted := request.headers["Range"]):
            del request.headers["Range"]
            if fault == "shifted":
                request.headers["Range"] = re.sub(r"\d+", lambda number: str(int(number[0]) + 1), wanted)
        try:
            with stub.lock:
                reply = fault if isinstance(fault, Reply) else stub.respond(request)
        except Reply as refusal:
            reply = refusal
        if fault == "lose":
            return self.reset()
        body = reply.body[: len(reply.body) // 2] if fault == "short" else reply.body
        body += b"\r\n<junk>" if fault == "long" and body else b""
        stub.traffic += len(request.body) + len(body)
        self.send_response(reply.status)
        for header in {**reply.headers, "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)
        self.close_connection |= fault == "cut"

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True

    def log_message(self, *args):
        pass


def dechunked(stream):
    """The body and the trailers of chunked encoding."""
    stream = io.BytesIO(stream) if isinstance(stream, bytes) else stream
    chunks = []
    while size := int(stream.readline().partition(b";")[0] or b"0", 16):
        chunks.append(stream.read(size))
        stream.readline()
    trailers = iter(lambda: stream.readline().decode().strip(), "")
    return b"".join(chunks), dict(line.split(":", 1) for line in trailers)


def ranged(request, data, headers, unsatisfiable):
    """The reply to a download."""
    if not request.headers["Range"]:
        return Reply(200, headers, data)
    first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
    if not first <= last or first >= len(data):
        return unsatisfiable
    part = data[first : last + 1]
    return Reply(206, {**headers, "Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(data)}"}, part)


def page_of(names, prefix, delimiter, after, most):
    """The names and the folders on one page of a listing, and the token for the next."""
    entries = set()
    for name in names:
        if name.startswith(prefix):
            first, slash, _ = name[len(prefix) :].partition("/")
            entries.add((prefix + first + slash, True) if delimiter and slash else (name, False))
    entries = sorted(entry for entry in entries if entry[0] > after)
    page = entries[:most]
    token = page[-1][0] if len(entries) > most else None
    return [name for name, is_folder in page if not is_folder], [name for name, is_folder in page if is_folder], token


@contextlib.contextmanager
def certificates():
    """A server's TLS context for 127.0.0.1, and the path of its authority's certificate."""
    import trustme

    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with authority.cert_pem.tempfile() as path:
        yield context, path
