"""Executors in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pyspark

from tests.interop.spark_support import ROOT

# A JVM of its own, as the master cannot change in one that has started.
JOB = """
import os, sys, pytest, tfrfs, tfrfs.spark
from pyspark.sql import functions as F
from tests.interop.spark_support import spark_session

shared, private = sys.argv[1:]
settings = {"spark.master.rest.enabled": "false", "spark.executor.memory": "512m", "spark.speculation": "true"}
with spark_session("local-cluster[2,1,512]", **settings) as spark:
    tfrfs.spark.register(spark)
    df = spark.range(0, 1000, 1, 4)
    df.write.format("tfrfs").mode("overwrite").option("codec", "gzip").save(shared)
    assert len(tfrfs.Reader(shared)) == 1000
    assert spark.read.format("tfrfs").load(shared).agg(F.sum("id")).first()[0] == sum(range(1000))
    with pytest.raises(Exception, match="cannot see 4 of the 4 parts.*own local disks"):
        df.write.format("tfrfs").mode("overwrite").save(private)
    assert not os.path.exists(f"{private}/_SUCCESS")
"""


def test_local_cluster(tmp_path):
    home = tmp_path / "home"  # Executors work in folders below it.
    home.mkdir()
    for name in ("bin", "jars", "python"):
        (home / name).symlink_to(Path(pyspark.__file__).parent / name)
    (home / "RELEASE").touch()
    # One name that leads each process to its own working folder, as a local path leads each machine to its own disk.
    (tmp_path / "disk").symlink_to("/proc/self/cwd")
    environment = os.environ | {"SPARK_HOME": str(home), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", JOB, tmp_path / "shared", tmp_path / "disk/out"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert len(list(home.glob("work/*/*/out/.tfrfs/_part-*.tmp"))) >= 4
