"""PyTorch runs in processes of its own: forking is not safe once other tests have started TensorFlow's threads."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tfrfs
from tests.reference import run_python, write

HERE = Path(__file__).parent
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def test_loaders():
    cases = [HERE / f"{name}_cases.py" for name in ("torch", "loader", "features", "cache")]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *cases]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def run_ranks(phase, *args):
    commands = [[sys.executable, HERE / "torch_rank.py", phase, str(rank), *args] for rank in range(2)]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | LOOPBACK) for command in commands]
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


def test_gloo_ranks_are_killed_and_resume_as_2_then_3_then_1(tmp_path, s3):
    records = [b"%d" % number for number in range(503)]
    write(tmp_path / "plain", records)
    url = write(s3 / "data.gz", records, chunk_size=100, **s3.kw)
    for world_size, workers, stop in [(2, 2, 17), (3, 1, 13), (1, 2, 0)]:
        job = [sys.executable, HERE / "elastic_rank.py", tmp_path, url, json.dumps(s3.options)]
        commands = ([*job, *map(str, (rank, world_size, workers, stop))] for rank in range(world_size))
        options = {"stdout": subprocess.PIPE, "env": os.environ | LOOPBACK, "start_new_session": True}
        ranks = [subprocess.Popen(command, **options) for command in commands]
        try:
            assert all(b"stalled\n" in rank.stdout if stop else rank.wait(200) == 0 for rank in ranks)
        finally:
            for rank in ranks:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(rank.pid, signal.SIGKILL)  # With its workers, and steps after the last checkpoint.
                rank.communicate()

    log = json.loads((tmp_path / "checkpoint.json").read_text())["log"]
    for name in ("global", "chunks", "mix"):
        seen = [number for step in log for number in step[name]]
        assert sorted(seen) == list(range(503)) != seen
    alone = list(map(int, tfrfs.Order(tfrfs.Reader(tmp_path / "plain"), seed=4).share()))
    assert [step["global"] for step in log] == [alone[start : start + 12] for start in range(0, 503, 12)]


def test_a_missing_extra_is_named():
    assert "tfrfs[torch]" in run_python("import sys; sys.modules['torch'] = None; import tfrfs.torch").stderr
