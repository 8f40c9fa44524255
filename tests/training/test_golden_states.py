"""Saved states of version 2 still give the records that followed them."""

import json
from pathlib import Path
from zlib import crc32

import pytest

import tfrfs
from tests.training.support import flat, steps_of

GOLDEN = Path(__file__).parents[1] / "golden"
CASES = json.loads((GOLDEN / "v2-states.json").read_text())


def order_of(case, **options):
    readers = [tfrfs.Reader(GOLDEN / "v2" / name, index=name != "restarts.gz", **options) for name in case["files"]]
    return tfrfs.Order(tfrfs.mix(readers, **case["mix"]) if "mix" in case else readers[0], **case["order"])


def digests(plan):
    """One for each rank, of all its records in order."""
    return [crc32(b"".join(flat(batches))) for batches in steps_of(plan, items=list)]


@pytest.mark.parametrize("name", CASES)
def test_a_state_resumes_on_its_own_layout_and_on_another(name):
    case = CASES[name]
    order, state = order_of(case), case["state"]
    same = order.resume(state, world_size=3, workers=2, batch_size=4)
    assert same.state_dict().items() >= state.items()
    assert digests(same) == case["same"]
    assert digests(order.resume(state, world_size=2, workers=3, batch_size=5)) == case["other"]
