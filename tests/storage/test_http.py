import contextlib
import hashlib
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import tfrfs
from tests.reference import SUFFIXES, make_records, noise, write

RECORDS = make_records(3000)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, self.server.folder / self.path[1:].partition("?")[0]
        server.log.append(self.path)
        if not path.is_file():
            return self.send_error(server.missing)
        data = path.read_bytes()
        headers, status = {"ETag": hashlib.md5(data).hexdigest(), **server.extra}, 200
        if server.ranges and "Range" in self.headers:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            if first >= len(data):
                return self.send_error(416)
            headers["Content-Range"] = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
            data, status = data[first : last + 1], 206
        self.send_response(status)
        for header in (headers | ({"Content-Length": len(data)} if server.sizes else {})).items():
            self.send_header(*header)
        self.end_headers()
        drop = len(data) > 1 << 20 and server.drops and server.drops.pop()
        with contextlib.suppress(OSError):
            self.wfile.write(data[: int(len(data) * drop)] if drop else data)

    def log_message(self, *args):
        pass


@pytest.fixture
def web(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(folder=tmp_path, log=[], ranges=True, sizes=True, drops=[], missing=404, extra={})
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("records", [RECORDS, []], ids=len)
def test_reading(web, suffix, ranges, records):
    web.ranges = ranges
    for number in range(2):
        write(web.folder / f"a-0000{number}-of-00002{suffix}", records)
    url = f"{web.url}/a@2{suffix}"
    reader = tfrfs.Reader(url)
    assert list(tfrfs.read(url)) == list(reader) == records * 2
    assert reader.take(range(0, len(reader), 997)) == (records * 2)[::997]
    assert all(shard.indexed for shard in tfrfs.info(url))


def test_one_request_a_record_and_no_mixing(web):
    reader = tfrfs.Reader(f"{web.url}/{write(web.folder / 'a', noise(99, 99)).name}")
    assert reader[0] == noise(1, 99)[0]
    web.log.clear()
    assert reader[50] == noise(51, 99)[50] and web.log == ["/a"]
    write(web.folder / "a", noise(99, 99, seed=1))
    with pytest.raises(tfrfs.ConflictError):
        reader[50]


def test_a_server_that_states_no_size_can_be_streamed(web):
    web.ranges = web.sizes = False
    write(web.folder / "a.gz", RECORDS)
    assert list(tfrfs.read(f"{web.url}/a.gz")) == RECORDS


def test_content_encoding_is_not_undone_twice(web):
    web.extra = {"Content-Encoding": "gzip"}
    write(web.folder / "a.gz", RECORDS, index=False)
    assert tfrfs.Reader(f"{web.url}/a.gz")[-1] == RECORDS[-1]


@pytest.mark.parametrize("ranges", [True, False])
def test_dropped_connections_resume_a_bounded_number_of_times(web, ranges):
    records = noise(40, 100_000)
    write(web.folder / "a", records)
    web.ranges, web.drops = ranges, [0.7, 0.2, 0.5]
    assert list(tfrfs.read(f"{web.url}/a")) == records
    web.drops = [0.5] * 99
    with pytest.raises(ConnectionError):
        list(tfrfs.read(f"{web.url}/a", on_corrupt=id))
    assert len(web.drops) > 75


@pytest.mark.parametrize("case", ["sound", "stranger", 404, 403, 503])
def test_signed_urls_keep_their_secrets(web, case):
    url = web.url.replace("//", "//user:SECRET@") + "/a?signature=SECRET"
    if case == "sound":
        write(web.folder / "a", RECORDS)
        assert "SECRET" not in repr(tfrfs.Reader(url)) and not [path for path in web.log if ".tfrfs" in path]
        return
    if case == "stranger":
        (web.folder / "a").write_text("<html>")
    web.missing = case
    kinds = {"stranger": tfrfs.NotTFRecordError, 404: FileNotFoundError, 403: PermissionError, 503: ConnectionError}
    with pytest.raises(kinds[case]) as caught:
        tfrfs.Reader(url)
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))


def test_writing_is_refused(web):
    with pytest.raises(OSError, match="only for reading"):
        tfrfs.Writer(f"{web.url}/a")
