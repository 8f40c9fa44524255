"""One rank of a job that trains on several sources at once, logs each step, and stalls at `stop` to be killed."""

import itertools
import json
import signal
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import tfrfs.torch

GLOBAL_BATCH = 12


def loaders(folder, url, options, world_size, workers):
    batching, remote = {"batch_size": GLOBAL_BATCH // world_size}, {"storage_options": json.loads(options)}
    common = {"transform": int, "seed": 4, "buffer_size": 5000}
    mixed = tfrfs.mix([tfrfs.Reader(folder / "plain")[:400], tfrfs.Reader(url, **remote)[400:]])
    return {
        "global": tfrfs.torch.DataLoader(
            tfrfs.torch.Dataset(folder / "plain", **common), **batching, num_workers=workers
        ),
        "chunks": tfrfs.torch.DataLoader(tfrfs.torch.Dataset(url, **common, **batching, **remote), num_workers=workers),
        "mix": tfrfs.torch.DataLoader(tfrfs.torch.Dataset(mixed, **common), **batching, num_workers=workers),
    }


def main(folder, url, options, rank, world_size, workers, stop):
    folder, (rank, world_size, workers, stop) = Path(folder), map(int, (rank, world_size, workers, stop))
    store = f"file://{folder}/{world_size}.store"
    dist.init_process_group("gloo", store, rank=rank, world_size=world_size, timeout=timedelta(seconds=90))
    named, checkpoint = loaders(folder, url, options, world_size, workers), folder / "checkpoint.json"
    saved = json.loads(checkpoint.read_text()) if checkpoint.exists() else {"log": [], "states": {}}
    for name, state in saved["states"].items():
        named[name].load_state_dict(state)
    for step, batches in enumerate(itertools.zip_longest(*named.values()), 1):
        gathered = {}
        for name, batch in zip(named, batches, strict=True):
            mine = torch.as_tensor(batch)
            everyone = [torch.empty_like(mine) for _ in range(world_size)]
            dist.all_gather(everyone, mine)  # Ranks that were out of step would hang or fail here.
            gathered[name] = torch.cat(everyone).tolist()
        saved["log"].append(gathered)
        saved["states"] = {name: loader.state_dict() for name, loader in named.items()}
        if rank == world_size - 1 and (step % 5 == 0 or not stop):  # Any rank's state serves.
            checkpoint.write_text(json.dumps(saved))
        if step == stop:
            print("stalled", flush=True)
            signal.pause()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
