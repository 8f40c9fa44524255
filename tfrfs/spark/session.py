"""The Spark and Hadoop settings that tfrfs follows. Spark plans in Python workers that cannot ask for them."""

import re
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import urlsplit

from pyspark import TaskContext
from pyspark.sql import SparkSession

from tfrfs.spark.options import parse_codec, parse_size
from tfrfs.storage.base import Location
from tfrfs.storage.resolve import Resolver, StorageOptions

_COMPRESS = "mapreduce.output.fileoutputformat.compress"
_DEFAULT_FS = "fs.defaultFS"
_S3A_ENDINGS = "key|token|endpoint|region|style.access|ssl.enabled|algorithm|arn"
_HADOOP_KEYS = f"^({_COMPRESS}(.codec)?|{_DEFAULT_FS}|fs.s3a..*({_S3A_ENDINGS}))$"
_S3A_CREDENTIALS = {"access.key": "key", "secret.key": "secret", "session.token": "token"}
# To pass over one of these would store data unencrypted, or under another identity.
_S3A_UNSUPPORTED = ("encryption.algorithm", "server-side-encryption-algorithm", "assumed.role.arn")


@dataclass(frozen=True)
class Session:
    """A session's settings at one moment."""

    parallelism: int
    max_partition_bytes: int
    hadoop: dict[str, str] = field(repr=False)
    storage_options: StorageOptions = field(repr=False)

    @classmethod
    def capture(cls, spark: SparkSession, storage_options: StorageOptions = None) -> Self:
        """Read the settings. This runs on the driver."""
        if hasattr(spark, "_jsparkSession"):
            configuration = spark._jsparkSession.sessionState().newHadoopConf()
            hadoop, cores = dict(configuration.getValByRegex(_HADOOP_KEYS)), spark.sparkContext.defaultParallelism
        else:  # A Spark Connect client has no JVM to ask.
            hadoop, cores = {}, 2
        parallelism = int(spark.conf.get("spark.sql.files.minPartitionNum", None) or cores)
        largest = parse_size(spark.conf.get("spark.sql.files.maxPartitionBytes", None) or "128m")
        return cls(parallelism, largest, hadoop, storage_options)

    def locate(self, path: str, storage_options: StorageOptions) -> Location:
        """The place that Spark would mean by `path`, in a form that means the same on every machine."""
        default = self.hadoop.get(_DEFAULT_FS, "file:")
        if not default.startswith("file:") and not re.match(r"[A-Za-z][\w+.-]+:[:/]", path):
            if not path.startswith("/"):
                raise ValueError(f"{path}: the default filesystem is not local, so give an absolute path or a URL")
            address = urlsplit(default)
            path = f"{address.scheme}://{address.netloc}{path}"
        if storage_options is None:
            storage_options = self.storage_options
        if storage_options is None and (match := re.match(r"s3a://?([^/]*)", path)):
            storage_options = self._s3a_options(match[1])
        location = Resolver(storage_options).locate(path)
        return location.at(location.path.rstrip("/") or "/")

    def codec(self) -> str:
        """The job-wide codec. In a task, `spark.hadoop.` settings are those of the running query."""

        def setting(key: str) -> str:
            return (query_setting(f"spark.hadoop.{key}") or self.hadoop.get(key, "")).strip()

        if setting(_COMPRESS).lower() != "true":
            return ""
        try:
            return parse_codec(setting(f"{_COMPRESS}.codec") or "DefaultCodec")
        except ValueError as error:
            raise ValueError(f"{_COMPRESS}.codec: {error}; the option codec overrides it") from None

    def _s3a_options(self, bucket: str) -> dict[str, Any]:
        def setting(key: str) -> str:
            return self.hadoop.get(f"fs.s3a.bucket.{bucket}.{key}", self.hadoop.get(f"fs.s3a.{key}", "")).strip()

        for key in filter(setting, _S3A_UNSUPPORTED):
            raise ValueError(f"tfrfs cannot follow fs.s3a.{key}: say the same in storage options, which replace it")
        options: dict[str, Any] = {name: setting(key) for key, name in _S3A_CREDENTIALS.items() if setting(key)}
        if (endpoint := setting("endpoint")) not in ("", "s3.amazonaws.com"):  # Spark 3.5 fills in that one itself.
            scheme = "http" if setting("connection.ssl.enabled").lower() == "false" else "https"
            options["endpoint_url"] = endpoint if "://" in endpoint else f"{scheme}://{endpoint}"
        if region := setting("endpoint.region"):
            options["client_kwargs"] = {"region_name": region}
        if setting("path.style.access").lower() == "true":
            options["config_kwargs"] = {"s3": {"addressing_style": "path"}}
        return options


def query_setting(key: str) -> str | None:
    """A `spark.` setting of the running query, which Spark passes to tasks and to nothing else."""
    task = TaskContext.get()
    return task.getLocalProperty(key) if task else None


def task_cores() -> int:
    """The cores that Spark gave this task. Other tasks have the rest."""
    task = TaskContext.get()
    return max(1, int(task.cpus())) if task else 1
