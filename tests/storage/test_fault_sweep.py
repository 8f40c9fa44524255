"""Each request of each operation fails in turn, in each way and in bursts, on S3 and GCS, with and without TLS.

Success must mean exactly the new content with a fitting index. Failure must mean the old or the new content, whole, and
a typed error. Nothing may leak. A seeded sample runs by default, and all of it with TFRFS_SWEEP=all.
"""

import asyncio
import contextlib
import importlib.util
import os
import random
import ssl
import time

import aiohttp
import fsspec.asyn
import pytest

from tests.storage import sweep
from tests.storage.credentials import RenewableToken, refreshing_session
from tests.storage.gcs_stub import gcs_stub
from tests.storage.s3_stub import s3_stub
from tests.storage.stub_server import certificates

SAMPLE = 8
ONE_REQUEST = {"s3": 5 << 20, "gs": 8 << 20}


@pytest.fixture(scope="module")
def stubs():
    async def connector(authority):
        return aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=authority))

    with certificates() as (context, authority), contextlib.ExitStack() as stack:
        s3, gs = ([stack.enter_context(stub(tls)) for tls in (None, context)] for stub in (s3_stub, gcs_stub))
        for stub in s3:
            session = refreshing_session(iter(lambda: "fresh", None))
            stub.options = {"endpoint_url": stub.url, "session": session, "client_kwargs": {"verify": authority}}
        for stub in gs:
            trusting = fsspec.asyn.sync(fsspec.asyn.get_loop(), connector, authority)
            stub.options |= {"token": RenewableToken(), "session_kwargs": {"connector": trusting}}
        yield {"s3": s3, "gs": gs}


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """Back-off is instant, and ends after seven or eight tries."""
    monkeypatch.setenv("TFRFS_RETRY_SECONDS", "8")
    if importlib.util.find_spec("tfrfs.storage.retry"):
        monkeypatch.setattr("tfrfs.storage.retry.sleep", lambda seconds: None)
        monkeypatch.setattr("tfrfs.storage.s3_reads._PAUSE_SECONDS", -1)  # Or one refusal would hide the short way.
    else:  # In 0.1.0, each layer waits by itself.
        real = asyncio.sleep
        monkeypatch.setattr(asyncio, "sleep", lambda seconds: real(0))
        monkeypatch.setattr(time, "sleep", lambda seconds: None)


@pytest.mark.parametrize("name", sweep.operations("small", 0))
@pytest.mark.parametrize("size", ["small", "multipart"])
@pytest.mark.parametrize("scheme", ONE_REQUEST)
def test_sweep(stubs, scheme, size, name):
    trial = sweep.Trial(scheme, stubs[scheme], sweep.operations(size, ONE_REQUEST[scheme])[name])
    cases, violations = list(trial.cases()), []
    if os.environ.get("TFRFS_SWEEP") != "all":
        cases = random.Random(f"{scheme} {size} {name}").sample(cases, SAMPLE)
    for case in cases:
        try:
            trial.run(case)
        except sweep.Violation as violation:
            violations.append(f"{violation.args[0]}: {case}: {str(violation.args[1:])[:400]}")
    print(f"\n{scheme} {size} {name}: {len(trial.steps)} requests, {len(cases)} cases, {len(violations)} violations")
    if violations:
        pytest.fail("\n".join([f"{len(violations)} of {len(cases)} cases:", *violations]), pytrace=False)
