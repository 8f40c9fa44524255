"""A shuffled, decoded epoch from S3 with a local cache, beside litdata and WebDataset: the first, and a later one.

SeaweedFS is behind a proxy that adds 30 ms to each request and caps each connection at 25 MB/s. Each loader has its own
format, uncompressed, in as many shards, and runs with its best number of workers. The first epoch includes opening the
dataset and starting the workers. The records are sorted by label, so the batches also show how well each one mixes.
"""

import contextlib
import functools
import gc
import multiprocessing
import os
import shutil
import sys
import time
import warnings

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"  # It is read on import.

import litdata
import numpy as np
import pyarrow as pa
import s3fs
import torch
import webdataset
from litdata.streaming import Cache, downloader
from torch.utils.data import DataLoader
from webdataset.cache import url_to_cache_name

import tfrfs
import tfrfs.arrow
import tfrfs.torch
from tests import servers
from tfrfs.parallel import usable_cores
from tfrfs.training.order import DEFAULT_BUFFER_SIZE

SHARDS = 16
LABELS = 100
ROUNDS = 3
FORK = multiprocessing.get_context("fork")


class Workload:
    """Records of an id and a vector of floats, stored in each contender's format."""

    def __init__(self, name, count, width, batch, options):
        self.root, self.batch, self.options = f"{servers.BUCKET}/{width}", batch, options
        self.name, self.values = name, np.random.default_rng(0).random((count, width), np.float32)
        self.schema = pa.schema({"id": pa.int64(), "values": pa.list_(pa.float32(), width)})

    def store(self, folder, direct):
        shards = np.array_split(np.arange(len(self.values)), SHARDS)
        for name in ("litdata", "webdataset"):
            (folder / name).mkdir(parents=True)
        chunks = Cache(str(folder / "litdata"), chunk_size=len(shards[0]))
        for number, ids in enumerate(shards):
            lists = pa.FixedSizeListArray.from_arrays(self.values[ids].ravel(), self.values.shape[1])
            table = pa.table([ids, lists], self.schema)
            tfrfs.arrow.write(f"s3://{self.root}/tfrfs/{number:02d}.tfrecord", table, storage_options=direct)
            with webdataset.TarWriter(str(folder / f"webdataset/{number:02d}.tar"), encoder=False, mtime=0) as tar:
                for each in ids.tolist():
                    chunks[each] = {"id": each, "values": self.values[each]}
                    tar.write({"__key__": str(each), "bin": self.values[each].tobytes()})  # One member is fastest.
        chunks.done()
        chunks.merge()
        fs = s3fs.S3FileSystem(**direct)
        for path in folder.glob("*/*"):
            fs.pipe_file(f"{self.root}/{path.relative_to(folder)}", path.read_bytes())
        shutil.rmtree(folder)
        # WebDataset fetches signed URLs with curl, which starts far sooner than any S3 client.
        signer = s3fs.S3FileSystem(**self.options, config_kwargs={"signature_version": "s3v4"})
        self.tars = [signer.url(f"{self.root}/webdataset/{number:02d}.tar") for number in range(SHARDS)]

    def tfrfs(self, cache, **loading):
        batching = {"batch_size": self.batch, "batch_transform": tfrfs.torch.Decoder(self.schema)}
        dataset = tfrfs.torch.Dataset(f"s3://{self.root}/tfrfs", cache=cache, storage_options=self.options, **batching)
        return DataLoader(dataset, batch_size=None, **loading)

    def litdata(self, cache, **loading):
        dataset = litdata.StreamingDataset(
            f"s3://{self.root}/litdata",
            cache_dir=cache,
            shuffle=True,
            max_cache_size="50GB",
            max_pre_download=SHARDS,
            storage_options={"endpoint_url": self.options["endpoint_url"]},
        )
        return litdata.StreamingDataLoader(dataset, batch_size=self.batch, **loading)

    def webdataset(self, cache, **loading):
        def decode(samples):
            values = np.frombuffer(bytearray().join(sample["bin"] for sample in samples), np.float32)
            return {"id": np.array([int(s["__key__"]) for s in samples]), "values": values.reshape(len(samples), -1)}

        dataset = webdataset.WebDataset(self.tars, shardshuffle=SHARDS, cache_dir=cache, url_to_name=url_to_cache_name)
        mixed = dataset.shuffle(DEFAULT_BUFFER_SIZE // self.values[0].nbytes)
        return DataLoader(mixed.batched(self.batch, collation_fn=decode), batch_size=None, **loading)

    def epoch(self, loader):
        """Each contender must deliver every record once, as tensors. Returns the ids of each batch."""
        batches, width = [], self.values.shape[1]
        for batch in loader:
            batches.append(ids := batch["id"].numpy().copy())
            assert batch["values"].shape == (len(ids), width)
            assert np.array_equal(batch["values"][:, :: width - 1].numpy(), self.values[ids, :: width - 1])
        assert np.array_equal(np.sort(np.concatenate(batches)), np.arange(len(self.values)))
        return batches

    def mixing(self, batches):
        """Distinct labels in a full batch, as a part of what a perfect shuffle gives."""
        count = len(self.values)

        def labels(batches):
            return np.mean([len(set(ids * LABELS // count)) for ids in batches if len(ids) == self.batch])

        rng = np.random.default_rng(0)
        return labels(batches) / labels(rng.choice(count, self.batch, replace=False) for _ in range(200))


@contextlib.contextmanager
def job(work, contender, workers, cache):
    """A function that runs the next epoch, in a new process: litdata's fastest downloader cannot be forked."""

    def serve():
        loader = getattr(work, contender)(str(cache), num_workers=workers, persistent_workers=workers > 0)
        while theirs.recv():
            theirs.send(work.epoch(loader))
        del loader
        sys.exit()

    def epoch():
        ours.send(True)
        return ours.recv()

    cache.mkdir(parents=True, exist_ok=True)
    ours, theirs = FORK.Pipe()
    (process := FORK.Process(target=serve)).start()
    theirs.close()
    try:
        yield epoch
        ours.send(False)
        process.join(10)
    finally:
        process.kill()


def race(bench, work):
    caches, cores = bench.folder / "caches", min(usable_cores(), 8)
    # WebDataset has one connection for each worker, so it needs many.
    choices = {"tfrfs": (0, cores), "litdata": (0, cores), "webdataset": (cores, 8)}
    size = {"amount": work.values.nbytes / 1e6, "unit": "MB/s", "target": 2, "rounds": ROUNDS}
    with contextlib.ExitStack() as jobs:

        def reset():
            jobs.close()
            shutil.rmtree(caches, ignore_errors=True)

        def begin(name, workers):
            epoch = jobs.enter_context(job(work, name, workers, caches / name))
            epoch()
            return epoch

        def seconds(name, workers):
            reset()
            start, epoch, middle = time.perf_counter(), begin(name, workers), time.perf_counter()
            epoch()
            return middle - start, time.perf_counter() - middle

        best = {
            name: np.take(counts, np.argmin([seconds(name, count) for count in counts], axis=0)).tolist()
            for name, counts in choices.items()
        }
        first = {name: functools.partial(begin, name, workers[0]) for name, workers in best.items()}
        bench.race(f"first epoch from S3, {work.name}", first.pop("tfrfs"), first, reset=reset, **size)
        reset()
        later = {name: begin(name, workers[1]) for name, workers in best.items()}
        for name, epoch in later.items():
            unit = f"of ideal, with {best[name][1]} workers"
            least = 0.9 if name == "tfrfs" else None
            bench.figure(f"mixing, {LABELS} labels, {work.name}, {name}", work.mixing(epoch()), unit, at_least=least)
        bench.race(f"cached epoch from S3, {work.name}", later.pop("tfrfs"), later, **size)
        reset()


def run(bench):
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # The proxy has no TLS, and litdata no keyword for this.
    tfrfs.torch.Decoder()  # Its kernels load once, as the peers' libraries do.
    with servers.seaweedfs(bench.folder) as direct, servers.slowed(direct) as slow:
        for name, count, width, batch in (("2 kB", 64_000, 512, 256), ("100 kB", 4000, 25_000, 64)):
            work = Workload(name, max(bench.size(count), 8 * batch), width, batch, slow)
            work.store(bench.folder / "staged", direct)
            s3fs.S3FileSystem.clear_instance_cache()  # Or else each job would try to close this process's clients.
            gc.collect()
            race(bench, work)
