"""States that are saved on one layout and resumed on another."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfrfs
from tests.reference import noise, write
from tests.training.support import batches_of, flat, read, steps_of
from tests.training.test_order import SHUFFLES, Described, numbers, readers  # noqa: F401
from tfrfs import Order, mix

LAYOUTS = st.fixed_dictionaries(
    {
        "world_size": st.integers(1, 5),
        "workers": st.integers(1, 3),
        "batch_size": st.sampled_from([1, 4, 7]),
        "drop_last": st.booleans(),
    }
)


def saved(plan, steps):
    return json.loads(json.dumps(plan.state_dict(steps)))


@settings(max_examples=120, derandomize=True, deadline=None)
@given(
    counts=st.lists(st.integers(0, 90), min_size=1, max_size=6),
    shuffle=st.sampled_from(SHUFFLES),
    forward_only=st.booleans(),
    is_mix=st.booleans(),
    exact=st.booleans(),
    epoch=st.integers(0, 50),
    buffer_size=st.sampled_from([3000, 1 << 20]),
    lives=st.lists(st.tuples(LAYOUTS, st.floats(0, 1)), min_size=2, max_size=5),
)
def test_any_layouts_in_a_row_give_each_record_once(
    counts, shuffle, forward_only, is_mix, exact, epoch, buffer_size, lives
):
    source = Described([*counts, 5], chunk_size=300, forward_only=forward_only)
    if is_mix:
        source = mix([source, Described([30])])
    order = Order(source, shuffle=shuffle, exact=exact, buffer_size=buffer_size)
    seen, state = [], None
    for life, (layout, part) in enumerate(lives, 1):
        layout["drop_last"] &= not exact
        plan = order.resume(state, **layout) if state else order.plan(epoch, **layout)
        ranks = steps_of(plan)
        assert [plan.steps(rank) for rank in range(len(ranks))] == list(map(len, ranks))
        sizes = [list(map(len, batches)) for batches in ranks]
        assert max(map(sum, sizes)) - min(map(sum, sizes)) <= 1 if exact else sizes == sizes[:1] * len(sizes)
        assert all(sum(size < layout["batch_size"] for size in each) <= (not layout["drop_last"]) for each in sizes)

        steps = max(map(len, ranks)) if life == len(lives) else int(part * len(ranks[0]))
        seen += flat(flat(batches[:steps] for batches in ranks))
        state = saved(plan, steps)
        assert steps_of(order.resume(state, **layout)) == [batches[steps:] for batches in ranks]

    assert len(set(seen)) == len(seen) and set(seen) <= set(range(len(source)))
    step = layout["world_size"] * (layout["batch_size"] if layout["drop_last"] else 1)
    assert len(source) - len(seen) < (1 if exact else step)


@pytest.mark.parametrize("is_mix", [False, True])
def test_the_global_order_has_the_same_global_batches_on_every_layout(is_mix):
    source = mix([Described([900]), Described([103])], [1, 2]) if is_mix else Described([1003])
    order = Order(source, shuffle="global", seed=5)
    expected, state = batches_of(order.plan(2, batch_size=24), 0), None
    for life, (world_size, workers) in enumerate([(2, 2), (3, 1), (8, 3), (1, 4), (6, 2)]):
        layout = {"world_size": world_size, "workers": workers, "batch_size": 24 // world_size}
        for plan, first in [(order.plan(2, **layout), 0)] + (
            [(order.resume(state, **layout), 7 * life)] if state else []
        ):
            *whole, last = map(flat, zip(*steps_of(plan), strict=True))
            assert whole == expected[first:-1]
            assert last == expected[-1][: 19 - 19 % world_size]
        state = saved(plan, 7)


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("kind", ["plain", "gz", "bz2"])
def test_the_records_read_are_those_numbered(readers, kind, shuffle):  # noqa: F811
    order = Order(readers[kind], shuffle=shuffle, buffer_size=30_000)
    plan = order.plan(1, world_size=2, workers=2, batch_size=9)
    for world_size, workers in [(3, 2), (1, 1), (1, 3)]:
        plan = order.resume(saved(plan, 31), world_size=world_size, workers=workers, batch_size=5)
        assert steps_of(plan, items=read) == steps_of(plan) != [[]] * world_size


def test_with_no_shuffle_workers_keep_the_order_of_the_files_and_the_gap_moves():
    order, left_out = Order(Described([103]), shuffle=False), Counter()
    for epoch in range(103):
        seen = flat(flat(steps_of(order.plan(epoch, world_size=4, workers=3, batch_size=5))))
        assert seen == sorted(seen) and (epoch or seen == list(range(100)))
        left_out.update(set(range(103)) - set(seen))
    assert left_out == dict.fromkeys(range(103), 3)


def test_an_epoch_ends_in_its_own_order_where_another_would_suit():
    local, remote = Order(Described([500])), Order(Described([500], chunk_size=300))
    assert (local.shuffle, remote.shuffle) == ("global", "chunks")
    for before, after in ((local, remote), (remote, local)):
        plan = before.plan(workers=2, batch_size=10)
        assert steps_of(after.resume(saved(plan, 9), workers=2, batch_size=10)) == [batches_of(plan, 0)[9:]]


def test_a_state_stays_small_and_a_billion_records_resume():
    order = Order(Described([1_000_000] * 1000), shuffle="global")
    plan = order.plan(world_size=512, workers=8, batch_size=32)
    for world_size in (384, 1024, 7):
        plan = order.resume(saved(plan, 1001), world_size=world_size, workers=4, batch_size=32)
    assert plan.state_dict()["done"] == [[0, 1001 * 32 * (512 + 384 + 1024)]]
    assert len(next(plan.share(6, 3).numbers())) == 4096


def test_a_resume_on_more_workers_fetches_about_what_is_left(s3, watched):
    write(s3 / "data.gz", noise(3000, 2000), chunk_size=4000, **s3.kw)
    proxy, place = watched(s3)
    order = Order(tfrfs.Reader(place.root, **place.kw), buffer_size=300_000)
    plan = order.resume(saved(order.plan(world_size=2, batch_size=10), 75), world_size=3, batch_size=10)
    proxy.log.clear()
    assert sum(len(list(plan.share(rank))) for rank in range(3)) == 1500
    assert 3e6 < sum(request.received for request in proxy.log) < 4.4e6


@pytest.mark.parametrize(
    "change, message",
    [
        ({"version": 3}, "upgrade"),
        ({"seed": 1}, "seed was 1"),
        ({"shuffle": False}, "shuffle was False"),
        ({"steps": -1}, "damaged: steps"),
        ({"workers": "2"}, "damaged: workers"),
        ({"done": [[0, 501]]}, "damaged"),
        ({"turns": "all"}, "damaged"),
        ({"sources": []}, "damaged"),
        ({"worker": 0, "position": 5}, "of one worker"),
    ],
)
def test_a_bad_state_is_refused(change, message):
    order = Order(Described([500], chunk_size=300))
    with pytest.raises(ValueError, match=message):
        order.resume(order.plan(workers=2).state_dict(3) | change)
