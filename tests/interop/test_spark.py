"""format("tfrfs") on a real local Spark."""

import contextlib
import datetime
import glob
import json
import os
from decimal import Decimal

import pytest
import tensorflow as tf
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import functions as F
from pyspark.sql.types import StructField, StructType

import tfrfs
import tfrfs.arrow
import tfrfs.spark
from tests import reference
from tests.interop.spark_support import snippets, spark_session

GZIP = "org.apache.hadoop.io.compress.GzipCodec"
COMPRESS = "mapreduce.output.fileoutputformat.compress"
ROWS = [(1, 0.5, "one"), (2, 1.5, "two"), (3, -2.0, "três")]


@pytest.fixture(scope="module")
def spark():
    with spark_session("local[2,2]") as spark:  # Two cores, and two attempts at each task.
        tfrfs.spark.register(spark)
        yield spark


@pytest.fixture
def out(tmp_path):
    return str(tmp_path / "out")


def save(df, path, mode="overwrite", **options):
    df.write.format("tfrfs").mode(mode).options(**options).save(path)


def load(spark, path, schema=None, **options):
    return spark.read.load(path, "tfrfs", schema, **options)


def rows(df):
    return sorted(map(tuple, df.collect()), key=repr)


def ids(src, **options):
    return sorted(tfrfs.decode(record)["id"].item() for record in tfrfs.read(src, **options))


def parts(folder):
    return sorted(glob.glob(f"{glob.escape(folder)}/part-*"))


def tree(folder):
    return sorted(os.path.join(parent, name) for parent, folders, names in os.walk(folder) for name in folders + names)


def in_tensorflow(paths, compression):
    spec = {"i": tf.int64, "f": tf.float32, "s": tf.string}
    spec = {name: tf.io.FixedLenFeature([], type) for name, type in spec.items()}
    parsed = (tf.io.parse_single_example(record, spec) for record in tf.data.TFRecordDataset(paths, compression))
    return [(int(row["i"]), float(row["f"]), row["s"].numpy().decode()) for row in parsed]


@contextlib.contextmanager
def configured(spark, settings):
    for key, value in settings.items():
        spark.conf.set(key, value)
    try:
        yield
    finally:
        for key in settings:
            spark.conf.unset(key)


@pytest.mark.parametrize("backend", ["local", "s3", "gcs"])
def test_three_rows_are_read_back_by_spark_and_tensorflow(spark, backend, request, tmp_path_factory):
    place = request.getfixturevalue(backend)
    url, options = place.root.replace("s3://", "s3a://"), {"storageOptions": json.dumps(place.options)}
    place.put("part-00007-earlier.tfrecord", reference.framed([b"old"]))
    save(spark.createDataFrame(ROWS, "i int, f float, s string"), url, recordType="Example", codec=GZIP, **options)

    df = load(spark, url, recordType="Example", **options)
    assert df.dtypes == [("f", "float"), ("i", "bigint"), ("s", "string")]
    assert rows(df.select("i", "f", "s")) == ROWS
    names = [name for name in place.names() if name.startswith("part-")]
    manifest = next(name for name in place.names() if name.startswith(".tfrfs/sets/"))
    assert place.names() == [*(f".tfrfs/{name}.idx" for name in names), manifest, "_SUCCESS", *names]
    assert not place.pending_uploads()
    assert tfrfs.verify(place.root, **place.kw) == []
    copies = tmp_path_factory.mktemp("copies")  # TensorFlow has no S3 client of its own.
    for name in names:
        assert name.endswith(".tfrecord.gz")
        (copies / name).write_bytes(place.get(name))
    assert in_tensorflow(parts(url if backend == "local" else str(copies)), "GZIP") == ROWS


def test_s3a_follows_hadoops_settings_and_plans_show_no_secret(spark, s3):
    secret = "very-private"
    hadoop = {"endpoint": s3.options["endpoint_url"], "access.key": "test", "secret.key": secret}
    url = s3.root.replace("s3://", "s3a://")
    try:
        with configured(spark, {f"fs.s3a.{key}": value for key, value in hadoop.items()}):
            tfrfs.spark.register(spark)
        save(spark.range(5), url)
        assert ids(s3.root, **s3.kw) == list(range(5))
        tfrfs.spark.register(spark, storage_options=s3.options | {"secret": secret})
        df = load(spark, url)
        assert df.count() == 5
        save(df, url, storageOptions=json.dumps(s3.options | {"secret": secret}))
        queries = spark._jsparkSession.sharedState().statusStore().executionsList()  # What the UI and event logs show.
        plans = [queries.apply(number).physicalPlanDescription() for number in range(queries.size())]
        assert "OverwriteByExpression" in plans[-1]
        assert secret not in "".join([df._jdf.queryExecution().toString(), *plans])
    finally:
        tfrfs.spark.register(spark)


def test_types_round_trip(spark, out):
    schema = (
        "a int, b long, c double, d decimal(10,2), e string, f binary, g boolean, "
        "h array<int>, i array<decimal(6,1)>, j array<string>, k array<array<float>>, l array<array<binary>>"
    )
    full = (1, 2**62, 0.25, Decimal("1.10"), "é", b"\xff", True, [1, 2], [Decimal("0.1")], [], [[1.0], []], [[b"\xfe"]])
    df = spark.createDataFrame([full, (None,) * len(full)], schema)
    save(df, out, recordType="SequenceExample", compression="deflate")
    assert rows(load(spark, out, schema, recordType="SequenceExample")) == rows(df)
    assert " ".join(type for _, type in load(spark, out).dtypes) == (
        "bigint bigint float float string binary bigint array<bigint> float array<string> "
        "array<array<float>> array<array<binary>>"
    )
    record = next(iter(tf.data.TFRecordDataset(parts(out), "ZLIB"))).numpy()
    message = tf.train.SequenceExample.FromString(record)
    assert message.context.feature["b"].int64_list.value == [2**62]
    assert [list(step.float_list.value) for step in message.feature_lists.feature_list["k"].feature] == [[1.0], []]
    with pytest.raises(Exception, match="needs recordType SequenceExample"):
        load(spark, out, recordType="Example")


def test_vectors_are_stored_dense(spark, out):
    schema = StructType([StructField("v", VectorUDT())])
    vectors = [Vectors.sparse(4, [1, 3], [1, 2]), None, Vectors.dense(5, 6), Vectors.sparse(2, [], [])]
    save(spark.createDataFrame([(vector,) for vector in vectors], schema).coalesce(1), out)
    assert [row.v for row in load(spark, out).collect()] == [[0, 1, 0, 2], None, [5, 6], [0, 0]]
    assert [row.v for row in load(spark, out, schema).collect()] == vectors


def test_byte_arrays_are_the_records_themselves(spark, out):
    records = [b"", b"\x00\xff", b"abc"]
    save(spark.createDataFrame([(record,) for record in records], "x binary"), out, recordType="ByteArray")
    assert list(tfrfs.read(out)) == records
    assert [row.byteArray for row in load(spark, out, recordType="ByteArray").collect()] == records
    with pytest.raises(Exception, match="holds a null"):
        save(spark.createDataFrame([(None,)], "x binary"), out, recordType="ByteArray")


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"codec": "org.apache.hadoop.io.compress.SnappyCodec"}, "unknown codec"),
        ({"compresion": "gzip"}, "did you mean compression"),
        ({"recordType": "ByteArray"}, "exactly one binary column"),
        ({"recordType": "Example"}, "'nested' is an array of arrays"),
        ({"partitionBy": "nope"}, "not among the columns"),
    ],
)
def test_bad_options_fail_before_any_write(spark, out, options, says):
    with pytest.raises(Exception, match=says):
        save(spark.sql("select 1 id, array(array(1)) nested"), out, **options)
    assert not os.path.exists(out)


def test_unsupported_column_is_named(spark, out):
    with pytest.raises(Exception, match="column 'day'"):
        save(spark.sql("select current_date() day"), out)


def test_job_wide_compression(spark, out):
    def suffix(**options):
        save(spark.range(1), out, **options)
        (part,) = parts(out)
        assert tfrfs.info(part)[0].compression == {"gz": "gzip", "deflate": "zlib"}.get(part.rpartition(".")[2])
        return part.rpartition(".")[2]

    with configured(spark, {f"spark.hadoop.{COMPRESS}": "true", f"spark.hadoop.{COMPRESS}.codec": GZIP}):
        assert suffix() == "gz"
        assert suffix(codec="none") == "tfrecord"
    try:
        with configured(spark, {COMPRESS: "true"}):
            tfrfs.spark.register(spark)
            assert suffix() == "deflate"
    finally:
        tfrfs.spark.register(spark)


def test_task_that_fails_once_adds_no_duplicates(spark, out, tmp_path):
    witness = str(tmp_path / "parts-before-the-failure")

    def flaky(batches):
        import time

        from pyspark import TaskContext

        yield from batches
        if TaskContext.get().attemptNumber() == 0:
            for _ in range(600):  # Fail only once this attempt has left whole parts behind.
                if staged := glob.glob(f"{out}/.tfrfs/*.idx.*.tmp"):
                    break
                time.sleep(0.1)
            with open(witness, "w") as file:
                file.write(str(len(staged)))
            raise RuntimeError("first attempt")

    save(spark.range(0, 200_000, 1, 1).mapInArrow(flaky, "id long"), out, maxRecordsPerFile=20_000)
    with open(witness) as file:
        assert int(file.read())
    assert tfrfs.arrow.read_table(out)["id"].to_pylist() == [[number] for number in range(200_000)]
    assert len(parts(out)) == 10
    assert len(tree(out)) == 24  # Parts and indexes, _SUCCESS, the manifest and two folders.


def test_failed_overwrite_of_its_own_input_leaves_the_old_data(spark, out):
    save(spark.range(0, 100, 1, 2), out)
    before = tree(out)
    failing = F.when(F.col("id") == 99, F.raise_error("bad row")).otherwise(F.col("id") + 1000).alias("id")
    with pytest.raises(Exception, match="bad row"):
        save(load(spark, out).select(failing), out)
    assert ids(out) == list(range(100))
    assert [path for path in tree(out) if "/job-" not in path] == before  # A killed task may outlive the clean-up.

    save(load(spark, out).select((F.col("id") + 1000).alias("id")), out)
    save(spark.range(2), out, "append")
    assert ids(out) == [0, 1, *range(1000, 1100)]


def test_parts_that_the_driver_cannot_see_fail_the_job(spark):
    with pytest.raises(Exception, match=r"driver cannot see 2 of the 2 parts.*own local disks"):
        save(spark.range(0, 10, 1, 2), "memory://private/out")  # Each process has a memory:// of its own.


def test_empty_dataframe_reads_back_as_no_rows(spark, out):
    save(spark.range(3), out)
    save(spark.range(3).limit(0), out, codec="gzip")
    assert os.path.exists(f"{out}/_SUCCESS")
    assert list(tf.data.TFRecordDataset(parts(out), "GZIP")) == [] and len(parts(out)) == 1
    assert load(spark, out).count() == 0
    assert load(spark, out, "id long").collect() == []

    save(spark.sql("select 7 id, 'x' key"), out, "append", partitionBy="key")
    assert rows(load(spark, out)) == [(7, "x")]


def test_folder_with_only_success_is_an_error(spark, tmp_path):
    (tmp_path / "_SUCCESS").touch()
    with pytest.raises(Exception, match="_SUCCESS alone"):
        load(spark, str(tmp_path))


def test_inference_sees_every_record(spark, tmp_path):
    plain = [tfrfs.encode({"one": 1, "grows": 1, "text": "a", "blob": "a"})] * 1000
    odd = tfrfs.encode({"grows": [1, 2], "late": 0.5, "blob": b"\xff", "kindless": None})
    reference.write(tmp_path / "a.gz", plain)
    reference.write(tmp_path / "b.gz", [*plain, odd])
    df = load(spark, str(tmp_path))
    assert df.schema.simpleString() == (
        "struct<blob:binary,grows:array<bigint>,kindless:array<void>,late:float,one:bigint,text:string>"
    )
    assert tuple(df.collect()[-1]) == (b"\xff", [1, 2], None, 0.5, None, None)
    assert tfrfs.spark.infer_schema(spark, tmp_path) == df.schema
    with pytest.raises(Exception, match=r"b\.gz: record 1000: feature 'grows': has 2 values"):
        load(spark, str(tmp_path), "grows long").collect()


def test_large_gzip_shard_is_split_and_small_files_are_grouped(spark, tmp_path):
    records = reference.noise(3000, 1000)
    path = str(reference.write(tmp_path / "large.gz", records))
    df = load(spark, path, recordType="ByteArray")
    assert df.rdd.getNumPartitions() == 2
    assert [row.byteArray for row in df.collect()] == records
    reference.write(path, records[1:])
    with pytest.raises(Exception, match="changed after the read was planned"):
        df.count()

    for number in range(20):
        reference.write(tmp_path / f"small/{number}", [tfrfs.encode({"id": number})])
    df = load(spark, str(tmp_path / "small"))
    assert df.rdd.getNumPartitions() == 2
    assert [row.id for row in df.collect()] == list(range(20))
    assert rows(load(spark, [f"{tmp_path}/small/{{1,2}}", f"{tmp_path}/small/3"])) == [(1,), (2,), (3,)]


def test_damage_names_the_file(spark, tmp_path):
    (tmp_path / "cut").write_bytes(reference.framed([tfrfs.encode({"id": 1})] * 3)[:-2])
    with pytest.raises(Exception, match=r"cut: record 2 .*truncated"):
        load(spark, str(tmp_path), "id long").collect()


def test_partition_values_stay_text(spark, out, tmp_path):
    values = [
        "007",
        "7",
        "",
        None,
        "../../up",
        "a=b%41",
        "*[x]{a,b}",
        "é 🙂",
        "__HIVE_DEFAULT_PARTITION__",
        "a\nb",
        ".",
    ]
    data = [(number, value, datetime.date(2020, 1, 1 + number % 2)) for number, value in enumerate(values * 2)]
    df = spark.createDataFrame(data, "id long, key string, day date")
    save(df, out, partitionBy="key,day")
    assert os.listdir(tmp_path) == ["out"] and len(set(os.listdir(out)) - {".tfrfs", "_SUCCESS"}) == len(values)
    assert rows(load(spark, out, df.schema)) == rows(df)
    assert load(spark, out).dtypes == [("id", "bigint"), ("key", "string"), ("day", "string")]
    assert rows(load(spark, f"{out}/key=007", "key string", basePath=out)) == [("007",), ("007",)]
    assert all(list(tfrfs.decode(record)) == ["id"] for record in tfrfs.read(out))


def test_dynamic_overwrite_keeps_other_folders(spark, out):
    save(spark.sql("select id, id % 2 key from range(4)"), out, partitionBy="key")
    with configured(spark, {"spark.sql.sources.partitionOverwriteMode": "dynamic"}):
        save(spark.sql("select 9 id, 1 key"), out, partitionBy="key")
    assert ids(out) == [0, 2, 9]
    save(spark.sql("select 8 id, 1 key"), out, partitionBy="key")
    assert ids(out) == [8] and sorted(os.listdir(out)) == [".tfrfs", "_SUCCESS", "key=1"]


def test_the_manual(spark, tmp_path):
    blocks, names = snippets(), {}
    assert len(blocks) >= 4
    for block in blocks:  # Spark's workers keep the working folder that they began in.
        exec(block.replace('"data/', f'"{tmp_path}/data/'), names)
    assert os.listdir(tmp_path / "data")
