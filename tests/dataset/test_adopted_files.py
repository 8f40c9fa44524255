"""Adopted shards that other programs have changed, and ones with permissions of their own."""

import os
import stat

import pytest

import tfrfs
from tests.dataset.support import NOW, add
from tests.read.test_keys import write


@pytest.mark.parametrize("is_changed", [True, False])
def test_a_vacuum_spares_a_shard_that_was_rewritten_with_the_same_size_and_ends(tmp_path, is_changed):
    shard, dataset = write(tmp_path / "set/a.tfrecord", range(1000, 1500)), tfrfs.Dataset(tmp_path / "set")
    add(dataset, [b"new"], "w")
    other = write(tmp_path / "b", [*range(1000, 1200), 9999 if is_changed else 1200, *range(1201, 1500)])
    shard.write_bytes(other.read_bytes())
    os.utime(shard, (1, 1))
    assert dataset.vacuum(NOW).foreign == [str(shard)] * is_changed
    assert shard.exists() == is_changed


def test_a_vacuum_erases_the_keys_of_a_shard_that_was_deleted_by_hand(tmp_path):
    shard, dataset = write(tmp_path / "a.tfrecord", ["secret", "kept"], key="id"), tfrfs.Dataset(tmp_path)
    dataset.remove([0])
    shard.unlink()
    assert dataset.vacuum(NOW).is_erased and not (tmp_path / ".tfrfs/a.tfrecord.idx").exists()
    assert not dataset.vacuum(NOW).deleted


def test_compaction_makes_no_record_less_private(tmp_path):
    for number, mode in enumerate([0o644, 0o644, 0o600, 0o600]):
        write(tmp_path / f"{number}.tfrecord", [number]).chmod(mode)
    dataset = tfrfs.Dataset(tmp_path)
    assert dataset.compact() == 2
    assert [stat.S_IMODE(os.stat(file).st_mode) for file in dataset.files()] == [0o644, 0o600]
