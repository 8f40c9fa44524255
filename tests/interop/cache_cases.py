"""Run by test_torch.py."""

from torch.utils.data import DataLoader

import tfrfs.torch
from tests.cache.support import downloads, make, space_taken


def test_a_second_epoch_with_new_workers_makes_no_request(s3, watched, tmp_path):
    records = make(s3 / "{shard}.gz", 1200, per_shard=300, **s3.kw)
    proxy, seen = watched(s3)
    dataset = tfrfs.torch.Dataset(seen.root, cache=tmp_path, cache_size=4 << 20, batch_size=100, **seen.kw)
    loader, epochs = DataLoader(dataset, batch_size=None, num_workers=2), []
    for epoch in range(2):
        first = downloads(proxy)
        dataset.set_epoch(epoch)
        epochs.append([record for batch in loader for record in batch])
    assert 0 < len(first) < 40 and not proxy.log
    assert epochs[0] != epochs[1] and sorted(epochs[0]) == sorted(epochs[1]) == sorted(records)
    assert space_taken(tmp_path) <= 4 << 20
