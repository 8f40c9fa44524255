"""Ranges and conditional requests, which both edges must answer alike."""

import io
import random

import flask
import pytest
from starlette.applications import Starlette
from starlette.routing import Route
from starlette.testclient import TestClient

import tfrfs
import tfrfs.asgi
import tfrfs.flask
from tests.reference import make_records, write
from tfrfs.filesystem import TFRecordFileSystem
from tfrfs.uploads import LARGEST_WHOLE_FILE, PART_SIZE, FileStream, stored_files, write_file

LARGE = random.Random(0).randbytes(LARGEST_WHOLE_FILE + PART_SIZE + 7)
FILES = {"small": b"0123456789", "large": LARGE, "empty": b"", "../é\udcff": b"odd"}


def store(dst, files, **options):
    with tfrfs.Writer(dst, **options) as writer:
        for name, data in files:
            write_file(writer, FileStream(iter([data]), name, "video/mp4"))
    return dst


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    return store(tmp_path_factory.mktemp("stored") / "a", [("small", b"replaced"), *FILES.items()], key="filename")


@pytest.fixture(params=["flask", "asgi"])
def ask(request):
    """`ask(view, Some_Header=...)` gives the status, headers and body. The view is given the edge's module."""

    def ask(view, method="GET", **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        if request.param == "flask":
            app = flask.Flask(__name__)
            app.testing = True
            app.route("/", methods=[method])(lambda: view(tfrfs.flask))
            reply = app.test_client().open("/", method=method, headers=headers)
            return reply.status_code, reply.headers, reply.data
        app = Starlette(routes=[Route("/", lambda _: view(tfrfs.asgi), methods=[method])])
        reply = TestClient(app).request(method, "/", headers=headers)
        return reply.status_code, reply.headers, reply.content

    return ask


def by_name(shard, name):
    return lambda edge: edge.send_stored(shard, name)


def from_stream(shard, name):
    def view(edge):
        files = stored_files(shard)
        next(files)
        return edge.send_stored(next(file for file in files if file.filename == name))

    return view


def from_filesystem(shard, name):
    return lambda edge: edge.send_stored(TFRecordFileSystem(shard).open(name))


@pytest.mark.parametrize(
    ("asked", "status", "expected", "content_range"),
    [
        ("bytes=2-4", 206, b"234", "bytes 2-4/10"),
        ("Bytes=7-", 206, b"789", "bytes 7-9/10"),
        ("bytes=0-0", 206, b"0", "bytes 0-0/10"),
        ("bytes=-2", 206, b"89", "bytes 8-9/10"),
        ("bytes=-99", 206, b"0123456789", "bytes 0-9/10"),
        ("bytes=9-" + "9" * 25, 206, b"9", "bytes 9-9/10"),
        *[(asked, 416, b"", "bytes */10") for asked in ("bytes=10-", "bytes=-0", "bytes=5-2")],
        *[(asked, 200, b"0123456789", None) for asked in ("bytes=0-1,4-5", "lines=1-2", "bytes=-", "bytes=a-b")],
    ],
)
def test_ranges(ask, shard, asked, status, expected, content_range):
    found, headers, data = ask(by_name(shard, "small"), Range=asked)
    assert (found, data, headers.get("Content-Range")) == (status, expected, content_range)
    assert headers["Content-Length"] == str(len(expected))


@pytest.mark.parametrize("way", [by_name, from_stream, from_filesystem])
def test_every_way_to_a_file_has_its_length_and_ranges(ask, shard, way):
    for name, content in FILES.items():
        status, headers, data = ask(way(shard, name))
        assert (status, data == content, headers["Content-Length"]) == (200, True, str(len(content)))
        assert (headers["Accept-Ranges"], headers["Content-Type"]) == ("bytes", "video/mp4")
        assert headers["ETag"] == ask(by_name(shard, name), "HEAD")[1]["ETag"]
    for start, stop in [(PART_SIZE - 1, 3 * PART_SIZE + 1), (PART_SIZE, 2 * PART_SIZE), (len(LARGE) - 9, len(LARGE))]:
        assert ask(way(shard, "large"), Range=f"bytes={start}-{stop - 1}")[::2] == (206, LARGE[start:stop])


@pytest.mark.parametrize("kind", ["shard", "stored"])
def test_conditions_follow_the_content(ask, place, kind):
    def view(edge):
        url = place / "a"
        return edge.send_shard(url, **place.kw) if kind == "shard" else edge.send_stored(url, "f", **place.kw)

    store(place / "a", [("f", b"first")], **place.kw)
    _, headers, whole = ask(view)
    etag = headers["ETag"]
    for held in (etag, f'"x", W/{etag}', "*"):
        status, headers, data = ask(view, If_None_Match=held, Range="bytes=1-2")
        assert (status, headers["ETag"], data) == (304, etag, b"")
    assert ask(view, If_Match=etag, If_Range=etag, Range="bytes=1-2")[::2] == (206, whole[1:3])
    assert ask(view, If_Match=f"W/{etag}")[::2] == ask(view, "POST", If_None_Match=etag)[::2] == (412, b"")
    assert ask(view, If_Range="Wed, 21 Oct 2015 07:28:00 GMT", Range="bytes=1-2")[::2] == (200, whole)
    status, headers, data = ask(view, "HEAD")
    assert (status, headers["Content-Length"], data) == (200, str(len(whole)), b"")

    store(place / "a", [("f", b"other")], **place.kw)
    assert ask(view, If_Match=etag)[0] == 412
    status, _, data = ask(view, If_None_Match=etag, If_Range=etag, Range="bytes=1-2")
    assert status == 200 and len(data) == len(whole) and data != whole


def test_a_range_fetches_little_more_than_itself(ask, s3, watched):
    store(s3 / "a", [("large", LARGE)], key="filename", **s3.kw)
    proxy, seen = watched(s3)
    for view in (
        lambda e: e.send_stored(seen / "a", "large", **seen.kw),
        lambda e: e.send_shard(seen / "a", **seen.kw),
    ):
        proxy.log.clear()
        assert ask(view, Range="bytes=9000000-9000099")[0] == 206
        assert sum(request.received for request in proxy.log) < 3 * PART_SIZE


def test_what_is_not_there_is_a_404_that_names_no_location(ask, shard):
    views = by_name(shard, "no"), by_name(shard.parent / "b", "small"), lambda edge: edge.send_shard(shard.parent / "b")
    for status, _, data in map(ask, views):
        assert status == 404 and shard.parent.name.encode() not in data


def test_a_reader_is_left_open(ask, shard):
    with tfrfs.Reader(shard) as reader:
        assert [ask(by_name(reader, "small"))[2] for _ in range(2)] == [FILES["small"]] * 2


def test_what_can_be_read_only_once_is_sent_whole(ask, shard, tmp_path):
    status, headers, data = ask(from_stream(io.BytesIO(shard.read_bytes()), "large"), Range="bytes=1-2")
    assert (status, data == LARGE, headers["Accept-Ranges"], "ETag" in headers) == (200, True, "none", False)
    records = make_records(9)
    data = ask(lambda edge: edge.send_records(records, download_name="a.gz"), Range="bytes=1-2")[2]
    assert data[:2] == b"\x1f\x8b" and list(tfrfs.read(io.BytesIO(data))) == records


def test_a_file_that_lacks_a_part_is_never_sent_as_whole(ask, shard, tmp_path):
    records = list(tfrfs.read(shard))
    for lost in (2, 30, -3):
        damaged = write(tmp_path / "damaged", [record for record in records if record is not records[lost]])
        with pytest.raises(tfrfs.ExampleError, match=r"part \d+ of 'large' is missing"):
            ask(by_name(damaged, "large"))
