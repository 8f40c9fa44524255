"""huggingface_hub's filesystem, against a stub of the Hub's API and downloads."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

import pytest

import tfrfs
from tests import servers
from tests.reference import noise, write

RECORDS = noise(300, 1000)


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.log.append(path := unquote(urlsplit(self.path).path))
        if path.startswith("/api/datasets/org/data/tree/main"):
            folder = self.server.folder / path.partition("/tree/main")[2].strip("/")
            if not folder.is_dir():
                return self.reply(404, b"{}", {"X-Error-Code": "EntryNotFound"})
            found = folder.rglob("*") if "recursive=true" in self.path.lower() else folder.iterdir()
            return self.reply(200, json.dumps([self.entry(file) for file in found]).encode())
        if path.startswith("/api/"):
            return self.reply(200, b'{"id": "org/data"}')
        if self.server.busy and self.server.busy.pop():
            return self.reply(429, b"", {"Retry-After": "5"})
        file = self.server.folder / path.partition("/main/")[2]
        entry = self.entry(file)
        if "lfs" in entry and not path.startswith("/cdn"):
            return self.reply(302, b"", {"Location": f"/cdn{self.path}", "X-Linked-Etag": f'"{entry["lfs"]["oid"]}"'})
        first, last = map(int, self.headers["Range"][6:].split("-"))
        data = file.read_bytes()[first : last + 1]
        self.server.downloaded += len(data)
        stated = f"bytes {first}-{first + len(data) - 1}/{entry['size']}"
        self.reply(206, data, {"Content-Range": stated, "ETag": '"cdn"' if "lfs" in entry else f'"{entry["oid"]}"'})

    def entry(self, file):
        name = str(file.relative_to(self.server.folder))
        if file.is_dir():
            return {"type": "directory", "path": name, "oid": "0"}
        data = file.read_bytes()
        entry = {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        pointer = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 99}
        return entry | ({"lfs": pointer} if self.server.large and len(data) > 9999 else {})

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for header in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture(params=[True, False], ids=["large files", "git blobs"])
def hub(tmp_path, request):
    with servers.serving(Hub, folder=tmp_path, large=request.param, downloaded=0, busy=[]) as server:
        server.kw = {"storage_options": {"endpoint": server.url, "token": False}}
        yield server


def api_calls(hub):
    return sum(path.startswith("/api/") for path in hub.log)


def test_random_reads_cost_their_own_bytes_and_no_listing(hub):
    write(hub.folder / "a", RECORDS)
    reader = tfrfs.Reader("hf://datasets/org/data/a", **hub.kw)
    assert reader[0] == RECORDS[0]
    hub.log, hub.downloaded = [], 0
    assert [reader[number] for number in range(50, 250, 10)] == RECORDS[50:250:10]
    assert (api_calls(hub), hub.downloaded) == (0, 20 * 1016)


@pytest.mark.parametrize("index", [True, False])
def test_a_folder_costs_a_few_calls_however_many_shards_it_has(hub, index):
    for number in range(30):
        write(hub.folder / f"train/part-{number}", RECORDS[number * 10 :][:10], index=index)
    assert list(tfrfs.Reader("hf://datasets/org/data/train", **hub.kw)) == RECORDS
    assert api_calls(hub) <= (7 if index else 5)  # One asks whether the folder is a versioned dataset.


def test_a_replacement_of_the_same_size_is_noticed(hub):
    write(hub.folder / "a", RECORDS)
    reader = tfrfs.Reader("hf://datasets/org/data/a", **hub.kw)
    assert reader[0] == RECORDS[0]
    write(hub.folder / "a", RECORDS[::-1])
    assert tfrfs.Reader("hf://datasets/org/data/a", **hub.kw)[0] == RECORDS[-1]
    with pytest.raises(tfrfs.ConflictError):
        reader[100]


def test_the_rate_limit_is_waited_out(hub, waits):
    write(hub.folder / "a", RECORDS)
    hub.busy = [True] * 2
    assert list(tfrfs.read("hf://datasets/org/data/a", **hub.kw)) == RECORDS and waits == [5, 5]
