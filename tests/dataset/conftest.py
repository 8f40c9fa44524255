import pytest

from tests.conftest import Place
from tests.storage.gcs_stub import gcs_stub
from tests.storage.s3_stub import s3_stub


@pytest.fixture
def s3_server():
    with s3_stub() as server:
        yield server


@pytest.fixture
def gcs_server():
    with gcs_stub() as server:
        yield server


@pytest.fixture
def strict_s3(s3_server):
    return Place("s3://bkt/data", s3_server.options)


@pytest.fixture
def strict_gcs(gcs_server):
    return Place("gs://bkt/data", gcs_server.options)


@pytest.fixture(params=["local", "memory", "strict_s3", "strict_gcs"])
def store(request):
    """Each back end that enforces preconditions."""
    return request.getfixturevalue(request.param)
