"""One of two ranks, which open a dataset one commit apart. Then it stops, and resumes after further commits."""

import json
import sys

import torch.distributed
from torchdata.stateful_dataloader import StatefulDataLoader

import tfrfs
import tfrfs.torch
from tests.dataset.support import add, batch


def main(kind, rank, url, meeting):
    versioned = tfrfs.Dataset(url)

    def commit(name):
        torch.distributed.barrier()
        if rank:
            add(versioned, batch(name, 10))
            versioned.remove([0])
            versioned.compact()
        torch.distributed.barrier()

    def make_loader():
        dataset = tfrfs.torch.Dataset(url, batch_size=4)
        if kind == "tfrfs":
            return tfrfs.torch.DataLoader(dataset, num_workers=2, persistent_workers=True)
        return StatefulDataLoader(dataset, batch_size=None, num_workers=2)

    torch.distributed.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=2)
    loader = None if rank else make_loader()
    commit("between the ranks")
    loader, seen = loader or make_loader(), []
    for step, records in enumerate(loader):
        seen += records
        if step == 2:
            state = loader.state_dict()
            break
    commit("after the checkpoint")
    loader = make_loader()
    if kind == "tfrfs":
        next(iter(loader))  # Its persistent workers start on the latest version.
    loader.load_state_dict(state)
    seen += [record for records in loader for record in records]
    loader.dataset.set_epoch(1)
    epochs = seen, [record for records in loader for record in records]
    print(json.dumps([[record.decode() for record in epoch] for epoch in epochs]))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), *sys.argv[3:])
