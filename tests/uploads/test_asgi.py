"""The ASGI edge in this process: limits, misuse, cancellation and the event loop."""

import asyncio
import contextlib
import io
import threading

import anyio
import pytest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.testclient import TestClient

import tfrfs
from tests.flask_server import FORM_TYPE, form, part
from tests.reference import framed, make_records, write
from tests.uploads.test_flask import FORM, stored
from tfrfs.asgi import Limits, files, ingest, records, send_records, send_shard, send_stored
from tfrfs.storage.local import LocalStore


def call(view, data=FORM, content_type=FORM_TYPE):
    client = TestClient(Starlette(routes=[Route("/", view, methods=["POST"])]))
    return client.post("/", content=data, headers={"Content-Type": content_type})


def ingesting(dst, *arguments, **options):
    async def view(request):
        return JSONResponse([await ingest(request, dst, *arguments, **options), request.state.form.getlist("a")])

    return view


def test_ingest_stores_files_and_keeps_fields(place):
    assert call(ingesting(place / "out.gz", **place.kw)).json() == [1, ["1", "2"]]
    assert stored(place / "out.gz", **place.kw) == [("../x", "a/b", b"one")]
    refused = call(ingesting(place / "out.gz", **place.kw))
    assert refused.status_code == 409 and "out.gz" not in refused.text
    assert call(ingesting(place / "out.gz", "w", filename="n", **place.kw), b"raw", "c/d").json() == [1, []]
    assert stored(place / "out.gz", **place.kw) == [("n", "c/d", b"raw")]


def test_the_409_is_also_the_usual_error(tmp_path):
    async def view(request):
        with pytest.raises(FileExistsError) as caught:
            await ingest(request, write(tmp_path / "out", []))
        return JSONResponse([caught.value.filename, isinstance(caught.value, HTTPException)])

    assert call(view).json() == [str(tmp_path / "out"), True]


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("limit", "exact"), [("body_size", len(FORM)), ("parts", 4), ("field_size", 1)])
def test_limits_hold_to_the_byte(local, chunked, limit, exact):
    def status(value):
        view = ingesting(local / "out", limits=Limits(**{limit: value}))
        return call(view, iter([FORM]) if chunked else FORM).status_code

    assert (status(exact - 1), local.names(), status(exact)) == (413, [], 200)


def test_the_default_limits_are_those_of_flask(local):
    for sent in (form(part("a", bytes(500_001))), form(*[part("a", b"")] * 1001)):
        assert call(ingesting(local / "out"), sent).status_code == 413


def test_a_def_endpoint_reads_files_and_records():
    def reading_files(request):
        return JSONResponse([[file.read().decode(), request.state.form.getlist("a")] for file in files(request)])

    def reading_records(request):
        return JSONResponse(len(list(records(request, max_inflated_size=10_000))))

    assert call(reading_files).json() == [["one", ["1"]]]
    sent = framed(make_records(9, 5, 50))
    assert call(reading_records, sent, "a/b").json() == 9
    assert [call(reading_records, data, "a/b").status_code for data in (sent[:-1], sent * 99)] == [400, 413]


def test_the_apps_own_mistakes_are_not_blamed_on_the_client(local):
    async def parsed_first(request):
        async with request.form():
            await ingest(request, local / "out")

    async def blocking_the_loop(request):
        list(files(request))

    for view in (parsed_first, blocking_the_loop):
        with pytest.raises(RuntimeError, match="only once"):
            call(view)
    assert local.names() == []


def test_no_file_is_touched_on_the_event_loop(local, monkeypatch):
    threads, stat = set(), LocalStore.stat
    monkeypatch.setattr(LocalStore, "stat", lambda *given: (threads.add(threading.current_thread()), stat(*given))[1])

    def noting_threads():
        threads.add(threading.current_thread())
        yield b"record"

    for respond in (
        lambda: send_shard(local / "out"),
        lambda: send_stored(local / "out", "../x"),
        lambda: send_records(noting_threads()),
    ):

        async def view(request, respond=respond):
            view.loop = threading.current_thread()
            await ingest(request, local / "out", "w")
            response = respond()
            response.headers["Content-Disposition"] = "inline"
            return response

        reply = call(view)
        assert reply.status_code == 200 and reply.headers.get_list("Content-Disposition") == ["inline"]
        assert threads and view.loop not in threads


@pytest.mark.parametrize("library", ["asyncio", "anyio"])
def test_cancelling_a_stalled_upload_aborts_its_writer(local, library):
    writer, messages = tfrfs.Writer(local / "out"), [{"type": "http.request", "body": b"start", "more_body": True}]

    async def main():
        async def receive():
            if not messages:
                cancel()
                await asyncio.Event().wait()
            return messages.pop()

        with contextlib.suppress(asyncio.CancelledError), anyio.CancelScope() as scope:
            cancel = asyncio.current_task().cancel if library == "asyncio" else scope.cancel
            await ingest(Request({"type": "http", "headers": []}, receive), writer)
            pytest.fail("it was not cancelled")
        with pytest.raises(ValueError, match="aborted by an earlier"):
            writer.close()

    asyncio.run(main())
    assert local.names() == []


def test_names_are_indexed_wherever_there_is_an_index(tmp_path):
    for dst, options, key in [("a", {}, "filename"), ("b", {"key": None}, None)]:
        call(ingesting(tmp_path / dst, **options))
        assert (b"filename" in (tmp_path / f".tfrfs/{dst}.idx").read_bytes()) == bool(key)
    for dst, options in [(io.BytesIO(), {}), (tmp_path / "c", {"index": False})]:
        assert call(ingesting(dst, **options)).status_code == 200
