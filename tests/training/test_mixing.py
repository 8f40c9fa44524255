import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfrfs
from tests.reference import noise, write
from tests.training.support import flat, read, steps_of
from tests.training.test_order import SHUFFLES, TOTAL, Described, numbers, readers  # noqa: F401
from tfrfs import Order, mix
from tfrfs.training.weaving import Pattern


@settings(max_examples=100, derandomize=True, deadline=None)
@given(counts=st.lists(st.integers(0, 200), min_size=1, max_size=8).filter(any), key=st.sampled_from([None, "key"]))
def test_a_pattern_gives_each_source_its_count_evenly(counts, key):
    pattern, total, sources = Pattern(counts, key), sum(counts), np.full(sum(counts), -1)
    before = pattern.before(range(total + 1))
    for source, which, indices in pattern.split(np.arange(total)):
        assert indices.tolist() == list(range(counts[source]))
        assert before[source] == which.searchsorted(np.arange(total + 1)).tolist()
        assert np.abs(before[source] - np.arange(total + 1) * counts[source] / total).max() <= 3
        sources[which] = source
    assert sources.min() >= 0


def test_a_pattern_is_exact_past_64_bits():
    before = Pattern([7 * 10**12, 3 * 10**12], "key").before([10**13 // 2, 10**13])
    assert before == {0: [35 * 10**11, 7 * 10**12], 1: [15 * 10**11, 3 * 10**12]}


@pytest.mark.parametrize("shuffle", ["global", "chunks"])
def test_a_small_source_repeats_in_new_orders_and_a_large_one_goes_on_through_the_epochs(shuffle):
    mixed = mix([Described([2100], chunk_size=300), Described([50])], [0.7, 0.3], length=1000)
    assert (len(mixed), mixed.counts) == (1000, (700, 300))
    order = Order(mixed, shuffle=shuffle, buffer_size=30_000)
    seen = np.array(flat(numbers(order.plan(epoch).share()) for epoch in range(3)))
    assert sorted(seen[seen < 2100]) == list(range(2100))
    cycles = seen[seen >= 2100].reshape(18, 50)
    assert (np.sort(cycles) == np.arange(2100, 2150)).all() and len(set(map(tuple, cycles))) == 18
    assert set((seen >= 2100).reshape(-1, 100).sum(axis=1)) <= {29, 30, 31}


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_each_source_is_covered_whatever_the_layouts_of_its_epochs(shuffle):
    order = Order(mix([Described([1800]), Described([900])], [1, 1], length=1200), shuffle=shuffle, buffer_size=30_000)
    plans = (order.plan(epoch, world_size=epoch + 1, workers=3 - epoch, batch_size=7) for epoch in range(3))
    seen = Counter(flat(flat(flat(map(steps_of, plans)))))
    assert seen == dict.fromkeys(range(1800), 1) | dict.fromkeys(range(1800, 2700), 2)


def test_every_rank_sees_every_source():
    plan = Order(mix([Described([500]), Described([500])])).plan(world_size=2)
    assert all(200 < sum(number < 500 for number in flat(batches)) < 300 for batches in steps_of(plan))


@pytest.mark.parametrize("shuffle", [True, *SHUFFLES])
def test_the_records_read_are_those_numbered(readers, shuffle):  # noqa: F811
    sources = [
        readers["gz"][:900],
        readers["plain"][900:1500],
        readers["gz"][:0],
        readers["bz2"][1500:],
        readers["gz"][:7],
    ]
    values = np.array([*range(TOTAL), *range(7)])
    order = Order(mix(sources, [2, 4, 0, 1, 1]), shuffle=shuffle, buffer_size=100_000)
    plan = order.plan(3, world_size=2, workers=2, batch_size=10)
    for layout in ({"world_size": 3, "batch_size": 10}, {"workers": 2, "batch_size": 50}, {}):
        assert flat(flat(steps_of(plan, items=read))) == values[flat(flat(steps_of(plan)))].tolist() != []
        plan = order.resume(json.loads(json.dumps(plan.state_dict(13))), **layout)


def test_reads_stay_batched_and_a_small_source_is_fetched_once(s3, watched):
    write(s3 / "large", noise(4000, 500), **s3.kw)
    write(s3 / "small", noise(20, 501), **s3.kw)
    proxy, place = watched(s3)
    order = Order(mix([place / "large", place / "small"], [1, 1], length=8000, **place.kw))
    proxy.log.clear()
    assert Counter(map(len, order.plan().share())) == {500: 4000, 501: 4000}
    assert len(proxy.log) < 60 and sum(request.received for request in proxy.log) < 2.3e6


def test_counts_follow_the_weights():
    a, b, c = Described([10]), Described([30]), Described([60])
    assert mix([a, b, c]).counts == (10, 30, 60)
    assert mix([a, b, c], np.array([1, 1, 1], np.float32)).counts == (34, 33, 33)
    assert mix((a, b, c), [5, 0, 2]).counts == (50, 0, 20)


def test_a_changed_mix_does_not_resume(tmp_path):
    a, b = (write(tmp_path / name, noise(20, size)) for name, size in (("a", 5), ("b", 6)))
    state = Order(mix([a, b], [1, 1])).plan().state_dict(3)
    assert Order(mix([a, b], [0.5, 0.5])).resume(state).steps() == 37
    for changed in (mix([b, a], [1, 1]), mix([a, b], [1, 3]), mix([a, b], [1, 1], length=50), tfrfs.Reader([a, b])):
        with pytest.raises(ValueError, match="has changed"):
            Order(changed).resume(state)


def test_bad_arguments_are_named(tmp_path):
    some, none = (tfrfs.Reader(write(tmp_path / str(count), noise(count, 5))) for count in (9, 0))
    for call, error, message in [
        (lambda: mix("train-*"), TypeError, "list of sources"),
        (lambda: mix(some), TypeError, "list of sources"),
        (lambda: mix([]), ValueError, "needs a source"),
        (lambda: mix([some], [0]), ValueError, "needs a source"),
        (lambda: mix([some, some], [1]), ValueError, "2 sources and 1 weights"),
        (lambda: mix([some], [-1]), ValueError, "negative"),
        (lambda: mix([some], [float("nan")]), ValueError, "finite"),
        (lambda: mix([some], ["1"]), TypeError, "number"),
        (lambda: mix([some, none], [1, 1]), ValueError, "no records"),
        (lambda: mix([some, some], [1, 1e-9]), ValueError, "would give no record"),
        (lambda: mix([some], length=0), ValueError, "length"),
        (lambda: mix([some], length=10**30), ValueError, "length"),
        (lambda: mix([mix([some])]), TypeError, "another"),
        (lambda: mix([some.map(len)]), TypeError, "transform="),
    ]:
        with pytest.raises(error, match=message):
            call()
