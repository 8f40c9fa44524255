"""What Azure adds to the contract, on Azurite."""

import datetime
import uuid

import pytest
from azure.core.credentials import AccessToken, AzureSasCredential
from azure.storage.blob import BlobServiceClient, ContentSettings, generate_container_sas

import tfrfs
from tests import servers
from tests.conftest import Place
from tests.proxy import proxying
from tests.reference import framed, make_records, noise, write
from tests.storage.races import *  # noqa: F403
from tests.storage.races import locate
from tfrfs.storage import azure as azure_store
from tfrfs.storage import retry
from tfrfs.storage.azure_upload import AzureUpload, block_size
from tfrfs.storage.base import Traits
from tfrfs.storage.resolve import Resolver

RECORDS = make_records(300)
SIZES = {"one request": noise(3, 100), "blocks": noise(9, 1 << 20)}


@pytest.fixture
def place(azure):
    return azure


@pytest.fixture
def blob(azure):
    """A function that gives the SDK's own client of a blob."""
    with BlobServiceClient.from_connection_string(azure.options["connection_string"]) as client:
        yield lambda name: client.get_blob_client(*azure.path(name).split("/", 1))


@pytest.fixture
def watched(azure, azurite):
    with proxying(azurite[0]) as proxy:
        yield proxy, Place(azure.root, servers.azure_options(proxy.url, azurite[1]))


def before_publishing(monkeypatch, action):
    """Act after the last stat, so that only the server's precondition can stop the write."""
    real = AzureUpload._send_conditionally

    def send(self, request):
        monkeypatch.setattr(AzureUpload, "_send_conditionally", real)
        action()
        return real(self, request)

    monkeypatch.setattr(AzureUpload, "_send_conditionally", send)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("mode", ["a", "x"])
def test_the_server_stops_an_overtaken_write(azure, monkeypatch, size, mode):
    old = SIZES[size] * (mode == "a")
    if old:
        write(azure / "a", old, **azure.kw)
    # Of the same size, since Azurite refuses a small create of a blob that has staged blocks.
    first = [b"first", *SIZES[size]]
    before_publishing(monkeypatch, lambda: write(azure / "a", first, mode, **azure.kw))
    with pytest.raises(tfrfs.ConflictError if old else FileExistsError):
        write(azure / "a", SIZES[size], mode, **azure.kw)
    assert list(tfrfs.Reader(azure / "a", **azure.kw)) == old + first


def test_two_writers_never_commit_each_others_blocks(azure):
    contents = [bytes([number]) * (9 << 20) for number in range(2)]
    stages = [(location := locate(azure, "a")).store.stage(location, "anything", Traits()) for _ in contents]
    for stage, content in zip(stages, contents, strict=True):
        stage.write(content)
        stage.finish()
    stages[0].publish()
    with pytest.raises(tfrfs.ConflictError):
        stages[1].publish()
    assert azure.get("a") == contents[0]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("fault", ["reset", "lose", "cut", 503, 200])
def test_each_request_of_an_append_fails_in_turn(azure, watched, size, fault, waits):
    proxy, place = watched
    write(azure / "a", SIZES[size], **azure.kw)
    write(place / "a", [b"0"], "a", **place.kw)
    count = len(proxy.log)
    for at in range(1, count + 1):
        proxy.log.clear()
        proxy.fault = lambda request, at=at: fault if len(proxy.log) in (at, at + 1) else None
        write(place / "a", [b"%d" % at], "a", **place.kw)
    reader = tfrfs.Reader(azure / "a", **azure.kw)
    assert list(reader) == SIZES[size] + [b"%d" % at for at in range(count + 1)]
    assert tfrfs.info(azure / "a", **azure.kw)[0].indexed and waits


def test_only_the_one_policy_retries(watched, waits):
    proxy, place = watched
    proxy.fault = lambda request: 503
    with pytest.raises(retry.TransientError, match=r"503.*/a'"):
        tfrfs.Reader(place / "a", **place.kw)
    assert len(proxy.log) == len(waits) + 1 and sum(waits) > 50


def test_a_wrong_key_or_address_fails_fast(azure, azurite, waits):
    with pytest.raises(PermissionError, match="403"):
        tfrfs.Reader(azure / "a", storage_options=servers.azure_options(azurite[0], "d3Jvbmc="))
    assert not waits
    nowhere = servers.azure_options(f"http://127.0.0.1:{servers.free_port()}", azurite[1])
    with pytest.raises(retry.UnreachableError):
        tfrfs.Reader(azure / "a", storage_options=nowhere)
    assert sum(waits) < 1


@pytest.mark.parametrize("size", SIZES)
def test_the_server_refuses_a_damaged_body(azure, monkeypatch, size):
    real = azure_store.AzureStore.request

    def damaging(self, method, path, query=None, headers=None, body=b""):
        return real(self, method, path, query, headers, body if body.startswith(b"<?xml") else body[::-1])

    write(azure / "a", RECORDS, **azure.kw)
    monkeypatch.setenv("TFRFS_RETRY_SECONDS", "0.2")
    monkeypatch.setattr(azure_store.AzureStore, "request", damaging)
    with pytest.raises(OSError, match=r"(?i)md5"):
        write(azure / "a", SIZES[size], **azure.kw)
    assert azure.get("a") == framed(RECORDS)


@pytest.mark.parametrize("credential", ["key", "signature in the address", "signature", "refused"])
def test_edits_and_moves_are_copied_on_the_server(azure, azurite, watched, credential):
    (proxy, place), records = watched, noise(12, 1 << 20)
    expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)
    signature = generate_container_sas("account", servers.BUCKET, azurite[1], permission="rwdl", expiry=expiry)
    if credential.startswith("signature"):
        text = f"BlobEndpoint={proxy.url}/account;SharedAccessSignature={signature}"
        place = Place(place.root, {"connection_string": text, "skip_instance_cache": True})
    options = {"filesystem": place.fs}
    if credential == "signature":
        client = type(options["filesystem"].service_client)
        options["filesystem"].service_client = client(f"{proxy.url}/account", AzureSasCredential(signature))
    proxy.fault = lambda request: 403 if credential == "refused" and "x-ms-copy-source" in request.headers else None
    write(azure / "a", records, **azure.kw)
    write(place / "a", [b"more"], "a", **options)
    assert tfrfs.remove(place / "a", [6], **options) == 1
    shard = Resolver(**options).locate(place / "a")
    shard.store.move(shard, shard.beside("b"), "absent")
    assert azure.get("b") == framed([*records[:6], *records[7:], b"more"])
    assert (sum(request.sent for request in proxy.log) < 1 << 20) == (credential != "refused")


def test_a_token_is_passed_on_for_the_source_of_a_copy():
    class Credential:
        async def get_token(self, scope):
            return AccessToken(f"token for {scope}", 0)

        async def close(self):
            pass

    options = {"account_name": "account", "account_host": "127.0.0.1", "credential": Credential()}
    location = Resolver(options).locate("az://bkt/a b")
    assert location.store.as_copy_source(location.path) == {
        "x-ms-copy-source": "https://127.0.0.1/bkt/a%20b",
        "x-ms-copy-source-authorization": "Bearer token for https://storage.azure.com/.default",
    }


def test_a_source_that_is_replaced_before_it_is_copied(azure):
    source = locate(azure, "a")
    source.put([bytes(5 << 20)])
    opened = source.open()
    source.put([b"x" * (5 << 20)])
    with pytest.raises(tfrfs.ConflictError), source.beside("b").staging() as stage:
        stage.copy(opened, 0, opened.size)
    assert azure.names() == ["a"]


@pytest.mark.parametrize("size", SIZES)
def test_an_edit_keeps_what_the_blob_had(azure, blob, size):
    settings = ContentSettings(content_type="application/x-tfrecord", cache_control="no-cache")
    kept = {"metadata": {"Owner": "ml team"}, "tags": {"stage": "raw data", "a/b": "c=d"}}
    blob("a").upload_blob(framed(SIZES[size]), content_settings=settings, **kept)
    blob("a").set_standard_blob_tier("Cool")
    write(azure / "a", [b"more"], "a", **azure.kw)
    assert tfrfs.remove(azure / "a", [0], **azure.kw) == 1
    found = blob("a").get_blob_properties()
    assert (found.metadata["Owner"], found.blob_tier, blob("a").get_blob_tags()) == ("ml team", "Cool", kept["tags"])
    assert (found.content_settings.content_type, found.content_settings.cache_control) == (
        "application/x-tfrecord",
        "no-cache",
    )
    assert azure.get("a") == framed([*SIZES[size][1:], b"more"])


@pytest.mark.parametrize("size", SIZES)
def test_the_encryption_scope_is_inherited(azure, monkeypatch, size):
    """Azurite has no scopes, so they are added to its replies and taken from our requests."""
    real, scopes = azure_store._send, []

    async def send(client, request, timeouts):
        if request.method == "PUT":
            scopes.append(request.headers.pop("x-ms-encryption-scope", None))
        reply = await real(client, request, timeouts)
        reply.headers["x-ms-encryption-scope"] = "private"
        return reply

    write(azure / "a", SIZES[size], **azure.kw)
    monkeypatch.setattr(azure_store, "_send", send)
    write(azure / "a", SIZES[size], "a", index=False, **azure.kw)
    shard = locate(azure, "a")
    shard.beside("index").put([b"index"], traits=Traits(like=shard))
    assert set(scopes) == {"private"}


def test_a_label_is_kept_by_a_move_and_dropped_by_an_edit(azure):
    staged = locate(azure, "staged")
    staged.put([b"data"], traits=Traits(label="mine"))
    staged.store.move(staged, target := staged.beside("a"), "absent")
    assert target.find().label == "mine"
    target.put([b"edited"], target.find())
    assert target.find().label is None


@pytest.mark.parametrize(
    "marker", [("", {"hdi_isfolder": "true"}), ("", {"is_directory": "true"}), ("", {}), ("/", {})]
)
def test_a_folder_that_is_marked_by_a_blob(azure, blob, marker):
    for folder in ("data", "data/day=1"):
        blob(folder + marker[0]).upload_blob(b"", metadata=marker[1])
    write(azure / "data/day=1/a", RECORDS, **azure.kw)
    for name in ("data", "data/", "data/*", "data/*/a"):
        assert list(tfrfs.read(azure / name, **azure.kw)) == RECORDS
    assert len(tfrfs.info(azure / "data", **azure.kw)) == 1
    if marker[1]:
        with pytest.raises(IsADirectoryError):
            write(azure / "data", RECORDS, **azure.kw)


def test_a_listing_of_several_pages(azure):
    for number in range(5):
        azure.put(f"{number}", b"")
    folder = locate(azure, "")
    pages = list(folder.store._pages(folder.path, deep=True, most=2))
    assert [len(page) for page in pages] == [2, 2, 1]


def test_bytes_are_read_as_stored_whatever_their_encoding(azure, blob, tmp_path):
    stored = write(tmp_path / "a.gz", RECORDS).read_bytes()
    blob("a.gz").upload_blob(stored, content_settings=ContentSettings(content_encoding="gzip"))
    assert tfrfs.Reader(azure / "a.gz", **azure.kw)[-1] == RECORDS[-1]


def test_urls_keep_their_account(azure):
    root = f"abfss://{servers.BUCKET}@account.dfs.core.windows.net/{uuid.uuid4().hex}"
    with tfrfs.ShardedWriter(f"{root}/t-{{shard}}", max_records=200, **azure.kw) as writer:  # Options give the address.
        writer.write_many(RECORDS)
    assert writer.urls == [f"{root}/t-0", f"{root}/t-1"]
    assert list(tfrfs.read(writer.urls, **azure.kw)) == RECORDS


def test_a_version_is_asked_for_by_its_id(watched):
    proxy, place = watched
    proxy.fault = lambda request: 403
    with pytest.raises(PermissionError):
        tfrfs.Reader(place / "a?versionid=2026-01-01", **place.kw)
    assert proxy.log[0].target.endswith("/a?versionid=2026-01-01")


def test_the_blocks_of_one_blob_hold_five_tebibytes():
    assert sum(map(block_size, range(50_000))) > 5 << 40 and block_size(49_999) <= 4000 << 20
