"""All that tfrfs knows of the insides of PyTorch's and torchdata's loaders. Tests fail if any of it moves."""

import sys
import traceback
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from tfrfs.training.passes import Pass


def loader_batching() -> tuple[int, bool]:
    """The `batch_size` and `drop_last` of the loader that is asking for an item now, if one is.

    PyTorch tells an iterable dataset neither, and without them workers cannot get whole batches, or take turns.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_qualname == "_IterableDatasetFetcher.fetch":
            fetcher, indices = frame.f_locals.get("self"), frame.f_locals.get("possibly_batched_index")
            if fetcher is None or not indices:
                break
            # A dataset that wraps this one may give other items than it takes, so its short batch is not ours.
            return len(indices), fetcher.drop_last and isinstance(fetcher.dataset_iter, Pass)
    return 1, False


def dataset_states(state: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The state of each worker's dataset if `state` is a `StatefulDataLoader`'s, or else `state` itself."""
    if not isinstance(state, Mapping):
        return [state]
    if "_snapshot" not in state:
        return [state.get("dataset_state", state)]
    if state["_steps_since_snapshot"]:
        raise ValueError("cannot resume: the state was saved between two snapshots, so only a StatefulDataLoader can")
    workers = state["_snapshot"]["_worker_snapshots"].values()
    return [worker["dataset_state"] for worker in sorted(workers, key=lambda worker: worker["worker_id"])]


def drop_workers(loader: DataLoader[Any]) -> None:
    """Make the next pass start new workers, even if they are persistent."""
    loader._iterator = None
