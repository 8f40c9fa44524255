"""What S3 and GCS must do alike, on the strict stubs: listings, retries, lost replies, labels and moves."""

import itertools
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tfrfs
from tests.reference import framed, noise, write
from tests.storage import gcs_stub, s3_stub
from tests.storage.stub_server import Reply, certificates
from tfrfs.storage import gcs, retry
from tfrfs.storage.base import Traits
from tfrfs.storage.resolve import Resolver

MIB = 1 << 20
SIZES = pytest.mark.parametrize("size", [3000, 9 * MIB], ids=["small", "large"])
PUBLISHING = {"PutObject", "CompleteMultipartUpload", "resume", "compose", "rewrite"}
STUBS = {"s3": s3_stub.s3_stub, "gs": gcs_stub.gcs_stub}


@pytest.fixture(params=STUBS)
def stub(request, monkeypatch):
    monkeypatch.setattr(retry, "sleep", lambda seconds: server.waits.append(seconds))
    monkeypatch.setattr(gcs, "_GOOGLE", "127.0.0.1")
    with STUBS[request.param]() as server:
        server.root, server.waits = f"{request.param}://bkt", []
        server.at = lambda name: Resolver(server.options).locate(f"{server.root}/{name}")
        server.busy = s3_stub.error("SlowDown") if request.param == "s3" else gcs_stub.error(503)
        server.denied = s3_stub.error("AccessDenied") if request.param == "s3" else gcs_stub.error(403)
        yield server


def once(fault, when=lambda request: True):
    faults = iter([fault])
    return lambda request: next(faults, None) if when(request) else None


def test_a_listing_costs_one_request_a_page_and_agrees_with_stat(stub):
    names = ["d/a", "d/b c+é", "d/e/f", "d/empty", "d/z"]
    for name in [*names, "d/", "d/e/", "d2/x"]:
        stub.put(name, b"" if name.endswith(("/", "empty")) else name.encode())
    store, stub.page_size = stub.at("d").store, 4
    found = store.files_under("bkt/d")
    assert len(stub.actions()) == 2
    assert store.files_under("bkt/missing") == {} and len(stub.actions()) == 1
    assert {path: info[:2] for path, info in found.items()} == {f"bkt/{n}": stub.at(n).find()[:2] for n in names}
    assert store.files_under("bkt/d/") == found and len(store.files_under("bkt")) == 6
    assert [store.is_folder(f"bkt{name}") for name in ("", "/d", "/d/e/", "/d/a", "/x")] == [True] * 3 + [False] * 2


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("d/t*", "d/t-1 d/t-2 d/to/"),
        ("d/t-[!1]", "d/t-2"),
        ("d/?", "d/u"),
        ("d*/t-1", "d/t-1 d[1]/t-1"),
        ("d[[]1]/*", "d[1]/t-1"),
        ("*/to/*", "d/to/t-3"),
        ("d/**/t-*", "d/t-1 d/t-2 d/to/t-3"),
        ("d/**", "d/t-1 d/t-2 d/to/ d/to/t-3 d/u"),
        ("d/*/", "d/to/"),
        ("d/u", "d/u"),
        ("x/*", ""),
    ],
)
def test_glob(stub, pattern, expected):
    for name in ("d/", "d/t-1", "d/t-2", "d/to/t-3", "d/u", "d[1]/t-1"):
        stub.put(name, b"")
    assert sorted(stub.at("d").store.glob(f"bkt/{pattern}")) == [f"bkt/{name}" for name in expected.split()]


@pytest.mark.parametrize("src", ["data", "data/", "data/*", "d*"])
def test_a_folder_marker_is_a_folder(stub, src):
    write(f"{stub.root}/data/a", [b"a"], **stub.kw)
    stub.put("data/", b"")
    stub.put("data/sub/", b"")
    assert [(shard.url, shard.records) for shard in tfrfs.info(f"{stub.root}/{src}", **stub.kw)] == [
        (f"{stub.root}/data/a", 1)
    ]


def test_a_refused_listing_is_a_permission_error(stub):
    store, stub.fault = stub.at("d").store, lambda request: stub.denied
    for attempt, name in [(store.files_under, "bkt/d"), (store.glob, "bkt/d/t*"), (store.is_folder, "bkt/d")]:
        with pytest.raises(PermissionError, match="bkt/d"):
            attempt(name)
    assert stub.waits == []


@pytest.mark.parametrize("fault", ["short", "long", "cut", Reply(200), Reply(200, {}, b"<html>Sign in</html>")])
def test_a_broken_listing_is_never_a_shorter_one(stub, fault):
    for name in "abcdef":
        stub.put(f"d/{name}", b"x")
    store, stub.fault = stub.at("d").store, once(fault)
    assert len(store.files_under("bkt/d")) == 6
    stub.fault = lambda request: fault
    with pytest.raises(OSError, match="bkt/d"):
        store.files_under("bkt/d")


@pytest.mark.parametrize("fault", ["short", "long", "cut", "shifted", "unranged"])
def test_a_read_gives_the_bytes_asked_for_or_fails(stub, fault):
    stub.put("a", data := noise(1, 9000)[0])
    stub.fault = once(fault)
    source = stub.at("a").open()
    assert (source.size, source.head) == (9000, data[:1024])
    stub.fault = once(fault)
    assert source.read(2000, 3000) == data[2000:3000]
    stub.fault = lambda request: fault
    for attempt in (lambda: source.read(2000, 3000), stub.at("a").find):
        with pytest.raises(OSError, match="bkt/a"):
            attempt()


def test_each_try_is_one_request_and_waits_as_the_server_asks(stub):
    stub.put("d/a", b"x")
    location = stub.at("d/a")
    store, source = location.store, location.open()
    stub.fault = lambda request: Reply(stub.busy.status, {"Retry-After": "25"}, stub.busy.body)
    attempts = [
        *(location.find, lambda: source.read(0, 1), lambda: store.remove(location)),
        *(lambda: store.files_under("bkt/d"), lambda: store.glob("bkt/d/*"), lambda: store.is_folder("bkt/d")),
    ]
    for attempt in attempts:
        stub.actions(), stub.waits.clear()
        with pytest.raises(ConnectionError, match=r"503.*bkt/d"):
            attempt()
        assert (len(stub.actions()), stub.waits) == (3, [25, 25])


def test_a_wrong_address_fails_fast_and_an_outage_does_not(stub):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        options = stub.options | {"endpoint_url": f"http://127.0.0.1:{unused.getsockname()[1]}"}
        with pytest.raises(retry.UnreachableError, match="bkt/a"):
            tfrfs.Reader(f"{stub.root}/a", storage_options=options)
    assert len(stub.waits) == 2
    stub.fault = lambda request: Reply(404, {"Connection": "close"})
    assert stub.at("a").find() is None
    stub.shutdown(), stub.server_close(), stub.waits.clear()
    with pytest.raises(retry.TransientError):
        stub.at("a").find()
    assert sum(stub.waits) > 50


@pytest.mark.parametrize("scheme", STUBS)
def test_a_bad_certificate_fails_at_once(scheme, waits):
    with certificates() as (context, _), STUBS[scheme](context) as server, pytest.raises(OSError, match="CERTIFICATE"):
        tfrfs.Reader(f"{scheme}://bkt/a", **server.kw)
    assert waits == []


@SIZES
@pytest.mark.parametrize("expect", ["absent", "edit"])
def test_an_outcome_that_cannot_be_learnt_is_called_unknown(stub, size, expect):
    if expect == "edit":
        stub.put("a", b"old")
    lost = []

    def lose_it_and_go_down(request):
        if lost:
            return stub.busy
        if request.action in PUBLISHING and not request.headers.get("Content-Range", "").endswith("*"):
            lost.append(request)
            return "lose"

    expect, stub.fault = stub.at("a").find() or "absent", lose_it_and_go_down
    with pytest.raises(OSError, match=r"unknown whether the write was applied.*bkt/a"):
        stub.at("a").put([bytes(size)], expect)
    assert stub.contents()["a"] == bytes(size)


def test_an_edit_buried_under_many_others_is_not_called_a_conflict(stub):
    stub.at("a").put([b"old"], "absent")

    def lose_it_and_let_others_edit(request):
        if request.action not in ("PutObject", "compose") or request.name != "a":
            return None
        stub.fault = None
        stub.respond(request)
        for number in range(33):
            stub.at("a").put([b"%d" % number], stub.at("a").find())
        return stub.busy

    stub.fault = lose_it_and_let_others_edit
    with pytest.raises(OSError, match="unknown whether"):
        stub.at("a").put([b"mine"], stub.at("a").find(), Traits(copies=True))


@SIZES
@pytest.mark.parametrize("copies", [False, True])
def test_a_label_comes_back_with_the_stat_and_is_not_inherited(stub, size, copies):
    stub.at("a").put([bytes(size)], "absent", Traits(label="v1:abc", copies=copies))
    stub.actions()
    found = stub.at("a").find()
    assert (found.label, found.head, len(stub.actions())) == ("v1:abc", bytes(1024), 1)
    stub.at("a").put([b"edited"], found)
    assert stub.at("a").find().label is None


def staged_for(stub, data):
    staged = stub.at("d/a").temporary("0" * 32)
    staged.put([data], "absent", Traits(label="staged"))
    return staged


@pytest.mark.parametrize("size", [0, 3000, 9 * MIB])
@pytest.mark.parametrize("expect", ["absent", "anything", "edit"])
def test_a_move(stub, size, expect):
    if expect != "absent":
        stub.put("d/a", b"old")
    staged = staged_for(stub, data := noise(1, size)[0])
    expect = stub.at("d/a").find() if expect == "edit" else expect
    stub.actions()
    stub.traffic = 0
    version = staged.store.move(staged, staged.at("bkt/d/a"), expect)
    assert len(stub.actions()) <= (7 if size > MIB else 4) and stub.traffic < 20_000
    assert stub.contents() == {"d/a": data}
    assert (stub.at("d/a").find().version, stub.at("d/a").find().label) == (version, "staged")


@SIZES
def test_a_move_that_is_refused_keeps_both_files(stub, size):
    stub.put("d/a", b"old")
    staged, seen = staged_for(stub, bytes(size)), stub.at("d/a").find()
    stub.put("d/a", b"newer")
    for expect, error in [("absent", FileExistsError), (seen, tfrfs.ConflictError)]:
        with pytest.raises(error):
            staged.store.move(staged, staged.at("bkt/d/a"), expect)
    assert sorted(stub.contents().values()) == [bytes(size), b"newer"] and not getattr(stub, "uploads", None)


@SIZES
@pytest.mark.parametrize("expect", ["absent", "anything"])
def test_a_move_that_died_before_its_delete_is_finished_and_undoes_no_edit(stub, size, expect):
    staged = staged_for(stub, bytes(size))
    stub.fault = lambda request: stub.denied if request.method == "DELETE" else None
    with pytest.raises(PermissionError):
        staged.store.move(staged, staged.at("bkt/d/a"), expect)
    stub.fault = None
    stub.at("d/a").put([b"edited"], stub.at("d/a").find())
    again = stub.at(staged.path.removeprefix("bkt/"))
    assert again.store.move(again, again.at("bkt/d/a"), expect) is None
    assert stub.contents() == {"d/a": b"edited"} and not getattr(stub, "uploads", None)
    with pytest.raises(FileNotFoundError):
        again.store.move(again, again.at("bkt/d/a"), expect)


@SIZES
def test_two_processes_make_the_same_move(stub, size):
    name, both = staged_for(stub, bytes(size)).path.removeprefix("bkt/"), threading.Barrier(2, timeout=30)
    arrivals = itertools.count()

    def publish_together(request):
        if request.action in PUBLISHING and next(arrivals) < 2:
            both.wait()

    def move(_):
        return (staged := stub.at(name)).store.move(staged, staged.at("bkt/d/a"), "absent")

    stub.fault = publish_together
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(move, range(2))) == [stub.at("d/a").find().version] * 2
    assert stub.contents() == {"d/a": bytes(size)} and not getattr(stub, "uploads", None)


def test_bytes_changed_while_the_server_joins_them_replace_nothing(stub):
    url = write(f"{stub.root}/a", records := noise(6, MIB), **stub.kw)
    damage = (lambda data: data[:-1]) if url.startswith("s3") else (lambda byte: b"\xee")

    def damage_copies(request):
        stub.tamper = damage if request.action in ("UploadPartCopy", "compose") else bytes

    stub.fault = damage_copies
    with pytest.raises(OSError, match="bkt/a"):
        tfrfs.concat([url, url], url, **stub.kw)
    assert stub.contents()["a"] == framed(records)
