import gzip

import pytest

import tfrfs
from tests.reference import assert_member_rules, framed, make_records, noise, write
from tests.storage.gcs_stub import gcs_stub

URL = "gs://bkt/a.gz"


@pytest.fixture
def stub():
    with gcs_stub() as server:
        yield server


def overtake(stub, when, records, mode="w"):
    """Have a rival write the shard just before the first request that fits `when`."""

    def before(*request):
        if when(*request):
            stub.before = lambda *request: None
            write(URL, records, mode, **stub.kw)

    stub.before = before


def test_an_upload_goes_on_from_what_the_server_kept(stub):
    stub.stingy = [True, False, True, True]
    write("gs://bkt/a", noise(18, 1 << 20), **stub.kw)
    assert stub.objects["a"]["data"] == framed(noise(18, 1 << 20))
    assert not stub.sessions


def test_an_abort_cancels_the_session(stub):
    with pytest.raises(ZeroDivisionError), tfrfs.Writer("gs://bkt/a", **stub.kw) as writer:
        writer.write_many(noise(18, 1 << 20))
        assert stub.sessions
        raise ZeroDivisionError
    assert (stub.objects, stub.sessions) == ({}, {})


def test_bytes_changed_on_the_way_are_not_published(stub):
    stub.tamper = lambda byte: b"\xee"
    with pytest.raises(OSError, match="400"):
        write(URL, [b"a"], **stub.kw)
    assert (stub.objects, stub.sessions) == ({}, {})


def test_mode_x_is_decided_by_the_server(stub):
    overtake(stub, lambda method, name, compose: method == "PUT", [b"rival"])
    with pytest.raises(FileExistsError):
        write(URL, [b"mine"], "x", **stub.kw)
    assert tfrfs.info(URL, **stub.kw)[0].indexed and list(tfrfs.Reader(URL, **stub.kw)) == [b"rival"]


@pytest.mark.parametrize("edit", ["append", "remove"])
def test_a_rival_just_before_the_compose_wins(stub, edit):
    write(URL, [b"a", b"b"], **stub.kw)
    overtake(stub, lambda method, name, compose: compose, [b"rival"], "a")
    with pytest.raises(tfrfs.ConflictError):
        write(URL, [b"mine"], "a", **stub.kw) if edit == "append" else tfrfs.remove(URL, [0], **stub.kw)
    assert list(tfrfs.Reader(URL, **stub.kw)) == [b"a", b"b", b"rival"]
    assert sorted(stub.objects) == [".tfrfs/a.gz.idx", "a.gz"]


def test_a_plain_overwrite_goes_on_after_a_rival(stub):
    source = write("gs://bkt/b.gz", [b"mine"], **stub.kw)
    overtake(stub, lambda method, name, compose: compose, [b"rival"])
    tfrfs.concat(source, URL, **stub.kw)
    assert list(tfrfs.Reader(URL, **stub.kw)) == [b"mine"]


def test_appending_and_joining_past_32_sources_move_no_shard_data(stub):
    groups = [noise(2, 100_000, seed) for seed in range(70)]
    urls = [write(f"gs://bkt/p{number}.gz", group, **stub.kw) for number, group in enumerate(groups)]
    stub.traffic = 0
    tfrfs.concat(urls, URL, **stub.kw)
    write(URL, [b"more"], "a", **stub.kw)
    assert stub.traffic < 400_000
    assert list(tfrfs.Reader(URL, **stub.kw)) == [record for group in groups for record in group] + [b"more"]
    assert_member_rules(stub.objects["a.gz"]["data"])
    assert len(stub.objects) == 2 * 71


def test_reads_are_pinned_to_a_generation(stub):
    reader = tfrfs.Reader(write("gs://bkt/a", noise(99, 99), **stub.kw), **stub.kw)
    assert reader[0] == noise(1, 99)[0]
    write("gs://bkt/a", noise(99, 99, seed=1), **stub.kw)
    with pytest.raises(tfrfs.ConflictError):
        reader[50]


def test_an_object_with_content_encoding_is_read_as_stored(stub):
    records = make_records(500)
    stub.objects["a"] = {"data": gzip.compress(framed(records)), "generation": "7", "contentEncoding": "gzip"}
    assert list(tfrfs.read("gs://bkt/a", **stub.kw)) == list(tfrfs.Reader("gs://bkt/a", **stub.kw)) == records
