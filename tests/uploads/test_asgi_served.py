"""The app in docs/asgi.md under uvicorn, in a process that can write no file."""

import contextlib
import json
import os
import random
import re
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests import servers
from tests.conftest import Place
from tests.flask_server import FORM_TYPE, form, get_json, part, post
from tests.reference import framed, make_records, noise, parsed
from tfrfs.uploads import LARGEST_WHOLE_FILE, stored_files

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/asgi.md").read_text()
UVICORN, *CURLS = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.S)).splitlines()
PROBES = """
from tests.flask_server import post_worker_init

post_worker_init(None)
counts = {"started": 0, "ended": 0, "made": 0, "closed": 0}


@app.middleware("http")
async def count_uploads(request, call_next):
    counts["started"] += request.method == "POST"
    try:
        return await call_next(request)
    finally:
        counts["ended"] += request.method == "POST"


@app.get("/counts")
def get_counts():  # It needs one of Starlette's threads.
    return counts


@app.post("/spool")
async def spool(request: Request):
    try:
        return {"files": len(await request.form())}
    except OSError as error:
        return {"error": str(error)}


@app.get("/endless")
async def endless():
    def records():
        try:
            while True:
                counts["made"] += 1
                yield bytes(1 << 20)
        finally:
            counts["closed"] += 1

    return tfrfs.asgi.send_records(records())
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory, s3_options):
    folder, port = tmp_path_factory.mktemp("app"), servers.free_port()
    (folder / "app.py").write_text("".join(re.findall(r"```python\n(.*?)```", PAGE, re.S)) + PROBES)
    place = Place(f"s3://{servers.BUCKET}/uvicorn", s3_options)
    settings = {"ROOT": place.root, "STORAGE": json.dumps(s3_options), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-B", "-m", *shlex.split(UVICORN.replace("8000", str(port)))]
    with servers.running(command, port, cwd=folder, env=os.environ | settings):
        yield port, place


def counts_once(port, is_reached):
    while not is_reached(counts := get_json(port, "/counts")):
        time.sleep(0.02)
    return counts


@contextlib.contextmanager
def sending(port, path, content_type, framing, sent):
    """A client that sends this much, waits until the app has its request, and hangs up when the block ends."""
    started = get_json(port, "/counts")["started"]
    with socket.create_connection(("127.0.0.1", port), timeout=60) as client:
        client.sendall(f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: {content_type}\r\n{framing}\r\n\r\n".encode())
        client.sendall(sent)
        counts_once(port, lambda counts: counts["started"] > started)
        yield client


def test_the_curl_lines(served, tmp_path):
    (tmp_path / "cat.jpg").write_bytes(picture := random.Random(0).randbytes(2_000_000))
    commands = [[*shlex.split(line.replace("8000", str(served[0]))), "--noproxy", "*"] for line in CURLS]
    replies = [subprocess.check_output(command, cwd=tmp_path) for command in commands]
    assert json.loads(replies[0]) == {"files": 1, "label": "pets"}
    assert (tmp_path / "start.jpg").read_bytes() == picture[:1000]


def test_the_server_really_cannot_spool(served):
    assert "error" in json.loads(post(served[0], "/spool", [form(part("f", bytes(2 << 20), "a"))])[1])


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_form_arrives_whole(served, chunked):
    port, place = served
    files = [("small", b"\r"), ("large", random.Random(1).randbytes(LARGEST_WHOLE_FILE + 3)), ("after", b"-")]
    sent = form(*(part("f", data, name) for name, data in files), part("label", b"last"))
    status, reply = post(port, f"/files/{10 + chunked}", [sent], length=None if chunked else len(sent))
    assert (status, json.loads(reply)) == (201, {"files": 3, "label": "last"})
    shard = place / f"{10 + chunked}.tfrecord.gz"
    assert [(file.filename, file.read()) for file in stored_files(shard, **place.kw)] == files


def test_uploaded_records(served):
    port, place = served
    assert [post(port, "/shards/2", [framed(make_records(9))], "a/b")[0] for _ in range(2)] == [201, 409]
    assert parsed(place.get("2.tfrecord.gz")) == make_records(9)


def test_a_client_that_hangs_up_publishes_nothing(served):
    port, place = served
    before, records, whole_file = place.names(), framed(make_records(300)), part("f", b"x" * 5000, "a")
    large = framed(noise(30, 1 << 20))  # Enough that the store has taken parts.
    cases = [("shards", "a/b", records), ("files", "a/b", records), ("files", FORM_TYPE, whole_file)]
    for path, kind, data in [*cases, ("files", "a/b", large)]:
        for framing, sent in [
            (f"Content-Length: {len(data) + 100}", data),
            ("Transfer-Encoding: chunked", b"%x\r\n%b\r\n" % (len(data), data)),
        ]:
            with sending(port, f"/{path}/99", kind, framing, sent):
                pass
    counts_once(port, lambda counts: counts["ended"] == counts["started"])
    assert place.names() == before and place.pending_uploads() == []


def test_a_length_over_the_limit_is_refused_before_the_body_is_sent(served):
    with sending(served[0], "/files/98", "a/b", f"Content-Length: {1 << 40}\r\nExpect: 100-continue", b"") as client:
        assert client.recv(12) == b"HTTP/1.1 413"


def test_stalled_clients_hold_up_nobody(served):
    port, place = served
    with contextlib.ExitStack() as stack:
        stalled = [
            stack.enter_context(sending(port, f"/files/{100 + n}", "a/b", "Content-Length: 2", b"a")) for n in range(45)
        ]
        assert post(port, "/files/50", [b"quick"], "a/b")[0] == 201
        stalled[-1].sendall(b"b")
        assert stalled[-1].recv(12) == b"HTTP/1.1 201"
    assert next(stored_files(place / "144.tfrecord.gz", **place.kw)).read() == b"ab"


def test_a_download_stops_when_its_client_hangs_up(served):
    with socket.create_connection(("127.0.0.1", served[0]), timeout=60) as client:
        client.sendall(b"GET /endless HTTP/1.1\r\nHost: x\r\n\r\n")
        assert client.recv(12) == b"HTTP/1.1 200"
    assert counts_once(served[0], lambda counts: counts["closed"])["made"] < 100
