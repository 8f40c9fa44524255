"""PyTorch runs in processes of its own: forking is not safe once other tests have started TensorFlow's threads."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.reference import run_python, write

HERE = Path(__file__).parent


def test_loaders():
    cases = HERE / "torch_cases.py", HERE / "loader_cases.py"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *cases]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def run_ranks(phase, *args):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = [[sys.executable, HERE / "torch_rank.py", phase, str(rank), *args] for rank in range(2)]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) for command in commands]
    try:
        outputs = [rank.communicate(timeout=200)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    return [json.loads(output.splitlines()[-1]) for output in outputs]


@pytest.mark.parametrize("where, suffix, context", [("local", "tfrecord", "spawn"), ("s3", "gz", "fork")])
def test_two_gloo_ranks_with_two_workers_stop_and_resume(request, tmp_path_factory, where, suffix, context):
    place = request.getfixturevalue(where)
    for shard, (start, stop) in enumerate([(0, 5), (5, 5), (5, 420), (420, 503)]):
        write(place / f"{shard}.{suffix}", [b"%d" % n for n in range(start, stop)], chunk_size=100, **place.kw)
    args = tmp_path_factory.mktemp("job"), place.root, json.dumps(place.options), context
    wholes, stopped = zip(*run_ranks("stop", *args), strict=True)

    left_out = set()
    for epoch in range(3):
        seen = [[number for batch in whole[epoch] for number in batch] for whole in wholes]
        assert len(seen[0]) == len(seen[1]) == 251 and len({*seen[0], *seen[1]}) == 502
        assert seen[0] != sorted(seen[0])
        left_out |= set(range(503)) - {*seen[0], *seen[1]}
    assert len(left_out) == 3

    for whole, before, after in zip(wholes, stopped, run_ranks("resume", *args), strict=True):
        assert len(before[1]) == 13
        assert [before[0], before[1] + after[0], after[1]] == whole


def test_a_missing_extra_is_named():
    assert "tfrfs[torch]" in run_python("import sys; sys.modules['torch'] = None; import tfrfs.torch").stderr
