import contextlib
import hashlib
import socket
import ssl
import traceback
from http.server import BaseHTTPRequestHandler

import pytest
import trustme

import tfrfs
from tests import servers
from tests.reference import SUFFIXES, make_records, noise, write
from tfrfs.storage import http, retry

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
        status, headers, data = server.tamper(self, status, headers, data) or (status, headers, data)
        self.send_response(status)
        for header in (({"Content-Length": len(data)} if server.sizes else {}) | headers).items():
            self.send_header(*header)
        self.end_headers()
        drop = len(data) > 1 << 20 and server.drops and server.drops.pop()
        with contextlib.suppress(OSError):
            self.wfile.write(data[: int(len(data) * drop)] if drop else data)

    def log_message(self, *args):
        pass


def serving(folder, tls=None):
    settings = {"ranges": True, "sizes": True, "drops": [], "missing": 404, "extra": {}, "tamper": lambda *_: None}
    return servers.serving(Handler, tls, folder=folder, **settings)


@pytest.fixture
def web(tmp_path):
    with serving(tmp_path) as server:
        yield server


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


@pytest.mark.parametrize("status", [202, 204, 302, 304])
def test_a_reply_that_holds_no_file_is_no_empty_shard(web, status):
    write(web.folder / "a", RECORDS)
    web.tamper = lambda *_: (status, {}, b"")
    with pytest.raises(OSError, match=f"HTTP {status}.*/a"):
        list(tfrfs.read(f"{web.url}/a"))


@pytest.mark.parametrize("sizes", [True, False])
@pytest.mark.parametrize("records", [RECORDS, [b"short"]], ids=len)
def test_ranges_with_no_total(web, records, sizes):
    def hide_total(request, status, headers, data):
        if status == 206:
            return status, headers | {"Content-Range": headers["Content-Range"].partition("/")[0] + "/*"}, data

    write(web.folder / "a", records, index=False)
    web.tamper, web.sizes = hide_total, sizes
    assert list(tfrfs.read(f"{web.url}/a")) == records
    assert not sizes or tfrfs.Reader(f"{web.url}/a")[-1] == records[-1]


@pytest.mark.parametrize("states_total", [True, False])
def test_a_server_that_refuses_a_range_past_the_end(web, states_total):
    def refuse(request, status, headers, data):
        if request.headers["Range"] == "bytes=0-1023":
            return 416, {"Content-Range": f"bytes */{len(data)}"} if states_total else {}, b""

    write(web.folder / "a", [b"short"] * 9)
    web.tamper = refuse
    assert list(tfrfs.read(f"{web.url}/a")) == list(tfrfs.Reader(f"{web.url}/a")) == [b"short"] * 9


def shifted(headers, data):
    first, last, total = map(int, headers["Content-Range"][6:].replace("/", "-").split("-"))
    return 206, headers | {"Content-Range": f"bytes {first + 1}-{last + 1}/{total}"}, data[1:] + b"?"


WRONG_REPLIES = {
    "long": lambda headers, data: (206, headers, data + b"\r\n"),
    "short": lambda headers, data: (206, headers, data[:-1]),
    "shifted": shifted,
    "unplaced": lambda headers, data: (206, {"ETag": headers["ETag"], "Content-Range": "?"}, data[::-1]),
}


@pytest.mark.parametrize("sizes", [True, False])
@pytest.mark.parametrize("wrong", WRONG_REPLIES)
def test_no_wrong_reply_reaches_a_copy(web, wrong, sizes):
    source, copy, web.sizes = write(web.folder / "a", RECORDS), web.folder / "copy", sizes
    tfrfs.concat(f"{web.url}/a", copy)
    for faulty in range(len(web.log)):
        web.log.clear()
        web.tamper = lambda _, status, *reply, at=faulty: (
            status == 206 and len(web.log) == at + 1 and WRONG_REPLIES[wrong](*reply)
        )
        assert tfrfs.concat(f"{web.url}/a", copy) == len(RECORDS)
        assert copy.read_bytes() == source.read_bytes()


@pytest.mark.parametrize("change", [lambda data: data[:116], lambda data: data * 2], ids=["short", "long"])
def test_a_stream_is_held_to_the_size_that_was_stated(web, change):
    def change_later_replies(request, status, headers, data):
        web.sizes = len(web.log) == 1
        return status, headers, data if web.sizes else change(data)

    write(web.folder / "a", noise(9, 100), index=False)
    web.ranges, web.tamper = False, change_later_replies
    with pytest.raises(ConnectionError, match="the reply"):
        list(tfrfs.read(f"{web.url}/a", index=False))


def test_retry_after_is_honoured(web, waits):
    write(web.folder / "a", RECORDS)
    web.tamper = lambda *_: len(web.log) <= 2 and (429, {"Retry-After": "7"}, b"")
    assert list(tfrfs.read(f"{web.url}/a")) == RECORDS
    assert waits == [7, 7]


def test_a_wrong_address_fails_fast_and_keeps_its_secrets(waits, caplog, monkeypatch):
    monkeypatch.setattr(http, "_answered", set(), raising=False)
    with socket.socket() as closed, pytest.raises(retry.UnreachableError) as caught:
        closed.bind(("127.0.0.1", 0))
        tfrfs.Reader(f"http://user:SECRET@127.0.0.1:{closed.getsockname()[1]}/a?signature=SECRET")
    assert sum(waits) < 1 and len(caplog.records) == len(waits) > 0
    assert "SECRET" not in caplog.text + str(caught.value)


def test_a_server_that_has_answered_gets_the_full_patience(tmp_path, waits):
    with serving(tmp_path) as web:
        reader = tfrfs.Reader(f"{web.url}/{write(tmp_path / 'a', RECORDS).name}")
    with pytest.raises(retry.TransientError):
        reader[2000]
    assert sum(waits) > 50


def test_certificates_are_checked(tmp_path, waits):
    authority, server_side = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(server_side)
    authority.configure_trust(trusting := ssl.create_default_context())
    write(tmp_path / "a", RECORDS)
    with serving(tmp_path, server_side) as web:
        assert list(tfrfs.read(f"{web.url}/a", storage_options={"ssl": trusting})) == RECORDS
        with pytest.raises(retry.UnreachableError, match="certificate"):
            tfrfs.Reader(f"{web.url}/a")
    assert sum(waits) < 1


def test_endless_redirects_are_not_retried(web, waits):
    write(web.folder / "a", RECORDS)
    web.tamper = lambda *_: (302, {"Location": "/a?signature=SECRET"}, b"")
    with pytest.raises(OSError, match="TooManyRedirects") as caught:
        tfrfs.Reader(f"{web.url}/a")
    assert not waits and "SECRET" not in str(caught.value)
