"""Uploads and Arrow tables go into a dataset as one commit."""

import flask
import pyarrow as pa
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.testclient import TestClient

import tfrfs
import tfrfs.arrow
import tfrfs.asgi
import tfrfs.flask
from tests.flask_server import FORM_TYPE, form, part
from tfrfs.features import Features, Tensor
from tfrfs.uploads import stored_files


def flask_client(dst, **options):
    app = flask.Flask(__name__)
    app.testing = True
    app.post("/")(lambda: [tfrfs.flask.ingest(flask.request, dst, id=flask.request.args.get("id"), **options)])
    return lambda path, body: app.test_client().post(path, data=body, content_type=FORM_TYPE)


def asgi_client(dst, **options):
    async def upload(request):
        return JSONResponse([await tfrfs.asgi.ingest(request, dst, id=request.query_params.get("id"), **options)])

    client = TestClient(Starlette(routes=[Route("/", upload, methods=["POST"])]))
    return lambda path, body: client.post(path, content=body, headers={"Content-Type": FORM_TYPE})


def body_of(*names):
    return form(*(part("file", name.encode(), name) for name in names))


@pytest.mark.parametrize("client", [flask_client, asgi_client])
def test_an_upload_is_one_commit_and_is_stored_once(store, client):
    dataset = tfrfs.Dataset(store / "d", **store.kw)
    assert client(dataset)("/?id=1", body_of("a", "b")).status_code == 200
    post = client(store / "d/", **store.kw)
    assert [post(path, body_of("c")).status_code for path in ("/?id=2", "/?id=2", "/")] == [200] * 3
    assert post("/?id=3", body_of("d", "e")[:-30]).status_code == 400
    assert post("/?id=3", body_of("f")).status_code == 200
    assert [(one.id, one.added) for one in dataset.history()] == [("1", 2), ("2", 1), (None, 1), ("3", 1)]
    assert [file.read() for file in stored_files(dataset)] == [b"a", b"b", b"c", b"c", b"f"]
    assert sum(name.endswith(".shard") for name in store.names()) == 4


def test_an_id_is_never_ignored(local):
    with pytest.raises(TypeError, match="only a dataset"):
        flask_client(local / "a")("/?id=1", body_of("a"))
    with tfrfs.Dataset(local / "d").writer() as writer:
        writer.write(b"")
    with pytest.raises(TypeError, match="open writer"):
        flask_client(tfrfs.Dataset(local / "d").writer())("/?id=1", body_of("a"))


def test_arrow_appends_unless_told_to_replace(store):
    dataset = tfrfs.Dataset(store / "d", **store.kw)
    assert tfrfs.arrow.write(dataset, pa.table({"n": [1, 2, 3]}), max_records=2, compression="gzip") == 3
    tfrfs.arrow.write(store / "d", pa.table({"n": [4]}), id="four", **store.kw)
    with dataset.writer() as writer:
        tfrfs.arrow.write(writer, pa.table({"n": [5]}))
    assert [tfrfs.decode(record)["n"][0] for record in tfrfs.read(dataset)] == [1, 2, 3, 4, 5]
    tfrfs.arrow.write(dataset, pa.table({"n": [6]}), "w")
    assert [(one.records, one.shards) for one in dataset.history()] == [(3, 2), (4, 3), (5, 4), (1, 1)]


def test_convert_appends_with_the_features_of_its_sources(local):
    features, dataset = Features({"n": Tensor((), "int64")}), tfrfs.Dataset(local / "d")
    with tfrfs.Writer(local / "in.gz", features=features) as writer:
        writer.write_many(features.encode({"n": number}) for number in range(5))
    assert tfrfs.convert(local / "in.gz", dataset, max_records=3) == 5
    assert tfrfs.convert(local / "in.gz", dataset, where="n > 2") == 2
    assert [row["n"] for row in tfrfs.Reader(dataset).decoded()] == [0, 1, 2, 3, 4, 3, 4]
    tfrfs.convert(dataset, dataset, mode="w", compression="gzip")
    assert [(one.records, one.shards) for one in dataset.history()] == [(5, 2), (7, 3), (7, 1)]
