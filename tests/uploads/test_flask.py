"""The Flask layer, through Flask's test client."""

import bz2
import gzip
import io
import os
import zlib

import pytest
from flask import Flask, request

import tfrfs
from tests.flask_server import FORM_TYPE, form, part
from tests.reference import framed, make_records, parsed, write
from tfrfs.flask import body, files, ingest, records, send_records, send_shard, send_stored, stored_files

FORM = form(part("a", b"1"), part("f", b"one", "../x", "a/b"), part("f", b"", ""), part("a", b"2"))
RECORDS = make_records(50)
CHUNKED = {"CONTENT_LENGTH": "", "HTTP_TRANSFER_ENCODING": "chunked", "wsgi.input_terminated": True}


def call(view, data=FORM, content_type=FORM_TYPE, environ=None, headers=None, **config):
    app = Flask(__name__)
    app.config.update(TESTING=True, **config)
    app.post("/")(view)
    return app.test_client().post("/", data=data, content_type=content_type, environ_overrides=environ, headers=headers)


def stored(dst, **options):
    return [(file.filename, file.content_type, file.read()) for file in stored_files(dst, **options)]


@pytest.fixture
def dst(tmp_path):
    return tmp_path / "out.gz"


def test_ingest_stores_files_and_leaves_fields_in_the_form(place):
    def view():
        count = ingest(request, place / "out.gz", **place.kw)
        return [count, request.form.getlist("a"), request.values["a"], len(request.files)]

    assert call(view).json == [1, ["1", "2"], "1", 0]
    (record,) = parsed(place.get("out.gz"))
    assert tfrfs.decode(record) == {"filename": [b"../x"], "content_type": [b"a/b"], "data": [b"one"]}
    assert place.names() == [".tfrfs/out.gz.idx", "out.gz"]


def test_files_shows_the_fields_so_far():
    def view():
        return [[file.field, request.form.getlist("a"), file.read().decode()] for file in files(request)]

    assert call(view).json == [["f", ["1"], "one"]]


def test_a_form_without_files_gives_an_empty_shard(dst):
    assert call(lambda: [ingest(request, dst), request.form["a"]], form(part("a", b"1"))).json == [0, "1"]
    assert stored(dst) == []


@pytest.mark.parametrize("kind", ["image/png", "application/x-www-form-urlencoded"])
def test_a_raw_body_is_one_file(dst, kind):
    named = {"Content-Disposition": 'attachment; filename="é"'.encode().decode("latin-1")}
    for data, headers in [(b"a=b", None), (b"", named)]:
        assert call(lambda: [ingest(request, dst, "a", filename="given")], data, kind, headers=headers).json == [1]
    assert stored(dst) == [("given", kind, b"a=b"), ("é", kind, b"")]


def test_an_encoded_file_is_refused(dst):
    reply = call(lambda: [ingest(request, dst)], gzip.compress(b"x"), "a/b", headers={"Content-Encoding": "gzip"})
    assert reply.status_code == 400 and "Content-Encoding" in reply.text


def test_an_existing_destination_is_refused_by_default(dst):
    write(dst, RECORDS)
    reply = call(lambda: [ingest(request, dst)])
    assert reply.status_code == 409 and dst.name not in reply.text

    def catching():
        with pytest.raises(FileExistsError) as caught:
            ingest(request, dst)
        return caught.value.filename

    assert call(catching).text == str(dst)
    assert list(tfrfs.read(dst)) == RECORDS
    assert call(lambda: [ingest(request, dst, "w")]).json == [1]
    assert len(stored(dst)) == 1


def test_an_open_writer_stays_open(dst):
    with tfrfs.Writer(dst) as writer:
        assert [call(lambda: [ingest(request, writer)]).json for _ in range(2)] == [[1], [1]]
    assert len(stored(dst)) == 2


@pytest.mark.parametrize(("data", "config"), [(FORM[:-9], {}), (FORM, {"MAX_CONTENT_LENGTH": 1})])
def test_a_failed_upload_poisons_an_open_writer(local, data, config):
    writer = tfrfs.Writer(local / "out")
    assert call(lambda: [ingest(request, writer)], data, **config).status_code in (400, 413)
    with pytest.raises(ValueError, match="aborted by an earlier"):
        writer.close()
    assert local.names() == []


def test_options_beside_an_open_writer_are_not_ignored(dst):
    with pytest.raises(TypeError, match="open writer"), tfrfs.Writer(dst) as writer:
        call(lambda: [ingest(request, writer, level=9)])


@pytest.mark.parametrize("environ", [None, {"wsgi.input_terminated": True}, CHUNKED])
@pytest.mark.parametrize(
    ("setting", "exact", "says"),
    [("MAX_CONTENT_LENGTH", len(FORM), "bytes"), ("MAX_FORM_PARTS", 4, "parts"), ("MAX_FORM_MEMORY_SIZE", 1, "bytes")],
)
def test_flask_limits_hold_to_the_byte(local, environ, setting, exact, says):
    def view():
        return [ingest(request, local / "out")]

    reply = call(view, environ=environ, **{setting: exact - 1})
    assert reply.status_code == 413 and f"limit of {exact - 1} {says}" in reply.text
    assert local.names() == []
    assert call(view, environ=environ, **{setting: exact}).json == [1]


def test_a_limit_set_on_the_request_holds(dst):
    def view():
        request.max_content_length = 5
        return [ingest(request, dst)]

    assert call(view).status_code == 413


def test_a_chunked_body_that_the_server_hides_is_not_taken_for_empty(dst):
    environ = {"CONTENT_LENGTH": "", "HTTP_TRANSFER_ENCODING": "chunked"}
    reply = call(lambda: [ingest(request, dst)], b"data", "a/b", environ)
    assert reply.status_code == 400 and "Content-Length" in reply.text


@pytest.mark.parametrize("environ", [None, CHUNKED])
@pytest.mark.parametrize(
    ("touch", "says"),
    [
        (lambda: request.form, "parsed as a form"),
        (lambda: request.files, "parsed as a form"),
        (lambda: request.get_data(), "get_data"),  # This fails if Werkzeug renames its private `_cached_data`.
        (lambda: request.stream.read(1), "request.stream"),
        (lambda: body(request), "taken by tfrfs"),
    ],
)
def test_a_body_that_was_already_read_is_reported(local, touch, says, environ):
    with pytest.raises(RuntimeError, match=says):
        call(lambda: [touch(), ingest(request, local / "out")], environ=environ)
    assert local.names() == []


@pytest.mark.parametrize("environ", [None, CHUNKED])
def test_looking_at_the_form_of_a_raw_body_does_no_harm(dst, environ):
    assert call(lambda: [len(request.values), ingest(request, dst)], b"raw", "a/b", environ).json == [0, 1]
    assert stored(dst) == [("", "a/b", b"raw")]


@pytest.mark.parametrize("kind", [None, FORM_TYPE, "application/x-www-form-urlencoded"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress, zlib.compress])
def test_body_feeds_read_whatever_the_type(kind, pack):
    sent = pack(framed(RECORDS))

    def view():
        stream = body(request)
        assert not request.form
        return [list(tfrfs.read(stream)) == RECORDS]

    assert call(view, sent, kind).json == [True]
    # Whole records, but fewer bytes than were promised.
    reply = call(view, sent, kind, {"CONTENT_LENGTH": str(len(sent) + 1), "wsgi.input_terminated": True})
    assert reply.status_code == 400 and "cut short" in reply.text


@pytest.mark.parametrize(
    ("sent", "says"),
    [(framed(RECORDS)[:-1], "record 49"), (b"<html>" * 9, "not a TFRecord"), (framed([bytes(300)]), "max_record_size")],
    ids=range(3),
)
def test_records_answers_damage_with_400(sent, says):
    reply = call(lambda: [len(list(records(request, max_record_size=200)))], sent, "a/b")
    assert reply.status_code == 400 and says in reply.text


MEBIBYTE = framed([bytes(1 << 20)])


@pytest.mark.parametrize("environ", [None, CHUNKED])
@pytest.mark.parametrize("pack", [bz2.compress, gzip.compress])
def test_records_answers_a_decompression_bomb_with_413(local, pack, environ):
    writers = []

    def view():
        with tfrfs.Writer(local / "out") as writer:
            writers.append(writer)
            writer.write_many(records(request))
        return ""

    reply = call(view, pack(MEBIBYTE) * 200, "a/b", environ)
    assert reply.status_code == 413 and "inflates" in reply.text and "max_inflated_size" in reply.text
    assert local.names() == [] and writers[0].count < 110


def test_a_large_upload_that_compresses_as_real_data_does_is_taken():
    sent = gzip.compress(framed([os.urandom(10_000) + bytes(1 << 20)])) * 150
    assert call(lambda: [sum(1 for _ in records(request))], sent, "a/b").json == [150]


@pytest.mark.parametrize("count", [2, 100])
def test_the_bound_on_inflation_can_be_set_to_the_byte(count):
    def status(limit):
        sent = bz2.compress(MEBIBYTE) * count
        return call(lambda: [sum(1 for _ in records(request, max_inflated_size=limit))], sent, "a/b").status_code

    assert [status(count * len(MEBIBYTE) - short) for short in (0, 1)] == [200, 413]


def test_a_bomb_that_holds_no_records_is_refused_at_its_start():
    packed = bz2.compress(bytes(1 << 24))
    for start in (b"", bz2.compress(MEBIBYTE)):  # Inflating all 160 GiB would outlast the test.
        assert call(lambda: [len(list(records(request)))], start + packed * 10_000, "a/b").status_code == 400


def test_send_shard_sends_the_stored_bytes(place):
    write(place / "a[1].gz", [os.urandom(3 << 20), *RECORDS], **place.kw)
    reply = call(lambda: send_shard(place / "a[1].gz", **place.kw))
    assert reply.is_streamed and reply.content_length == len(reply.data)
    with place.fs.open(place.path("a[1].gz"), "rb") as file:
        assert reply.data == file.read()
    assert "Content-Encoding" not in reply.headers
    assert call(lambda: send_shard(place / "*", **place.kw)).status_code == 404


@pytest.mark.parametrize("name", ["", "some.gz"])
def test_send_records(dst, name):
    with tfrfs.Reader(write(dst, RECORDS)) as reader:
        for chosen in (reader[5:9], reader.take([7, 3, 7]), []):
            data = call(lambda chosen=chosen: send_records(chosen, download_name=name)).data
            assert parsed(data) == list(chosen) and data.startswith(b"\x1f\x8b") == bool(name)


def test_send_records_fails_in_the_view_when_it_can():
    with pytest.raises(tfrfs.CorruptError):
        call(lambda: send_records(tfrfs.read(io.BytesIO(framed(RECORDS)[:-1]))))


def test_a_download_that_is_dropped_stops_reading(capsys):
    source = (bytes(1 << 20) for _ in range(100))
    call(lambda: send_records(source)).close()
    assert sum(1 for _ in source) > 90
    assert "never closed" not in capsys.readouterr().err


def test_stored_names_and_types_stay_text_in_headers(dst):
    write(dst, [tfrfs.encode({"filename": 'é"\r\nX: y', "content_type": "a/b\r\nX: y", "data": b"<script>"})])
    reply = call(lambda: send_stored(next(stored_files(dst))))
    assert reply.data == b"<script>" and reply.content_type == "application/octet-stream"
    expected = "attachment; filename=\"____X_ y\"; filename*=UTF-8''%C3%A9%22%0D%0AX%3A%20y"
    assert reply.headers["Content-Disposition"] == expected
