"""What a path means under Hadoop's default filesystem. No JVM is needed."""

import pytest

from tfrfs.spark import session
from tfrfs.storage.resolve import Resolver


@pytest.mark.parametrize(
    ("default", "url"),
    [
        ("dbfs:///", "dbfs:///mnt/a"),
        ("dbfs:/", "dbfs:///mnt/a"),
        ("hdfs://namenode:8020/", "hdfs://namenode:8020/mnt/a"),
        ("s3a://bucket/warehouse", "s3a://bucket/mnt/a"),
    ],
)
def test_an_absolute_path_is_on_the_default_filesystem(monkeypatch, default, url):
    asked = []
    monkeypatch.setattr(Resolver, "_by_url", lambda self, url, protocol: asked.append(url) or self.locate("/"))
    session.Session(1, 1, {"fs.defaultFS": default}, None).locate("/mnt/a", None)
    assert asked == [url]
