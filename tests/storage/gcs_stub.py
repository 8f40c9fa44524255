"""A strict stand-in for the GCS JSON API. It enforces the documented rules that the emulator ignores."""

import base64
import contextlib
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from crc32c import crc32c

_QUANTUM = 256 << 10


class Refusal(Exception):
    pass


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def handle_any(self):
        url = urlsplit(self.path)
        self.query, self.body = dict(parse_qsl(url.query)), self.rfile.read(int(self.headers["Content-Length"] or 0))
        name, compose = re.fullmatch(r".*/storage/v1/b/bkt/o/?([^/]*)(/compose)?", url.path).groups()
        self.server.before(self.command, unquote(name), bool(compose))
        self.server.traffic += len(self.body)
        with self.server.lock:
            try:
                status, headers, body = self.route(url.path.startswith("/upload"), unquote(name), compose)
            except Refusal as refusal:
                status, headers, body = refusal.args[0], {}, {"error": {"code": refusal.args[0], "message": "refused"}}
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.server.traffic += len(body)
        self.send_response(status)
        for header in {**headers, "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = handle_any

    def route(self, is_upload, name, compose):
        server, condition = self.server, self.query.get("ifGenerationMatch")
        if is_upload:
            return self.resume() if "upload_id" in self.query else self.begin(condition)
        if compose:
            request = json.loads(self.body)
            require(1 <= len(request["sourceObjects"]) <= 32, 400)
            for source in request["sourceObjects"]:
                require(source["name"] in server.objects, 404)
                self.check(source["name"], source["objectPreconditions"]["ifGenerationMatch"])
            data = b"".join(server.objects[source["name"]]["data"] for source in request["sourceObjects"])
            return self.store(name, condition, data, request["destination"])
        if not name:
            prefix = self.query.get("prefix", "")
            return 200, {}, {"items": [self.describe(name) for name in server.objects if name.startswith(prefix)]}
        require(name in server.objects, 404)
        self.check(name, condition)
        if self.command == "DELETE":
            del server.objects[name]
            return 204, {}, b""
        if self.query.get("alt") != "media":
            return 200, {}, self.describe(name)
        found = server.objects[name]
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        require(first <= last and first < len(found["data"]), 416)
        data = found["data"][first : last + 1]
        span = f"bytes {first}-{first + len(data) - 1}/{len(found['data'])}"
        encoding = {"Content-Encoding": "gzip"} if found.get("contentEncoding") else {}
        require(not encoding or self.headers["Accept-Encoding"] == "gzip", 400)  # GCS would inflate it.
        return 206, {"Content-Range": span, "x-goog-generation": found["generation"], **encoding}, data

    def begin(self, condition):
        require(self.command == "POST" and self.query["uploadType"] == "resumable", 400)
        self.check(self.query["name"], condition)
        session = str(next(self.server.counter))
        self.server.sessions[session] = self.query["name"], condition, bytearray(), json.loads(self.body)
        return 200, {"Location": f"{self.server.url}/upload/storage/v1/b/bkt/o?upload_id={session}"}, b""

    def resume(self):
        name, condition, kept, resource = self.server.sessions[self.query["upload_id"]]
        if self.command == "DELETE":
            del self.server.sessions[self.query["upload_id"]]
            return 499, {}, b""
        first, last, total = re.fullmatch(r"bytes (?:(\d+)-(\d+)|\*)/(\d+|\*)", self.headers["Content-Range"]).groups()
        require(self.command == "PUT" and len(self.body) == (int(last) - int(first) + 1 if first else 0), 400)
        require(int(first or 0) <= len(kept) and (total != "*" or len(self.body) % _QUANTUM == 0), 400)
        body = self.body[len(kept) - int(first or 0) :]
        kept += body[:_QUANTUM] if self.server.stingy and self.server.stingy.pop() else body
        if total == "*" or len(kept) < int(total):
            return 308, {"Range": f"bytes=0-{len(kept) - 1}"}, b""
        kept[:1] = self.server.tamper(kept[:1])
        require(self.headers["X-Goog-Hash"] == f"crc32c={base64.b64encode(crc32c(kept).to_bytes(4)).decode()}", 400)
        stored = self.store(name, condition, bytes(kept), resource)
        del self.server.sessions[self.query["upload_id"]]
        return stored

    def check(self, name, condition):
        require(condition in (None, self.server.objects.get(name, {}).get("generation", "0")), 412)

    def store(self, name, condition, data, resource):
        self.check(name, condition)
        self.server.objects[name] = {**resource, "data": data, "generation": str(next(self.server.counter))}
        return 200, {}, self.describe(name)

    def describe(self, name):
        fields = dict(self.server.objects[name])
        return {"size": str(len(fields.pop("data"))), **fields, "name": name, "bucket": "bkt", "kind": "storage#object"}

    def log_message(self, *args):
        pass


def require(condition, status):
    if not condition:
        raise Refusal(status)


@contextlib.contextmanager
def gcs_stub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(objects={}, sessions={}, counter=itertools.count(1), lock=threading.Lock(), traffic=0)
        vars(server).update(before=lambda *request: None, stingy=[], tamper=bytes)
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.kw = {"storage_options": {"endpoint_url": server.url, "token": "anon", "project": "test"}}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
