"""Shards that other processes staged, given to more than one commit."""

import pytest

import tfrfs
from tests.dataset.support import batch


def stage(staging, name):
    with staging.writer() as writer:
        writer.write_many(batch(name))
    return writer.shards


@pytest.mark.parametrize("mode", ["a", "x"])
@pytest.mark.parametrize(("id", "with_more"), [("retry", False), (None, True)])
def test_a_committed_shard_is_neither_added_again_nor_deleted(memory, mode, id, with_more):
    dataset = tfrfs.Dataset(memory.root)
    staging = dataset.staging(mode)
    dataset.commit(staging, first := stage(staging, "a"))
    with pytest.raises(ValueError, match="committed already"):
        dataset.commit(staging, first + stage(staging, "b") * with_more, id=id)
    assert list(tfrfs.read(dataset)) == batch("a")


def test_a_duplicate_id_deletes_no_shard_of_another_commit(memory):
    dataset = tfrfs.Dataset(memory.root)
    staging = dataset.staging()
    dataset.commit(staging, first := stage(staging, "a"), id="a")
    dataset.commit(staging, stage(staging, "b"), id="b")
    assert dataset.commit(staging, first, id="b").is_duplicate
    assert list(tfrfs.read(dataset)) == batch("a") + batch("b")
