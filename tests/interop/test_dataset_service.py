"""gunicorn's workers commit uploads to SeaweedFS beside a compactor, an eraser, a follower and a trainer.

Processes are killed, and requests fail in bursts, in the ways of the fault sweep. With TFRFS_SOAK=all it has 16 workers
and 2,000 uploads. The faults and kills are seeded, but which request meets which is up to the scheduler.
"""

import contextlib
import http.client
import json
import os
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import psutil

import tfrfs
from tests.flask_server import form, gunicorn, part, post
from tests.interop.dataset_service import SECRET, files_of, lines_of, name_of
from tests.storage.stub_server import Reply
from tests.storage.sweep import PASSING, WAYS

WORKERS, UPLOADS, KILL_EVERY, KEPT_SECONDS = (
    (16, 2000, 25, 60) if os.environ.get("TFRFS_SOAK") == "all" else (4, 60, 5, 3)
)
ROLES = "compactor", "eraser", "follower", "trainer"
# The proxy cannot change a reply's body, as the sweep's stub also does.
FAULTS = {
    name: (way.status, way.body) if isinstance(way, Reply) else way
    for name, way in WAYS["s3"].items()
    if isinstance(way, Reply) or way in ("reset", "lose", "cut")
}


class Bursts:
    """A proxy's `fault`: now and then, the next few requests for one name fail in one way."""

    def __init__(self):
        self._rng, self._waiting, self.made = random.Random(0), {}, Counter()

    def __call__(self, request):
        name = request.method, request.target
        if name not in self._waiting and self._rng.random() < 0.02:
            self._waiting[name] = [self._rng.choice(sorted(FAULTS))] * self._rng.choice(PASSING)
        if not (burst := self._waiting.get(name)):
            return self._waiting.pop(name, None) or None
        self.made[way := burst.pop()] += 1
        return FAULTS[way]


class Processes:
    """The roles and gunicorn's workers, which are killed in turn and come back."""

    def __init__(self, environment):
        self._environment = os.environ | environment | {"PYTHONPATH": str(Path(__file__).parents[2])}
        self._rng, self._lock, self.killed = random.Random(0), threading.Lock(), Counter()
        self._roles = {role: self._start(role) for role in ROLES}

    def kill_one(self):
        with self._lock:
            if self.killed.total() % 2:
                role = ROLES[self.killed.total() // 2 % len(ROLES)]
                self._kill(role)
                self._roles[role] = self._start(role)
            else:
                role = "worker"
                with contextlib.suppress(psutil.NoSuchProcess):
                    self._rng.choice(psutil.Process(int(Path("pid").read_text())).children()).kill()
            self.killed[role] += 1

    def wait_for(self, is_reached):
        while not is_reached():
            assert all(process.poll() is None for process in self._roles.values()), "a role has failed"
            time.sleep(0.2)

    def close(self):
        with contextlib.ExitStack() as stack:
            for role in self._roles:
                stack.callback(self._kill, role)

    def _start(self, role):
        return subprocess.Popen([sys.executable, "-m", "tests.interop.dataset_service", role], env=self._environment)

    def _kill(self, role):
        self._roles[role].kill()
        assert self._roles[role].wait() == -9, f"the {role} has failed"


def send(port, upload, refusals):
    """Whether it was acknowledged. Most clients try until then, some give up, and some send it once more."""
    files, habit = files_of(upload), upload % 10
    body = form(*(part("file", data, name) for name, data in files.items()))
    wanted = 2 if habit == 1 else 1
    for _ in range(1 if habit == 2 else 20):
        try:
            status, reply = post(port, f"/?id=upload-{upload}", [body], length=len(body))
        except (OSError, http.client.HTTPException):
            refusals["no reply"] += 1
            continue
        if status != 200:
            refusals[json.loads(reply)["error"]] += 1
        elif not (wanted := wanted - 1):
            assert json.loads(reply) == {"files": len(files)}
            return True
    assert habit == 2, refusals
    return False


def public(names):
    return [name for name in names if not name.endswith("secret")]


def test_every_acknowledged_record_is_there_once(seaweed, watched, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    proxy, url = watched(seaweed)[0], seaweed / "uploads"
    dataset, refusals = tfrfs.Dataset(url, **seaweed.kw), Counter()
    with dataset.writer() as writer:
        writer.write_many(tfrfs.encode({"filename": name, "data": data}) for name, data in files_of(0).items())
    proxy.fault = bursts = Bursts()
    environment = {"DATASET": url, "ENDPOINT": proxy.url, "KEPT_SECONDS": str(KEPT_SECONDS)}
    service = (
        "--workers",
        str(WORKERS),
        "--timeout",
        "600",
        "--pid",
        "pid",
        "--preload",
        "tests.interop.dataset_service:app()",
    )

    def client(upload):
        if upload % KILL_EVERY == 0:
            processes.kill_one()
        proxy.log.clear()
        return send(port, upload, refusals)

    with contextlib.closing(Processes(environment)) as processes:
        with gunicorn(*service, may_write_files=True, **environment) as port, ThreadPoolExecutor(WORKERS) as clients:
            processes.wait_for(lambda: all(map(lines_of, ROLES)))
            acknowledged = [True, *clients.map(client, range(1, UPLOADS + 1))]
        last = max(commit.version for commit in dataset.history() if commit.operation == "append")
        processes.wait_for(lambda: lines_of("follower")[-1][0] == last and lines_of("trainer")[-1][0] > 1)
    proxy.fault = None

    dataset.remove(lambda record: SECRET in record)
    report, history = dataset.vacuum(timedelta(0)), dataset.history()
    stored = list(map(name_of, tfrfs.read(url, **seaweed.kw)))
    committed = [0, *(int(commit.id.removeprefix("upload-")) for commit in history if commit.id)]
    print(Counter(commit.operation for commit in history), processes.killed, bursts.made, refusals, sep="\n")
    print(f"{sum(acknowledged) - 1} acknowledged, {len(stored)} records, {len(lines_of('trainer'))} epochs")

    assert len(set(committed)) == len(committed)
    assert {upload for upload, is_acknowledged in enumerate(acknowledged) if is_acknowledged} <= set(committed)
    assert stored == public(name for upload in committed for name in files_of(upload))

    followed = lines_of("follower")
    assert public(name for _, names in followed for name in names) == stored
    assert max(Counter(name for _, names in followed for name in names).values()) == 1
    for version, names in lines_of("trainer"):
        assert len(set(names)) == len(names) == history[version - 1].records
        assert set(public(names)) == set(public(name for at, seen in followed if at <= version for name in seen))

    assert report.is_erased and not seaweed.pending_uploads() and tfrfs.verify(url, **seaweed.kw) == []
    files = seaweed.fs.cat([seaweed.path(name) for name in seaweed.names()])
    assert not [name for name, data in files.items() if SECRET in data]
    assert sum(name.endswith(".shard") for name in files) == len(dataset.files())
    assert processes.killed.keys() == {"worker", *ROLES} and len(bursts.made) > 3
