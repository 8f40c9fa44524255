"""S3's own rules, on the strict stub: policies, attributes, versions, credentials, and what its compatibles lack."""

import base64
import hashlib
import multiprocessing
import time

import pytest
import s3fs
from botocore.exceptions import CredentialRetrievalError

import tfrfs
from tests.reference import framed, noise, write
from tests.storage.credentials import refreshing_session
from tests.storage.s3_stub import error, s3_stub
from tests.storage.stub_server import Reply
from tfrfs.storage import s3, s3_upload
from tfrfs.storage.base import Traits
from tfrfs.storage.resolve import Resolver
from tfrfs.storage.write_ids import WriteId

MIB = 1 << 20
URL = "s3://bkt/data/a"
SMALL, LARGE = noise(3, 1000), noise(6, MIB)
SIZES = pytest.mark.parametrize("records", [SMALL, LARGE], ids=["small", "multipart"])
KMS = {"x-amz-server-side-encryption": "aws:kms", "x-amz-server-side-encryption-aws-kms-key-id": "key-1"}
ATTRIBUTES = {
    **KMS,
    "content-type": "application/x-tfrecord",
    "cache-control": "max-age=9",
    "x-amz-meta-owner": "ann",
    "x-amz-storage-class": "STANDARD_IA",
}


@pytest.fixture
def stub():
    with s3_stub() as server:
        yield server


def options(stub, **more):
    return {"storage_options": stub.options | more}


def locate(stub, url=URL, **more):
    return Resolver(stub.options | more).locate(url)


def test_a_small_edit_is_one_conditional_put(stub):
    write(URL, SMALL, **stub.kw)
    etag, stub.log = stub.objects["data/a"].etag, []
    write(URL, [b"more"], "a", **stub.kw)
    writes = [one for one in stub.log if one.name == "data/a" and one.method != "GET"]
    assert [(one.action, one.headers["If-Match"]) for one in writes] == [("PutObject", etag)]


def test_a_server_that_ignores_the_precondition_of_a_completion(stub):
    stub.checks_completions = False
    stub.put("data/a", b"old")
    with pytest.raises(tfrfs.ConflictError), locate(stub).staging(locate(stub).find()) as stage:
        stage.write(bytes(6 * MIB))
        stage.finish()
        stub.put("data/a", b"concurrent")
    assert (stub.contents(), stub.uploads) == ({"data/a": b"concurrent"}, {})


def test_a_server_that_ignores_the_precondition_of_a_copy(stub):
    stub.checks_copies = False
    stub.put("b", bytes(6 * MIB))
    source = locate(stub, "s3://bkt/b").open()
    stub.put("b", b"x" * 6 * MIB)
    with pytest.raises(tfrfs.ConflictError, match="bkt/b"), locate(stub).staging() as stage:
        stage.copy(source, 0, source.size)
    assert (list(stub.objects), stub.uploads) == (["b"], {})


@pytest.mark.parametrize("gives_checksums", [True, False])
def test_a_part_that_was_stored_short_replaces_nothing(stub, gives_checksums):
    write(URL, SMALL, **stub.kw)
    stub.gives_checksums, stub.checks_completions, stub.tamper = gives_checksums, False, lambda data: data[:-1]
    with pytest.raises(OSError, match=r"part 1.*data/a"):
        write(URL, LARGE, **stub.kw)
    assert list(tfrfs.Reader(URL, **stub.kw)) == SMALL and not stub.uploads


@SIZES
@pytest.mark.parametrize("gives_checksums", [True, False])
def test_an_object_that_was_stored_short_is_never_a_success(stub, records, gives_checksums):
    stub.gives_checksums, stub.checks_completions = gives_checksums, False
    stub.tamper = lambda data: data if len(data) == 5 * MIB else data[:-1]
    stub.allows = lambda permission, name: permission != "ListMultipartUploadParts"
    with pytest.raises(OSError, match="other bytes than were sent"):
        write(URL, records, **stub.kw)


def test_a_confirmed_upload_costs_no_further_request(stub):
    locate(stub).put([bytes(6 * MIB)])
    assert stub.actions() == ["CreateMultipartUpload", "UploadPart", "UploadPart", "CompleteMultipartUpload"]


def test_a_completion_that_met_a_409_is_a_conflict(stub):
    def drop_the_upload(request):
        if request.action == "CompleteMultipartUpload" and stub.uploads:
            stub.uploads.clear()
            return error("ConditionalRequestConflict")

    stub.fault = drop_the_upload
    with pytest.raises(tfrfs.ConflictError, match="cancelled"):
        write(URL, LARGE, "x", **stub.kw)
    assert stub.objects == {}


def test_an_upload_whose_creation_reply_was_lost_is_aborted_and_no_other(stub):
    other = locate(stub).store.stage(locate(stub), "anything", Traits())
    other.write(bytes(5 * MIB))
    other.finish()
    faults = iter(["lose", "short"])
    stub.fault = lambda request: next(faults, None) if request.action == "CreateMultipartUpload" else None
    write(URL, LARGE, **stub.kw)
    assert len(stub.uploads) == 1
    other.publish()
    assert stub.contents()["data/a"] == bytes(5 * MIB)


def test_only_the_uploads_of_failed_writes_are_aborted(stub):
    shard, running = locate(stub), WriteId.new()
    stages = []
    for location in (shard.temporary("0" * 32), shard.temporary(running), shard.beside("theirs"), shard):
        stages.append(stage := shard.store.stage(location, "anything", Traits()))
        stage.write(bytes(5 * MIB))
        stage.finish()
    stub.fault = lambda request: error("SlowDown")
    with pytest.raises(ConnectionError):
        stages[-1].abort()
    stub.fault, stub.page_size = None, 1
    assert shard.store.abort_uploads(shard.at("bkt/elsewhere")) == []
    assert shard.store.abort_uploads(shard.beside()) == [URL, stages[0].location.url]
    assert [f"bkt/{upload.name}" for upload in stub.uploads.values()] == [one.location.path for one in stages[1:3]]


def test_an_object_under_a_customer_key_can_be_overwritten_without_it(stub):
    stub.put("data/a", b"old", {"x-amz-server-side-encryption-customer-key-md5": "unknown"})
    locate(stub).put([b"new"])
    assert stub.contents() == {"data/a": b"new"}


def test_the_users_own_calls_keep_their_retries(stub):
    fs = s3fs.S3FileSystem(**stub.options, config_kwargs={"retries": {"mode": "standard", "total_max_attempts": 2}})
    write("bkt/a", SMALL, filesystem=fs)
    stub.fault, stub.log = lambda request: error("InternalError", headers={"Retry-After": "100"}), []
    with pytest.raises(OSError):
        tfrfs.Reader("bkt/a", filesystem=fs)
    assert len(stub.actions()) == 1
    with pytest.raises(OSError):
        fs.call_s3("get_object", Bucket="bkt", Key="a")
    assert len(stub.actions()) == 2


def test_a_redirect_to_the_buckets_region_is_followed(stub):
    moved = Reply(301, {"x-amz-bucket-region": "eu-west-1"}, b"<Error><Code>PermanentRedirect</Code></Error>")
    stub.fault = lambda request: None if "eu-west-1" in request.headers["Authorization"] else moved
    locate(stub).put([b"data"], "absent")
    assert stub.contents() == {"data/a": b"data"}


def expire(stub, token="stale"):
    stub.fault = lambda request: error("ExpiredToken") if request.headers["X-Amz-Security-Token"] == token else None


def test_an_expired_token_is_refreshed_though_that_fails_at_first(stub):
    down = CredentialRetrievalError(provider="container-role", error_msg="timed out")
    session = refreshing_session(iter([down] * 5 + ["fresh"]))
    expire(stub)
    write(URL, SMALL, storage_options={"endpoint_url": stub.url, "session": session})
    assert stub.contents()["data/a"] == framed(SMALL)


def test_credentials_that_were_renewed_outside_are_read_again(stub, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "stale")
    location = Resolver({"endpoint_url": stub.url}).locate(URL)
    location.put([b"first"])
    expire(stub)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "fresh")
    assert location.get() == b"first"


@pytest.mark.parametrize("given", [{"key": "test", "secret": "hunter2", "token": "hunter3"}, {}], ids=len)
def test_static_credentials_that_expired_fail_at_once(stub, monkeypatch, waits, caplog, given):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hunter3")
    expire(stub, "hunter3")
    with pytest.raises(PermissionError, match=r"ExpiredToken.*data/a") as caught:
        Resolver({"endpoint_url": stub.url, **given}).locate(URL).get()
    assert waits == [] and "hunter" not in f"{caught.value} {caplog.text}"


def test_botocores_own_errors_are_os_errors(stub, monkeypatch):
    with pytest.raises(OSError, match="Unsupported checksum"):
        write(URL, SMALL, **options(stub, s3_additional_kwargs={"ChecksumAlgorithm": "NONE"}))
    with pytest.raises(OSError, match="Invalid bucket name"):
        tfrfs.Reader("s3://no such/a", **stub.kw)
    stub.put("data/a", b"data", {"x-amz-checksum-crc32": "AAAAAA=="})
    with pytest.raises(OSError, match="FlexibleChecksumError"):
        locate(stub).get()
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"):
        monkeypatch.setenv(name, "/dev/null")
    with pytest.raises(PermissionError, match=r"NoCredentials.*data/a"):
        tfrfs.Reader(URL, storage_options={"endpoint_url": stub.url})


def _read_in_child(reader, results):
    results.put(reader[1])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_whose_options_hold_a_session(stub):
    kw = {"storage_options": {"endpoint_url": stub.url, "session": refreshing_session(iter([]))}}
    reader, context = tfrfs.Reader(write(URL, SMALL, **kw), **kw), multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=_read_in_child, args=(reader, results))
    child.start()
    assert results.get(timeout=30) == SMALL[1]
    child.join()


@SIZES
@pytest.mark.parametrize("edit", ["append", "remove"])
def test_an_edit_keeps_the_attributes(stub, records, edit):
    stub.put("data/a", framed(records), ATTRIBUTES, tags := {"team": "a b&c", "pii": ""})
    write(URL, [b"more"], "a", **stub.kw) if edit == "append" else tfrfs.remove(URL, [-1], **stub.kw)
    found = stub.objects["data/a"]
    assert found.data != framed(records) and found.headers.items() >= ATTRIBUTES.items() and found.tags == tags


def test_the_users_options_outrank_what_an_edit_would_keep(stub):
    stub.put("data/a", framed(SMALL), ATTRIBUTES, {"team": "a"})
    chosen = {"ServerSideEncryption": "AES256", "StorageClass": "STANDARD", "Tagging": "b=c", "Metadata": {"Run": "2"}}
    write(URL, [b"more"], "a", **options(stub, s3_additional_kwargs=chosen))
    found = stub.objects["data/a"]
    del found.headers["x-amz-meta-tfrfs-write"]
    assert found.tags == {"b": "c"} and found.headers == {
        **{key: value for key, value in ATTRIBUTES.items() if key not in KMS},
        "x-amz-server-side-encryption": "AES256",
        "x-amz-storage-class": "STANDARD",
        "x-amz-meta-run": "2",
    }


def test_write_ids_make_room_for_the_users_metadata(stub):
    stub.put("data/a", b"", {"x-amz-meta-notes": "n" * 1950})
    for number in range(9):
        locate(stub).put([b"%d" % number], locate(stub).find())
    assert stub.objects["data/a"].headers["x-amz-meta-notes"] == "n" * 1950


def test_a_file_gets_the_key_of_its_model_at_no_request_if_that_was_just_seen(stub):
    stub.put("data/a", b"old", ATTRIBUTES)
    shard = locate(stub)
    shard.beside("unseen").put([b"x"], "absent", Traits(like=shard))
    shard.put([b"new"], shard.find())
    missing = shard.beside("missing")
    assert missing.find() is None and stub.actions()
    shard.beside("seen").put([b"x"], "absent", Traits(like=shard))
    shard.beside("plain").put([b"x"], "absent", Traits(like=missing))
    assert stub.actions() == ["PutObject"] * 2
    for name, expected in [("unseen", KMS), ("seen", KMS), ("plain", {})]:
        assert dict(stub.objects[f"data/{name}"].headers.items() & ATTRIBUTES.items()) == expected


@pytest.mark.parametrize("size", [10, 6 * MIB])
def test_class_and_lock_come_with_the_move_and_no_staged_version_stays(stub, size):
    stub.is_versioned = True
    stub.put("data/a", b"old", {"content-type": "a/b", **KMS}, {"team": "a"})
    target = locate(stub, s3_additional_kwargs={"StorageClass": "GLACIER", "ObjectLockLegalHoldStatus": "ON"})
    staged = target.temporary("0" * 32)
    staged.put([bytes(size)], "absent", Traits(like=target))
    cold = {"x-amz-storage-class": "GLACIER", "x-amz-object-lock-legal-hold": "ON"}
    headers = stub.objects[staged.path.removeprefix("bkt/")].headers
    assert headers.items() >= KMS.items() and not headers.keys() & cold.keys()
    target.store.move(staged, target, target.find())
    found = stub.objects["data/a"]
    assert found.headers.items() >= (cold | KMS | {"content-type": "a/b"}).items() and found.tags == {"team": "a"}
    assert {name for name, _ in stub.versions} == {"data/a"}


def test_a_staged_file_goes_without_the_right_to_delete_versions(stub):
    stub.is_versioned, stub.allows = True, lambda permission, name: permission != "DeleteObjectVersion"
    (staged := locate(stub).temporary("0" * 32)).put([b"x"])
    staged.store.remove(staged)
    assert stub.objects == {}


def test_a_version_id_reads_that_version_and_is_no_pattern(stub):
    stub.is_versioned = True
    url = f"{write(URL, LARGE, **stub.kw)}?versionId={stub.objects['data/a'].version}"
    write(URL, SMALL, **stub.kw)
    assert list(tfrfs.read(url, **stub.kw)) == LARGE and tfrfs.Reader(url, **stub.kw)[4] == LARGE[4]
    tfrfs.concat(url, "s3://bkt/restored", **stub.kw)
    assert stub.contents()["restored"] == framed(LARGE)
    with pytest.raises(OSError, match="can only be read"):
        tfrfs.remove(url, [0], **stub.kw)
    for wrong in ("v999", "nonsense"):
        with pytest.raises(FileNotFoundError, match="no such version"):
            tfrfs.Reader(f"{URL}?versionId={wrong}", **stub.kw)
    with pytest.raises(FileNotFoundError, match="version_aware"):
        tfrfs.Reader(url, filesystem=s3fs.S3FileSystem(**stub.options))


@pytest.mark.parametrize("known_by", ["option", "host"])
def test_equal_parts(stub, monkeypatch, known_by):
    stub.wants_equal_parts = True
    if known_by == "host":
        monkeypatch.setattr(s3.S3Store, "host", lambda self: "account.r2.cloudflarestorage.com")
    kw, records = options(stub, fixed_upload_size=known_by == "option", default_block_size=6 * MIB), noise(20, MIB)
    write(URL, records, **kw)
    write(URL, SMALL, "a", **kw)
    tfrfs.remove(URL, [2], **kw)
    tfrfs.concat([write("s3://bkt/b", SMALL, **kw), URL, URL], URL, **kw)
    assert stub.contents()["data/a"] == framed(SMALL + (records[:2] + records[3:] + SMALL) * 2)
    assert set(stub.part_sizes[:-1]) == {6 * MIB} and "UploadPartCopy" in stub.actions()


def test_the_host_is_the_one_that_the_client_uses(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    assert Resolver({"skip_instance_cache": True}).locate(URL).store.host() == "127.0.0.1"


def test_running_out_of_equal_parts_says_what_to_do(stub, monkeypatch):
    monkeypatch.setattr(s3_upload, "MOST_PARTS", 1)
    with pytest.raises(OSError, match="default_block_size"):
        write(URL, LARGE, **options(stub, fixed_upload_size=True, default_block_size=5 * MIB))
    assert (stub.objects, stub.uploads) == ({}, {})


def test_customer_keys_and_requester_pays_reach_every_request(stub):
    stub.requester_pays, key = True, "k" * 32
    kw = options(
        stub, requester_pays=True, s3_additional_kwargs={"SSECustomerAlgorithm": "AES256", "SSECustomerKey": key}
    )
    write(URL, LARGE, **kw)
    write(URL, SMALL, "a", **kw)
    assert list(tfrfs.read("s3://bkt/data", **kw)) == LARGE + SMALL and "UploadPartCopy" in stub.actions()
    assert base64.b64encode(hashlib.md5(key.encode()).digest()).decode() in stub.objects["data/a"].headers.values()


def test_a_slow_copy_outlasts_the_read_timeout(stub, waits):
    write(URL, LARGE, **stub.kw)
    stub.fault = lambda request: time.sleep(3) if request.action == "UploadPartCopy" else None
    write(URL, SMALL, "a", **options(stub, config_kwargs={"read_timeout": 2}))
    assert stub.actions().count("UploadPartCopy") == 1 and stub.contents()["data/a"] == framed(LARGE + SMALL)


def write_set(stub, root="s3://bkt/data"):
    for number in range(2):
        write(f"{root}/t-{number:05d}-of-00002", [b"%d" % number], **stub.kw)


@pytest.mark.parametrize("src", ["data", "data/t-*", "data/t@2"])
def test_a_directory_bucket_lists_only_whole_folders(stub, src):
    write_set(stub, "s3://bkt--x-s3/data")
    assert list(tfrfs.read(f"s3://bkt--x-s3/{src}", **stub.kw)) == [b"0", b"1"]


@pytest.mark.parametrize("src", ["data", "data/", "data/t-*", "data/t@2"])
def test_a_policy_for_one_folder(stub, src):
    stub.allows = lambda permission, name: (name or "").startswith("data/")
    write_set(stub)
    assert list(tfrfs.read(f"s3://bkt/{src}", **stub.kw)) == [b"0", b"1"]


@SIZES
@pytest.mark.parametrize("mode", "xaw")
def test_writing_without_the_right_to_list(stub, records, mode):
    stub.allows = lambda permission, name: permission in ("GetObject", "PutObject", "DeleteObject")
    write(URL, records, mode, **stub.kw)
    write(URL, [b"more"], "a", **stub.kw)
    with pytest.raises(FileExistsError):
        write(URL, records, "x", **stub.kw)
    assert tfrfs.info(URL, **stub.kw)[0].indexed and list(tfrfs.Reader(URL, **stub.kw)) == [*records, b"more"]


def test_a_spec_is_read_without_the_right_to_list(stub):
    write_set(stub)
    stub.allows = lambda permission, name: permission == "GetObject"
    assert list(tfrfs.Reader("s3://bkt/data/t@2", **stub.kw)) == [b"0", b"1"]


@SIZES
@pytest.mark.parametrize("rights", [["PutObject"], ["PutObject", "DeleteObject"]], ids=len)
def test_a_write_only_overwrite_leaves_no_stale_index(stub, records, rights):
    write(URL, [b"old"], **stub.kw)
    stub.allows = lambda permission, name: permission in rights
    write(URL, records, **stub.kw)
    stub.allows = lambda permission, name: True
    assert tfrfs.info(URL, **stub.kw)[0].indexed and list(tfrfs.Reader(URL, **stub.kw)) == records


@SIZES
def test_mode_x_needs_only_the_right_to_put(stub, records):
    stub.allows = lambda permission, name: permission == "PutObject"
    write(URL, records, "x", **stub.kw)
    assert sorted(stub.objects) == ["data/.tfrfs/a.idx", "data/a"]
    with pytest.raises(FileExistsError):
        write(URL, SMALL[:1], "x", **stub.kw)
    assert stub.contents()["data/a"] == framed(records)


def test_several_shards_need_four_permissions(stub):
    stub.is_versioned = True
    stub.allows = lambda permission, name: permission in ("GetObject", "PutObject", "DeleteObject", "ListBucket")
    for _ in range(2):
        with tfrfs.ShardedWriter("s3://bkt/data/t-{shard}", max_records=len(LARGE), **stub.kw) as writer:
            writer.write_many(LARGE + SMALL)
    tfrfs.remove("s3://bkt/data", [5, 6], **stub.kw)
    assert tfrfs.repair("s3://bkt/data", **stub.kw) == tfrfs.verify("s3://bkt/data", **stub.kw) == []
    assert list(tfrfs.Reader("s3://bkt/data", **stub.kw)) == LARGE[:5] + SMALL[1:]


def test_an_abort_that_is_refused_is_not_kept_for_later(stub):
    stage = locate(stub).store.stage(locate(stub), "anything", Traits())
    stage.write(bytes(5 * MIB))
    stage.finish()
    stub.allows = lambda permission, name: permission == "PutObject"
    with pytest.raises(PermissionError):
        stage.abort()
    assert locate(stub).store.abort_uploads(locate(stub).beside()) == []


def test_an_expired_token_does_not_pass_for_a_missing_index(stub):
    kw = {"storage_options": {"endpoint_url": stub.url, "session": refreshing_session(iter(lambda: "fresh", None))}}
    write(URL, SMALL, **kw)
    stub.fault = lambda request: error("ExpiredToken") if request.name.endswith(".idx") else None
    with pytest.raises(OSError, match=r"expired.*a\.idx"):
        write(URL, [b"more"], "a", **kw)
    assert stub.contents()["data/a"] == framed(SMALL)
