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


def dataset_states(state: Mapping[str, Any]) -> tuple[list[Mapping[str, Any]], bool]:
    """Of a `StatefulDataLoader`'s state: each worker's dataset's, and whether the loop had ended. Others stay whole."""
    if not isinstance(state, Mapping) or "_iterator_finished" not in state:
        return [state], False
    if "_snapshot" not in state:
        return [state["dataset_state"]], state["_iterator_finished"]
    if state["_steps_since_snapshot"]:
        raise ValueError("cannot resume: the state was saved between two snapshots, so only a StatefulDataLoader can")
    workers = sorted(state["_snapshot"]["_worker_snapshots"].values(), key=lambda worker: worker["worker_id"])
    return [worker["dataset_state"] for worker in workers], state["_iterator_finished"]


def drop_workers(loader: DataLoader[Any]) -> None:
    """Make the next pass start new workers, even if they are persistent."""
    loader._iterator = None
