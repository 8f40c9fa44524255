"""One of 100,000 packed files on S3 (SeaweedFS), at 30 ms a request and 25 MB/s, against fsspec's zip://."""

import itertools
import zipfile

import fsspec
import numpy as np
import s3fs

import tfrfs
from tests import servers


def run(bench):
    count, random = bench.size(100_000), np.random.default_rng(0)
    names = [f"class-{number % 1000:03d}/image-{number:06d}.jpg" for number in range(count)]
    files = {name: random.bytes(size) for name, size in zip(names, random.integers(1000, 4000, count), strict=True)}
    with zipfile.ZipFile(bench.folder / "files.zip", "w") as archive:  # Stored, not deflated, as the shard is plain.
        for name, data in files.items():
            archive.writestr(name, data)
    with servers.seaweedfs(bench.folder) as direct, servers.slowed(direct) as slow:
        s3fs.S3FileSystem(**direct).put_file(str(bench.folder / "files.zip"), "bkt/files.zip")
        with tfrfs.Writer("s3://bkt/files.tfrecord", key="filename", storage_options=direct) as writer:
            writer.write_many(tfrfs.encode({"filename": name, "data": data}) for name, data in files.items())
        wanted = [names[number] for number in random.integers(0, count, 32)]

        # By default s3fs reads 50 MiB ahead. With 64 KiB, one request has both a member's header and its data.
        ours = "tfrfs://{}::s3://bkt/files.tfrecord", slow
        peer = "zip://{}::s3://bkt/files.zip", slow | {"default_block_size": 64 << 10}
        default_peer = peer[0], slow

        def cold(url, options):
            turns = itertools.cycle(wanted)

            def read_one():
                with fsspec.open(url.format(name := next(turns)), s3=options) as file:
                    assert file.read() == files[name]

            read_one()  # Each side starts with a client and a connection.
            return read_one

        def warm(url, options):
            fs = fsspec.url_to_fs(url.format(""), s3=options)[0]
            fs.ls("")

            def read_each():
                assert all(fs.cat_file(name) == files[name] for name in wanted)

            return read_each

        def listing(url, options):
            def list_one():
                assert len(fsspec.url_to_fs(url.format(""), s3=options)[0].ls("class-007")) == count // 1000

            return list_one

        peers = {"zip://": cold(*peer)}
        job = f"S3: open and read one of {count:,} files"
        shown = {"zip:// with defaults": cold(*default_peer)}
        bench.race(job, cold(*ours), peers, shown=shown, amount=1, unit="files/s", target=2)
        job = "S3: read a file, once open"
        bench.race(job, warm(*ours), {"zip://": warm(*peer)}, amount=len(wanted), unit="files/s", rounds=3)
        job = "S3: open and list one folder"
        bench.race(job, listing(*ours), {"zip://": listing(*peer)}, amount=1, unit="listings/s", rounds=3)
