import itertools


def batches_of(plan, rank, items=lambda share: [number for array in share.numbers() for number in array.tolist()]):
    """A rank's batches in the order that a loader gives them: one from each worker in turn."""
    _, workers, size, _ = plan.topology
    lanes = [items(plan.share(rank, worker)) for worker in range(workers)]
    batched = [[lane[start : start + size] for start in range(0, len(lane), size)] for lane in lanes]
    return [batch for turn in itertools.zip_longest(*batched) for batch in turn if batch is not None]


def steps_of(plan, **options):
    """Each rank's batches."""
    return [batches_of(plan, rank, **options) for rank in range(plan.topology.world_size)]


def read(share):
    return list(map(int, share))


def flat(lists):
    return list(itertools.chain.from_iterable(lists))
