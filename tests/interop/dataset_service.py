"""An upload service on one dataset, and the programs that run beside it. Each is a process of its own.

`python -m tests.interop.dataset_service ROLE` runs one until it is killed. It adds a line to the file ROLE for each
piece of work, and goes on from that file when it is started again.
"""

import itertools
import json
import os
import random
import sys
import time
from datetime import timedelta
from pathlib import Path

import tfrfs
from tests.storage.credentials import refreshing_session
from tfrfs.storage.retry import ExpiredError

SECRET = b"to be erased"
# What a role may meet, and then simply tries again: a lost race, a vacuumed version, or credentials refused thrice.
EXPECTED = tfrfs.ConflictError, tfrfs.ExpiredVersionError, tfrfs.MissingShardError, ExpiredError


def files_of(upload):
    """By name. One in ten holds the secret."""
    rng = random.Random(upload)
    names = [f"{upload}-{number}{'-secret' * (rng.random() < 0.1)}" for number in range(rng.randint(1, 3))]
    return {name: rng.randbytes(rng.randint(0, 3000)) + SECRET * name.endswith("secret") for name in names}


def name_of(record):
    """It also checks the content."""
    row = tfrfs.decode(record)
    name = row["filename"][0].decode()
    assert row["data"] == [files_of(int(name.partition("-")[0]))[name]]
    return name


def lines_of(role):
    """A kill may have cut the last."""
    return [json.loads(line) for line in Path(role).read_text().split("\n")[:-1]] if Path(role).exists() else []


def the_dataset():
    session = refreshing_session(itertools.repeat(None), first=None)  # SeaweedFS takes no token.
    options = {"endpoint_url": os.environ["ENDPOINT"], "session": session}
    return tfrfs.Dataset(os.environ["DATASET"], storage_options=options)


def app():
    import flask

    import tfrfs.flask

    service, dataset = flask.Flask(__name__), the_dataset()

    @service.post("/")
    def upload():
        try:
            return {"files": tfrfs.flask.ingest(flask.request, dataset, id=flask.request.args["id"])}
        except Exception as error:
            return {"error": type(error).__name__, "message": str(error)}, 503

    return service


def compactor(dataset):
    yield dataset.compact(max_bytes=100_000)


def eraser(dataset):
    yield dataset.remove(lambda record: SECRET in record)
    yield len(dataset.vacuum(timedelta(seconds=float(os.environ["KEPT_SECONDS"]))).deleted)


def follower(dataset):
    after = max((version for version, _ in lines_of("follower")), default=0)
    for version, records in dataset.follow(after):
        yield version, list(map(name_of, records))


def trainer(dataset):
    """Half an epoch, a checkpoint, and the other half in a new object, which others' commits must not disturb."""
    import tfrfs.torch

    version = dataset.version
    data = tfrfs.torch.Dataset(dataset.at(version), transform=name_of, seed=version)
    names = [name for _, name in zip(range(len(data) // 2), data, strict=False)]
    state = json.loads(json.dumps(data.state_dict()))
    resumed = tfrfs.torch.Dataset(dataset, transform=name_of, seed=version)
    resumed.load_state_dict(state)
    yield version, names + list(resumed)


def main(role):
    dataset = the_dataset()
    with open(role, "a", buffering=1) as log:
        log.truncate(Path(role).read_bytes().rfind(b"\n") + 1)
        while True:
            try:
                for line in globals()[role](dataset):
                    log.write(json.dumps(line) + "\n")
            except EXPECTED as error:
                print(role, repr(error), flush=True)
            time.sleep(0.3)


if __name__ == "__main__":
    main(sys.argv[1])
