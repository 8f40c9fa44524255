"""The default level and chunk lengths, which are fitted to the data."""

import io
import zlib

import numpy as np
import pytest

import tfrfs
from tests import reference
from tfrfs.format.frames import Block
from tfrfs.write import output


def tabular(rng):
    names = [f"trip_{word}_column" for word in "abcdefghijklmnopqrst"]
    places = [rng.bytes(12).hex() for _ in range(30)]
    return ({name: places[rng.integers(3 + n % 5)] for n, name in enumerate(names)} for _ in range(2500))


def tokens(rng):
    return ({"tokens": rng.zipf(1.2, 200) % 32000} for _ in range(4000))


def shared_context(rng):
    """Neighbours repeat a long value that looks random, as the documents of one query do its embedding."""
    contexts = [rng.bytes(3000) for _ in range(20)]
    return ({"query": contexts[n // 40], "scores": rng.random(30, np.float32)} for n in range(800))


def records_of(kind):
    return list(map(tfrfs.encode, kind(np.random.default_rng(0))))


def packed(records, step=None, compression="gzip", **options):
    with tfrfs.Writer(file := io.BytesIO(), compression=compression, **options) as writer:
        for start in range(0, len(records), step or len(records)):
            writer.write_block(Block.from_records(records[start : start + (step or len(records))]))
    return file.getvalue()


def chunk_sizes(data):
    sizes = []
    while data:
        sizes.append(len((member := zlib.decompressobj(31)).decompress(data)))
        data = member.unused_data
    return sizes


def size_ratio(records, **options):
    """Against zlib's default level in one stream, which is what TensorFlow writes."""
    return len(packed(records, **options)) / len(zlib.compress(reference.framed(records)))


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
@pytest.mark.parametrize("kind", [tabular, tokens, shared_context])
def test_the_default_is_nearly_as_small_as_one_stream(kind, compression):
    assert size_ratio(records_of(kind), compression=compression) <= 1.2


@pytest.mark.parametrize(
    "name",
    [
        "tfx/data_tfrecord-00001-of-00002.gz",
        "tfx/data_tfrecord-00000-of-00012.gz",
        "ml4ir/ranking-file_0.tfrecord",
        "lingvo/translate_ende_wmt32k-train-00511-of-00512",
        "nucleus/test_samples.vcf.golden.tfrecord",
        "graphcore-examples/sample_text.tfrecord",
    ],
)
def test_real_records_are_nearly_as_small_as_in_one_stream(name, shared):
    assert size_ratio(list(tfrfs.read(shared / "corpus" / name))) <= 1.2


def test_the_length_follows_the_data_through_a_file():
    records = records_of(tokens) + records_of(tabular)
    sizes = chunk_sizes(data := packed(records))
    assert sizes[0] < 16 << 10 and sizes[-1] > 40 << 10
    assert list(tfrfs.read(io.BytesIO(data))) == records


def test_equal_records_give_equal_bytes_however_they_arrive(monkeypatch):
    records = records_of(tokens) + records_of(tabular)
    whole = packed(records)
    for cores, step in [(1, 7), (5, 1000)]:
        monkeypatch.setattr(output, "usable_cores", lambda cores=cores: cores)
        assert packed(records, step) == whole


def test_a_given_chunk_size_closes_with_the_frame_that_reaches_it():
    assert chunk_sizes(packed([bytes(84)] * 1001, chunk_size=49_950)) == [50_000, 50_000, 100]
