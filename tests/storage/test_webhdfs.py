"""fsspec's WebHDFS client, against a stub that renames as Hadoop's NameNode does."""

import itertools
import json
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

import tfrfs
from tests import servers
from tests.reference import framed, make_records, noise, write

RECORDS = make_records(300)
_ids = itertools.count()


class NameNode(BaseHTTPRequestHandler):
    def do_GET(self):
        address = urlsplit(self.path)
        path, query = unquote(address.path).removeprefix("/webhdfs/v1"), dict(parse_qsl(address.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.log.append(query)
        status, reply = self.server.fault(query) or self.answer(query["op"], path, query, body)
        reply = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        if status == 307:
            self.send_header("Location", f"{self.server.url}{self.path}&datanode=1")
        self.send_header("Content-Length", len(reply))
        self.end_headers()
        self.wfile.write(reply)

    do_PUT = do_POST = do_DELETE = do_GET

    def answer(self, op, path, query, body):
        files = self.server.files
        if op in ("CREATE", "APPEND", "OPEN") and "datanode" not in query:
            return 307, b""
        if op == "CREATE":
            files[path] = {"data": body, "fileId": next(_ids), "permission": query.get("permission", "644")}
        elif op == "APPEND":
            files[path]["data"] += body
        elif op == "OPEN":
            return 200, files[path]["data"][int(query["offset"]) :][: int(query["length"])]
        elif op == "DELETE":
            return 200, {"boolean": bool(files.pop(path, None))}
        elif op == "RENAME":
            overwrites = self.server.knows_options and query.get("renameoptions") == "OVERWRITE"
            if path not in files or (query["destination"] in files and not overwrites):
                return 200, {"boolean": False}
            files[query["destination"]] = files.pop(path)
            return 200, b"" if overwrites else {"boolean": True}
        elif op == "GETFILESTATUS" and (status := self.status(path)):
            return 200, {"FileStatus": status}
        elif op == "LISTSTATUS" and self.status(path):
            names = {name[len(path) + 1 :].partition("/")[0] for name in files if name.startswith(f"{path}/")}
            return 200, {
                "FileStatuses": {"FileStatus": [self.status(f"{path}/{n}") | {"pathSuffix": n} for n in names]}
            }
        elif op != "MKDIRS":
            return 404, {"RemoteException": {"exception": "FileNotFoundException", "message": "File does not exist"}}
        return 200, b""

    def status(self, path):
        if file := self.server.files.get(path):
            return {"type": "FILE", "length": len(file["data"]), **file, "data": None}
        return any(name.startswith(f"{path}/") for name in self.server.files) and {"type": "DIRECTORY", "length": 0}

    def log_message(self, *args):
        pass


@pytest.fixture
def hdfs():
    with servers.serving(NameNode, files={}, knows_options=True, fault=lambda query: None) as server:
        server.root = f"webhdfs://127.0.0.1:{server.server_port}/data"
        yield server


@pytest.mark.parametrize("knows_options", [True, False], ids=["NameNode", "HttpFS"])
def test_overwrites_and_edits_are_stored(hdfs, knows_options):
    url, hdfs.knows_options = write(f"{hdfs.root}/a", [b"old"]), knows_options
    hdfs.files["/data/a"]["permission"] = "600"
    write(url, RECORDS)
    write(url, [b"more"], "a")
    assert tfrfs.remove(url, [0]) == 1
    assert (hdfs.files["/data/a"]["data"], hdfs.files["/data/a"]["permission"]) == (
        framed([*RECORDS[1:], b"more"]),
        "600",
    )
    assert sorted(hdfs.files) == ["/data/.tfrfs/a.idx", "/data/a"]
    assert knows_options != any(query.get("destination", "").endswith(".old") for query in hdfs.log)
    assert list(tfrfs.read(tfrfs.info(hdfs.root)[0].url)) == [*RECORDS[1:], b"more"]


def test_mode_x_is_decided_by_the_rename(hdfs):
    def create_first(query):
        if query.get("destination") == "/data/a":
            hdfs.files["/data/a"] = {"data": framed([b"first"]), "fileId": next(_ids)}

    hdfs.fault = create_first
    with pytest.raises(FileExistsError):
        write(f"{hdfs.root}/a", RECORDS, "x")
    assert list(tfrfs.read(hdfs.root)) == [b"first"] and list(hdfs.files) == ["/data/a"]


def test_a_read_fetches_only_its_record_and_notices_a_replacement(hdfs):
    reader = tfrfs.Reader(write(f"{hdfs.root}/a", noise(99, 1000)))
    assert reader[0] == noise(1, 1000)[0]
    hdfs.log.clear()
    assert reader[50] == noise(51, 1000)[50]
    assert {query["length"] for query in hdfs.log if query["op"] == "OPEN"} == {"1016"}
    write(f"{hdfs.root}/a", noise(99, 1000, seed=1))
    with pytest.raises(tfrfs.ConflictError):
        reader[50]


def test_a_busy_server_is_retried_and_the_token_stays_secret(hdfs, caplog):
    url, options = write(f"{hdfs.root}/a", RECORDS), {"storage_options": {"token": "SECRET"}}
    hdfs.fault = lambda query: len(hdfs.log) % 11 == 0 and (503, b"busy")
    assert [list(tfrfs.read(url, **options)) for _ in range(11)] == [RECORDS] * 11
    hdfs.fault = lambda query: (503, b"busy")
    with pytest.raises(ConnectionError, match="/data/a") as caught:
        tfrfs.Reader(url, **options)
    assert "503" in caplog.text and "SECRET" not in caplog.text + str(caught.value)
