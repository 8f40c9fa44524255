"""The contract of every back end, on Azurite, on OpenSSH's SFTP server and on a pyarrow filesystem."""

import pytest

from tests.storage.test_contract import *  # noqa: F403


@pytest.fixture(params=["azure", "sftp", "arrow"])
def place(request):
    return request.getfixturevalue(request.param)
