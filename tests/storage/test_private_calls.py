"""The few private names of the cloud clients that tfrfs needs. Each is used in one place, and has a test here."""

import datetime
import inspect
import re
from pathlib import Path

import gcsfs
import s3fs

import tfrfs.storage
from tests.storage.credentials import refreshing_session


def test_gcsfs_makes_its_session_in_set_session():
    assert inspect.iscoroutinefunction(gcsfs.GCSFileSystem._set_session)


def test_s3fs_keeps_its_client_in_s3():
    fs = s3fs.S3FileSystem(endpoint_url="http://127.0.0.1:9", key="test", secret="test", skip_instance_cache=True)
    assert fs._s3 is None and fs.connect() is fs._s3


def test_botocore_refreshes_credentials_by_their_expiry_time():
    credentials = refreshing_session(iter([]))._credentials
    assert not credentials.refresh_needed()
    credentials._expiry_time = datetime.datetime.now(datetime.UTC)
    assert credentials.refresh_needed()


def test_there_are_no_others():
    folder = Path(tfrfs.storage.__file__).parent
    files = [*folder.glob("s3*.py"), *folder.glob("gcs*.py"), folder / "buckets.py", folder / "objects.py"]
    used = re.findall(r"\b(?:fs|client|session|credentials|old|new)\.(_\w+)", "".join(map(Path.read_text, files)))
    assert sorted(used) == ["_expiry_time", "_s3", "_set_session"]
