"""A checkpoint resumes on the version that it was saved on."""

import json

import pytest

import tfrfs
from tests.dataset.support import NOW, add, batch
from tests.reference import write


def as_saved(state):
    return json.loads(json.dumps(state))


def test_an_order_resumes_on_its_own_version(tmp_path):
    dataset = tfrfs.Dataset(tmp_path)
    add(dataset, batch("a", 50))
    order = tfrfs.Order(tfrfs.Reader(dataset))
    epoch, state, settings = list(order.plan().share().records()), order.plan().state_dict(20), order.settings
    add(dataset, batch("b"))
    dataset.remove([0])
    later = tfrfs.Order(tfrfs.Reader(dataset))
    assert list(later.resume(as_saved(state)).share().records()) == epoch[20:] and later.reader.version == 1
    later = tfrfs.Order(tfrfs.Reader(dataset))
    later.check(as_saved(settings))
    assert list(later.share().records()) == list(order.share().records())
    for fixed in (tfrfs.Reader(dataset, version=2), tfrfs.Reader(dataset)[:]):
        with pytest.raises(ValueError, match="open it with version=1"):
            tfrfs.Order(fixed).resume(state)
    dataset.vacuum(NOW)
    with pytest.raises(tfrfs.ExpiredVersionError):
        tfrfs.Order(tfrfs.Reader(dataset)).resume(state)


def test_a_mix_of_a_dataset_a_file_and_a_folder_that_is_adopted_later(tmp_path):
    sources = [tmp_path / name for name in ("set", "file", "folder")]
    add(tfrfs.Dataset(sources[0]), batch("a", 30))
    write(sources[1], batch("b", 20))
    write(sources[2] / "c-0", batch("c", 10))
    plan = tfrfs.Order(tfrfs.mix(sources)).plan()
    epoch, state = list(plan.share().records()), as_saved(plan.state_dict(25))
    for folder in sources[::2]:
        add(tfrfs.Dataset(folder), batch("later", 40))
    assert list(tfrfs.Order(tfrfs.mix(sources)).resume(state).share().records()) == epoch[25:]


def test_another_dataset_is_still_refused(tmp_path):
    for name in "ab":
        add(tfrfs.Dataset(tmp_path / name), batch(name))
    state = tfrfs.Order(tfrfs.Reader(tmp_path / "a")).plan().state_dict()
    add(tfrfs.Dataset(tmp_path / "b"), batch("c"))
    order = tfrfs.Order(tfrfs.Reader(tmp_path / "b"))
    with pytest.raises(ValueError, match="has changed"):
        order.resume(state)
    assert order.reader.version == 2
