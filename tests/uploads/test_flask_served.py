"""The app in docs/flask.md on real servers. gunicorn's worker can write no file."""

import io
import json
import random
import re
import shlex
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tfrfs
from tests import servers
from tests.conftest import Place
from tests.flask_server import FORM_TYPE, form, gunicorn, part, post
from tests.reference import framed, make_records, noise, parsed
from tfrfs.uploads import LARGEST_WHOLE_FILE, stored_files

PAGE = (Path(__file__).parents[2] / "docs/flask.md").read_text()
*APP, FRAMEWORK_FREE = re.findall(r"```python\n(.*?)```", PAGE, re.S)
GUNICORN, *CURLS = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.S)).splitlines()
ADDRESS = "127.0.0.1:8000"
SPOOLING_VIEW = """
@app.post("/spool")
def spool():
    try:
        return {"files": len(request.files)}
    except OSError as error:
        return {"error": str(error)}
"""


@pytest.fixture(scope="module")
def app_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("app")
    (folder / "app.py").write_text("\n".join([*APP, SPOOLING_VIEW]))
    return folder


@pytest.fixture(scope="module", params=["s3-threads", "s3-sync", "gcs-threads"])
def served(request, app_folder):
    """The port of the page's gunicorn line, or of a sync worker, and the place where it stores uploads."""
    store, worker = request.param.split("-")
    place = Place(f"{store}://{servers.BUCKET}/{request.param}", request.getfixturevalue(f"{store}_options"))
    arguments = shlex.split(GUNICORN.replace(f"--bind {ADDRESS}", ""))[1:] if worker == "threads" else ["app:app"]
    with gunicorn(*arguments, cwd=app_folder, FLASK_ROOT=place.root, FLASK_STORAGE=json.dumps(place.options)) as port:
        yield port, place


def send_and_hang_up(port, path, content_type, framing, sent):
    """Only the sending side is closed, so the reply shows that the view has finished."""
    with socket.create_connection(("127.0.0.1", port), timeout=60) as client:
        client.sendall(f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: {content_type}\r\n{framing}\r\n\r\n".encode())
        client.sendall(sent)
        client.shutdown(socket.SHUT_WR)
        return client.makefile("rb").read()


def assert_cuts_are_refused(port):
    records, whole_file = framed(make_records(300)), part("f", b"x" * 5000, "a")
    for path, kind, data in [("shards", "a/b", records), ("files", "a/b", records), ("files", FORM_TYPE, whole_file)]:
        for framing, sent in [
            (f"Content-Length: {len(data) + 100}", data),
            ("Transfer-Encoding: chunked", b"%x\r\n%b\r\n" % (len(data), data)),
            ("Transfer-Encoding: chunked", b"%x\r\n%b" % (4 << 20, data)),
            ("Transfer-Encoding: chunked", b"%x\r\n%b\r\nnot a size\r\n" % (len(data), data)),
        ]:
            reply = send_and_hang_up(port, f"/{path}/99", kind, framing, sent)
            assert reply.startswith(b"HTTP/1.1 400") and b"cut short" in reply


def test_the_curl_lines(served, tmp_path):
    port, place = served
    (tmp_path / "cat.jpg").write_bytes(picture := random.Random(0).randbytes(700_000))
    (tmp_path / "notes.txt").write_text("purrs")
    commands = [[*shlex.split(line.replace(ADDRESS, f"127.0.0.1:{port}")), "--noproxy", "*"] for line in CURLS]
    replies = [subprocess.check_output(command, cwd=tmp_path) for command in commands]
    assert [json.loads(reply) for reply in replies if reply] == [{"files": 2, "label": "pets"}, {"records": 1}]
    assert (tmp_path / "copy.jpg").read_bytes() == picture
    (record,) = parsed(place.get("2.tfrecord.gz"))
    assert tfrfs.decode(record) == {"filename": [b"cat.jpg"], "content_type": [b"image/jpeg"], "data": [picture]}
    shard = subprocess.check_output(["curl", "-fsS", "--noproxy", "*", f"http://127.0.0.1:{port}/shards/2"])
    assert shard == place.get("2.tfrecord.gz")
    assert post(port, "/files/1", [form()])[0] == 409


def test_the_worker_really_cannot_spool(served):
    sent = form(part("f", bytes(520_000), "a"))
    assert "error" in json.loads(post(served[0], "/spool", [sent], length=len(sent))[1])


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_form_arrives_whole(served, chunked):
    port, place = served
    files = [("small", b"\r"), ("large", random.Random(1).randbytes(LARGEST_WHOLE_FILE + 3)), ("after", b"-")]
    sent = form(*(part("f", data, name) for name, data in files), part("label", b"last"))
    pieces = (sent[at : at + 99_991] for at in range(0, len(sent), 99_991))
    status, reply = post(port, f"/files/{10 + chunked}", pieces, length=None if chunked else len(sent))
    assert (status, json.loads(reply)) == (201, {"files": 3, "label": "last"})
    shard = place / f"{10 + chunked}.tfrecord.gz"
    assert [(file.filename, file.read()) for file in stored_files(shard, **place.kw)] == files


def test_concurrent_uploads_stay_apart(served):
    port, place = served
    sent = noise(16, 100_000)
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda n: post(port, f"/files/{100 + n}", [sent[n]], "a/b"), range(16)))
    assert {status for status, _ in replies} == {201}
    assert [next(stored_files(place / f"{100 + n}.tfrecord.gz", **place.kw)).read() for n in range(16)] == sent


def test_a_client_that_disconnects_publishes_nothing(served):
    port, place = served
    before = place.names()
    assert_cuts_are_refused(port)
    sent = framed(noise(12, 1 << 20))  # Enough that the store has taken parts.
    reply = send_and_hang_up(port, "/shards/99", "a/b", f"Content-Length: {2 * len(sent)}", sent)
    assert reply.startswith(b"HTTP/1.1 400")
    assert place.names() == before and place.pending_uploads() == []


def test_the_further_views(served):
    port, place = served
    assert post(port, "/labelled/20", [form(part("f", b"x", "a"))])[0] == 400
    assert post(port, "/labelled/20", [form(part("f", b"x", "a"), part("label", b"y"))])[0] == 201
    assert post(port, "/lines/21", [form(part("f", b"one\ntwo", "a"))])[0] == 201
    assert [tfrfs.decode(record)["line"] for record in parsed(place.get("21.tfrecord.gz"))] == [[b"one\n"], [b"two"]]


def test_the_development_server(app_folder, local, monkeypatch):
    port = servers.free_port()
    monkeypatch.setenv("FLASK_ROOT", local.root)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    with servers.running([sys.executable, "-m", "flask", "run", "-h", "127.0.0.1", "-p", port], port, cwd=app_folder):
        assert_cuts_are_refused(port)
        assert local.names() == []
        assert post(port, "/files/1", [b"a", b"b"], "a/b")[0] == 201
    assert next(stored_files(local / "1.tfrecord.gz")).read() == b"ab"


def test_the_framework_free_example(tmp_path):
    exec(FRAMEWORK_FREE, page := {"tfrfs": tfrfs})
    sent = form(part("f", b"x", "a"), part("label", b"y"))
    assert page["store"](io.BytesIO(sent), len(sent), FORM_TYPE.encode(), tmp_path / "out") == {"label": "y"}
    assert [file.read() for file in stored_files(tmp_path / "out")] == [b"x"]
