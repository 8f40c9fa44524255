import pickle

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tfrfs
import tfrfs.arrow
from tfrfs.read.subsets import split_places

COUNT = 600


def row(n):
    some = {"rare": n} if n % 100 == 0 else {}
    named = {"name": f"{'cat' if n % 2 else 'dog'} é{n}", "image/class": n % 2}
    return tfrfs.encode({"id": n, "label": n // 200, "score": n / 1000, "tags": [n % 5] * (n % 3), **named, **some})


def ids(records):
    return [int(tfrfs.decode(record)["id"][0]) for record in records]


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    folder = tmp_path_factory.mktemp("subsets")
    for day, name in enumerate(["a", "b.gz", "c.zlib"]):
        with tfrfs.Writer(folder / f"day={day}" / name) as writer:
            writer.write_many(map(row, range(200 * day, 200 * day + 200)))
    return tfrfs.Reader(folder)


@given(st.lists(st.integers(-COUNT, COUNT - 1), max_size=40), st.slices(40))
def test_a_selection_acts_as_a_list(reader, picks, part):
    view, expected = pickle.loads(pickle.dumps(reader.select(picks))), [row(n % COUNT) for n in picks]
    assert list(view) == [view[n] for n in range(len(view))] == view.take(range(len(view))) == expected
    assert list(view[part]) == expected[part] and list(reversed(view)) == expected[::-1]
    assert list(view.select(range(0, len(view), 2))) == expected[::2]
    assert sum(extent.records for extent in view.extents) == len(view)


def test_masks(reader):
    mask = np.arange(COUNT) % 7 == 0
    for given_as in (mask, mask.tolist(), pd.Series(mask), pd.Series(mask, dtype=object), iter(mask.tolist())):
        assert ids(reader.select(given_as)) == list(range(0, COUNT, 7))
    assert ids(reader[::-1].select([0, -1])) == [COUNT - 1, 0]
    with pytest.raises(ValueError, match="one bool for each"):
        reader.select(mask[1:])
    with pytest.raises(IndexError):
        reader.select([COUNT])
    with pytest.raises(IndexError, match="there are 1"):
        reader.select([5])[1]


CONDITIONS = {
    "label = 1": lambda n: n // 200 == 1,
    "label == 1 and not id >= 210 or id<3": lambda n: 200 <= n < 210 or n < 3,
    "label != 1 AND (id <> 5)": lambda n: n // 200 != 1 and n != 5,
    "score = 0.1": lambda n: n == 100,
    "score > 0.1 and score <= 2e-1": lambda n: 100 < n <= 200,
    "score in (0.1, 0.3)": lambda n: n in (100, 300),
    "score < 20000000 and id < 1.5": lambda n: n < 2,
    "id between -5 and 4": lambda n: n < 5,
    "id not between 2 and 598": lambda n: n in (0, 1, 599),
    "id in (1, 2, 2.5, 900)": lambda n: n in (1, 2),
    "id not in (1, 2)": lambda n: n not in (1, 2),
    "-id % 7 = -3 and id / 2 > 100.25 and id * 2 - 1 + 0 < 599": lambda n: n % 7 == 3 and 200 < n < 300,
    "name = 'cat é1' or name = \"dog é2\" or name in ('dog é4')": lambda n: n in (1, 2, 4),
    "name like 'cat __'": lambda n: n % 2 and n < 10,
    "name not like 'cat%'": lambda n: n % 2 == 0,
    "name ilike 'CAT É1'": lambda n: n == 1,
    "name rlike '9{2}$'": lambda n: n % 100 == 99,
    "startswith(name, 'dog') and endswith(name, '0') and contains(name, 'é1')": lambda n: (
        n in (10, *range(100, 200, 10))
    ),
    "`image/class` = true": lambda n: n % 2,
    "rare > 100": lambda n: n in (200, 300, 400, 500),
    "not rare > 100": lambda n: n in (0, 100),
    "rare not in (0)": lambda n: n and n % 100 == 0,
    "rare is null": lambda n: n % 100,
    "rare is not null": lambda n: n % 100 == 0,
    "size(tags) = 2": lambda n: n % 3 == 2,
    "array_contains(tags, 4)": lambda n: n % 5 == 4 and n % 3,
    "day = 2 or day = '0'": lambda n: n // 200 != 1,
    "day in (1) and day < 10": lambda n: n // 200 == 1,
    r"name rlike '\D\d$'": lambda n: n < 10,
    "(id == 1) | (id > 5) & (id < 7)": lambda n: n in (1, 6),
    "size(tags) = 0": lambda n: n % 3 == 0,
    "not array_contains(tags, 4)": lambda n: n % 5 != 4 or n % 3 == 0,
    "1 = 1": lambda n: True,
}


@pytest.mark.parametrize("text", CONDITIONS)
def test_where(reader, text):
    assert ids(reader.where(text)) == list(filter(CONDITIONS[text], range(COUNT)))


def test_where_takes_functions_and_pyarrow_expressions_and_nests(reader):
    view = reader.where(pc.field("label") == 2).where(lambda record: b"cat" in record).where("id < 406")
    assert ids(view) == [401, 403, 405] and not reader[:0].where("id = 1")
    assert ids(reader[1:99].where("id < 3 or `image/class` > 1")) == [1, 2]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("lable = 1", "'lable'.*no record has"),
        ("name = cat", "'cat'.*quotes"),
        ("tags = 1", "record 2.*'tags'.*2 values"),
        ("name = 1", "does not fit"),
        ("id = '1'", "does not fit"),
        ("id in ('1')", "does not fit"),
        ("id in (1, '1')", "does not fit"),
        ("id", "true or false"),
        ("1 < id < 5", "does not fit"),
        ("id between symmetric 5 and 1", "not a condition"),
        ("id = null", "not a condition"),
        ("id = ", "not a condition"),
        ("", "not a condition"),
        ("id = 1; id = 2", "not a condition"),
        ("id = 99999999999999999999", "int64"),
        ("name like 'a' escape 'b'", "not a condition"),
        ("__import__('os').getcwd()", "not a condition"),
        ("(" * 5000 + "id = 1" + ")" * 5000, "not a condition"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_condition_says_why(reader, text, says):
    with pytest.raises(ValueError, match=says):
        reader.where(text)


def test_a_split_is_seeded_random_and_whole(reader):
    train, held = reader.split([0.9, 0.1], seed=0)
    assert (len(train), len(held)) == (540, 60) and sorted(ids(train) + ids(held)) == list(range(COUNT))
    assert {n // 200 for n in ids(held)} == {0, 1, 2} and ids(held) == sorted(ids(held))
    assert ids(reader.split([540, 60])[1]) == ids(held) != ids(reader.split([0.9, 0.1], seed=1)[1])
    assert ids(reader[:10].split([0.7, 0.3])[1]) == [4, 5, 9], "a split must stay the same in every version"
    for shares in ([0.5, 0.4], [1.1, -0.1], [], [90, 10], [float("nan"), 1]):
        with pytest.raises(ValueError, match="add up"):
            reader.split(shares)


def test_a_stratified_split(reader):
    parts = reader.split([0.8, 0.15, 0.05], seed=3, stratify="label")
    assert [np.bincount(np.array(ids(part)) // 200).tolist() for part in parts] == [[160] * 3, [30] * 3, [10] * 3]
    same = reader.split([0.8, 0.15, 0.05], seed=3, stratify=["zyx"[n // 200] for n in range(COUNT)])
    assert [part.fingerprint for part in same] == [part.fingerprint for part in parts]
    with pytest.raises(tfrfs.ExampleError, match=r"record 1.*'rare'"):
        reader.split([0.5, 0.5], stratify="rare")


@given(st.lists(st.integers(0, 6), max_size=200), st.floats(0, 1))
def test_each_class_is_within_one_record_of_its_share(classes, share):
    classes, size = np.array(classes, int), round(share * len(classes))
    first, second = split_places([size, len(classes) - size], 0, classes)
    assert len(first) == size and sorted([*first, *second]) == list(range(len(classes)))
    for each in set(classes):
        assert abs((classes[first] == each).sum() - (classes == each).mean() * size) <= 1 + 1e-9


@pytest.mark.parametrize("shuffle", [False, "global", "chunks"])
def test_an_order_over_a_view_resumes_only_on_that_view(reader, shuffle):
    train, held = reader.split([0.5, 0.5])
    order = tfrfs.Order(train, shuffle=shuffle, buffer_size=5000)
    assert sorted(ids(record for rank in (0, 1) for record in order.share(rank=rank, world_size=2))) == ids(train)
    assert list(order.share().records(77)) == list(order.share())[77:]
    tfrfs.Order(reader.split([0.5, 0.5])[0], shuffle=shuffle, buffer_size=5000).check(order.settings)
    with pytest.raises(ValueError, match="has changed"):
        tfrfs.Order(held, shuffle=shuffle, buffer_size=5000).check(order.settings)
    assert repr(train) != repr(held) and train[:9].fingerprint != train[:8].fingerprint


def test_arrow_reads_a_view_with_its_partitions(reader):
    table = tfrfs.arrow.read_table(reader.select([599, 0, 1, 300, 2]), columns=["id", "day"])
    assert table.to_pydict() == {"id": [[599], [0], [1], [300], [2]], "day": list("20010")}


def test_a_remote_view_is_read_in_batches(s3, watched):
    with tfrfs.Writer(s3 / "a", **s3.kw) as writer:
        writer.write_many(map(row, range(5000)))
    proxy, seen = watched(s3)
    view = tfrfs.Reader(seen / "a", **seen.kw).split([0.5, 0.5])[0]
    view[0], proxy.log.clear()
    assert len(list(view)) == 2500 and len(view.take(range(0, 2500, 9))) == 278 and len(proxy.log) == 2
