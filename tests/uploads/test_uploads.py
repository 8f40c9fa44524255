"""The framework-free part: parsing at every split and cut, and files stored whole or in parts."""

import io
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tfrfs
from tests.flask_server import BOUNDARY, CLOSING, FORM_TYPE, form, part
from tests.reference import framed, make_records, parsed, run_python, write
from tfrfs.uploads import (
    LARGEST_WHOLE_FILE,
    PART_SIZE,
    Body,
    FileStream,
    Limits,
    UploadError,
    shard_pieces,
    stored_files,
    uploaded_files,
    write_file,
)

NEAR_BOUNDARY = f"\r\n--{BOUNDARY[:-1]}\r\n--{BOUNDARY}x\r\n--{BOUNDARY}-x\r\n--{BOUNDARY}\rx--\r".encode()
FILES = [("é.bin", "a/b", NEAR_BOUNDARY), ("empty", "", b""), ("last", "text/plain; charset=x", b"-\r\n-")]
FORM = form(
    part("before", b"1"),
    *(part("file", data, name, kind) for name, kind, data in FILES[:2]),
    part("after", "ü".encode()),
    part("file", FILES[2][2], *FILES[2][:2]),
)


class Pieces:
    def __init__(self, pieces):
        self.pieces = filter(None, pieces)

    def read(self, size):
        return next(self.pieces, b"")


def opened(pieces, length=None, limits=None, content_type=FORM_TYPE, fields=None):
    on_field = lambda *field: fields is None or fields.append(field)  # noqa: E731
    return uploaded_files(Body(Pieces(pieces), length, limits), [(b"Content-Type", content_type.encode())], on_field)


def contents(files):
    return [(file.filename, file.content_type, file.read()) for file in files]


def as_records(files):
    with tfrfs.Writer(shard := io.BytesIO()) as writer:
        for file in files:
            write_file(writer, file)
    return parsed(shard.getvalue())


def records_for(data, name="big"):
    return as_records([FileStream(iter([data]), name, "a/b")])


def test_a_form_split_at_every_byte_gives_the_same_records():
    expected = [tfrfs.encode({"filename": name, "content_type": kind, "data": data}) for name, kind, data in FILES]
    splits = [[FORM[:at], FORM[at:]] for at in range(len(FORM))] + [[bytes([byte]) for byte in FORM]]
    for pieces in splits:
        fields = []
        assert as_records(opened(pieces, len(FORM), fields=fields)) == expected
        assert fields == [("before", "1"), ("after", "ü")]


@given(
    st.lists(st.lists(st.sampled_from([b"\r", b"\n", b"-", b"\r\n--", BOUNDARY[:-1].encode(), b"\0"])), max_size=4),
    st.integers(1, 90),
)
def test_content_that_resembles_the_boundary_is_kept(files, step):
    files = [b"".join(tokens) for tokens in files]
    sent = form(*(part("f", data, "n") for data in files))
    assert [file.read() for file in opened(sent[at : at + step] for at in range(0, len(sent), step))] == files


def test_a_form_cut_at_any_byte_is_refused():
    for cut in range(len(FORM)):
        for length in [len(FORM), None][: 1 if cut >= len(FORM) - 2 else 2]:  # The last line break is optional.
            with pytest.raises(UploadError, match="cut short") as caught:
                contents(opened([FORM[:cut]], length))
            assert caught.value.status == 400


def test_a_failure_that_is_swallowed_comes_back():
    files = opened([part("f", b"x" * 100, "a")])
    file = next(files)
    for attempt in (file.read, file.read, lambda: next(files)):
        with pytest.raises(UploadError, match="no closing boundary"):
            attempt()


def test_a_file_that_has_gone_by_does_not_read_as_empty():
    first, *_ = opened([FORM])
    with pytest.raises(ValueError, match="read each file before"):
        first.read()


def test_files_may_be_left_unread_or_closed():
    files = opened([FORM])
    with next(files) as first:
        assert first.read(3) == NEAR_BOUNDARY[:3]
    next(files)
    assert contents(files) == FILES[2:]


def test_a_file_is_an_ordinary_stream():
    file = next(opened([b"one\ntw", b"o\nthree\nfour"], content_type="text/plain"))
    assert file.readline() == b"one\n"
    assert file.readinto(space := bytearray(4)) == 4 and space == b"two\n"
    assert list(io.TextIOWrapper(file)) == ["three\n", "four"]


@pytest.mark.parametrize(
    ("disposition", "filename"),
    [
        ('filename="../../etc/passwd"', "../../etc/passwd"),
        ('filename="C:\\dir\\a.txt"', "C:\\dir\\a.txt"),
        ('filename="a;b=c %22q%22.txt"', 'a;b=c "q".txt'),
        ('filename="a\\"b"', 'a"b'),
        ('filename=" <a> "', " <a> "),
        ("FILENAME=plain.txt", "plain.txt"),
        ("filename*=UTF-8''%E2%82%AC.txt", "€.txt"),
        ("filename*=UTF-8''%E2%82%AC.txt; filename=\"euro.txt\"", "€.txt"),
        ('filename=""', ""),
        ('filename = "dir\\"', "dir\\"),
        ('x="; filename=no"; filename=yes ;;', "yes"),
        ("filename*0=a; filename*1=b", "ab"),
        pytest.param(f'filename="{";" * 4000}"', ";" * 4000, id="semicolons"),
    ],
)
def test_file_names(disposition, filename):
    sent = f"--{BOUNDARY}\r\ncontent-disposition: form-data; name=f; {disposition}\r\n\r\ndata\r\n".encode()
    assert [(file.field, file.filename, file.read()) for file in opened([form(sent)])] == [("f", filename, b"data")]


def test_a_header_of_quoted_semicolons_is_read_in_one_pass():
    name = ";" * 3_000_000  # A pass for each semicolon would take hours.
    headers = [(b"Content-Disposition", f'attachment; filename="{name}"'.encode())]
    assert next(uploaded_files(Body(Pieces([b"x"]), 1), headers, print)).filename == name


def with_headers(headers):
    return form(b"--%b\r\n%b\r\n\r\nx\r\n" % (BOUNDARY.encode(), headers))


@pytest.mark.parametrize(
    ("sent", "says"),
    [
        (b"just text", "no closing boundary"),
        (b"--other\r\n", "malformed"),
        (with_headers(b"no colon"), "malformed"),
        (with_headers(b"Content-Disposition: form-data; name=a" + b";b=c" * 99), "more than 32 options"),
        (with_headers(b"X: " + b"y" * 100_000), "header size"),
        (with_headers(b"Content-Type: a/b"), "no Content-Disposition"),
        (with_headers(b'Content-Disposition: form-data; name=f; filename="\xff"'), "cannot be read"),
        (with_headers(b"Content-Disposition: form-data; filename=a\r\nContent-Transfer-Encoding: base64"), "base64"),
        (form(part("note", b"\xff")), "'note' is not utf-8"),
    ],
    ids=range(9),
)
def test_malformed_forms(sent, says):
    with pytest.raises(UploadError, match=says) as caught:
        contents(opened([sent]))
    assert caught.value.status == 400


@pytest.mark.parametrize("options", ["", "; boundary=" + "x" * 1000, "; boundary=€"], ids=range(3))
def test_bad_boundaries(options):
    with pytest.raises(UploadError, match="boundary"):
        opened([CLOSING], content_type="multipart/form-data" + options)


def test_a_body_longer_than_it_said_is_refused():
    with pytest.raises(UploadError, match="longer than its Content-Length"):
        Body(Pieces([b"abc"]), 2).read()


def test_fields_are_bounded_together():
    fields = []
    assert not contents(opened([form(*[part("f", b"1234")] * 32)], limits=Limits(field_size=4), fields=fields))
    assert len(fields) == 32
    with pytest.raises(UploadError, match="128 bytes in all"):
        contents(opened([form(*[part("f", b"1234")] * 33)], limits=Limits(field_size=4)))


def test_a_field_may_state_its_charset():
    fields = []
    contents(opened([form(part("f", b"\xe9", None, "text/plain; charset=ISO-8859-1"))], fields=fields))
    assert fields == [("f", "é")]


@pytest.mark.parametrize(("extra", "count"), [(0, 1), (1, 65), (PART_SIZE, 65), (PART_SIZE + 1, 66)])
def test_large_files_become_parts_and_come_back(extra, count):
    data = random.Random(extra).randbytes(LARGEST_WHOLE_FILE + extra)
    records = records_for(data)
    decoded = list(map(tfrfs.decode, records))
    assert len(records) == count
    if extra:
        assert not any("data" in features for features in decoded)
        assert [(f["part"][0], f["last_part"][0]) for f in decoded] == [(n, n == count - 1) for n in range(count)]
    shard = framed([*records, *records_for(b"next", "small")])
    assert contents(stored_files(io.BytesIO(shard))) == [("big", "a/b", data), ("small", "a/b", b"next")]
    assert [file.filename for file in stored_files(io.BytesIO(shard))] == ["big", "small"]


def test_packed_files_have_no_content_type():
    shard = framed([tfrfs.encode({"filename": "a", "data": b"packed"})])
    assert contents(stored_files(io.BytesIO(shard))) == [("a", "", b"packed")]


def test_parts_that_are_lost_or_mixed_are_noticed():
    ours, theirs = (records_for(fill * (LARGEST_WHOLE_FILE + 1)) for fill in (b"a", b"b"))
    for records, says in [
        (ours[1:], "part 0 of 'big' is missing"),
        (ours[:3] + ours[4:], "record 3: part 3 of 'big' is missing"),
        (ours[:-1], "part 64 of 'big' is missing"),
        (ours[:2] + records_for(b"whole"), "part 2 of 'big' is missing"),
        (ours[:5] + theirs[5:], "part 5 belongs to another file"),
        ([tfrfs.encode({"data": 1})], "feature 'data': not a stored file"),
        ([b"\xff"], "record 0: not an Example"),
    ]:
        with pytest.raises(tfrfs.ExampleError, match=says):
            contents(stored_files(io.BytesIO(framed(records))))


def test_threads_that_share_a_sharded_writer_keep_their_parts_together(tmp_path):
    sent = [("same", "", fill * (LARGEST_WHOLE_FILE + PART_SIZE)) for fill in (b"a", b"b", b"c")]
    with tfrfs.ShardedWriter(tmp_path / "{shard:02d}.gz", max_records=10) as writer, ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda file: write_file(writer, FileStream(iter(file[2:]), *file[:2])), sent))
    assert sorted(contents(stored_files(tmp_path))) == sent
    with tfrfs.Reader(tmp_path) as reader:
        assert contents(stored_files(reader[65:130]))[0] in sent


@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
def test_shard_pieces_are_lazy_and_never_look_whole_after_a_failure(compression, tmp_path):
    records = make_records(150, 50_000, 60_000)
    assert parsed(b"".join(shard_pieces(records, compression))) == records
    with tfrfs.Reader(write(tmp_path / "a.gz", records)) as reader:
        assert parsed(b"".join(shard_pieces(reader[3:90:2], compression))) == records[3:90:2]

    sent = []
    with pytest.raises(TypeError):
        sent.extend(shard_pieces([*records * 3, "text"], compression))
    with pytest.raises(tfrfs.CorruptError):
        list(tfrfs.read(io.BytesIO(b"".join(sent))))


def test_it_needs_no_flask_and_the_edge_names_its_extra():
    result = run_python("import sys; sys.modules.update(flask=None, werkzeug=None); import tfrfs.uploads, tfrfs.flask")
    assert "flask is missing: install the extra tfrfs[flask]" in result.stderr
