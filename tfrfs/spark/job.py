"""One write of a DataFrame, in terms that Spark 3.5 and Spark 4 both have."""

import dataclasses
import pickle
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame, Row
from pyspark.sql.types import StructType

from tfrfs.dataset.api import Dataset
from tfrfs.dataset.committing import check_id
from tfrfs.dataset.destinations import find_dataset
from tfrfs.dataset.parts import DatasetAttempt, DatasetJob
from tfrfs.format.chunks import Packing
from tfrfs.read.log_entries import LoggedShard
from tfrfs.spark.columns import arrow_schema, check_columns, to_blocks
from tfrfs.spark.options import Options
from tfrfs.spark.partitioning import by_folder, key_columns
from tfrfs.spark.session import Session, query_setting, task_cores
from tfrfs.storage.resolve import Name, StorageOptions
from tfrfs.write.parts import Attempt, Part, PartsJob

_OVERWRITE_MODE = "spark.sql.sources.partitionOverwriteMode"
_SORTED_AT_ONCE = 32 << 20


class Report(NamedTuple):
    """What a task staged, and the settings that only tasks can see."""

    parts: list[Part] | list[LoggedShard]
    codec: str | None
    overwrite_mode: str | None


class WriteJob:
    """The writer behind `format("tfrfs")`, for use with `mapInArrow` where Spark has no Python data sources.

    Make one with `of`, in a `with` block. Map `run_task` over the DataFrame, and pass the rows to `commit`.
    """

    def __init__(self, schema: StructType, options: Options, session: Session, overwrite: bool) -> None:
        if len(set(schema.names)) < len(schema):
            raise ValueError(f"two columns have the same name among {schema.names}")
        columns = arrow_schema(schema)
        self._keys = key_columns(columns, options.partition_by)
        check_columns(pa.schema(column for column in columns if column.name not in self._keys), options.record_type)
        _packing(options)
        self._options, self._session, self._overwrite = options, session, overwrite
        self._job = PartsJob(session.locate(options.path or "", options.storage_options))
        self._commit = self._plan_commit()
        if not self._commit:
            self._job.check_destination({""} if overwrite and not self._keys else ())
        self._published = False

    @classmethod
    def of(
        cls, df: DataFrame, path: Name, *, mode: str, storage_options: StorageOptions = None, **options: Any
    ) -> Self:
        """Plan a write of `df` to the folder `path`. `mode` is "append" or "overwrite"; `options` are the source's."""
        if mode not in ("append", "overwrite"):
            raise ValueError(f"mode must be 'append' or 'overwrite', not {mode!r}")
        spark, parsed = df.sparkSession, Options.parse({"path": path, **options}, writing=True)
        # An empty DataFrame may run no task, which could tell of this setting.
        overwrite_mode = parsed.overwrite_mode or str(spark.conf.get(_OVERWRITE_MODE)).lower()
        parsed = dataclasses.replace(parsed, overwrite_mode=overwrite_mode)
        return cls(df.schema, parsed, Session.capture(spark, storage_options), mode == "overwrite")

    def run_task(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Stage one partition, and give one row, `report`, for `commit`."""
        yield pa.record_batch([pa.array([pickle.dumps(self.stage(batches))])], names=["report"])

    def commit(self, rows: Iterable[Row]) -> None:
        """Publish, given every row that `run_task` gave."""
        self.publish([pickle.loads(row["report"]) for row in rows])

    def stage(self, batches: Iterable[pa.RecordBatch]) -> Report:
        """Write one partition's rows where no reader looks. This runs in a task."""
        options, task, threads = self._settled_options(), TaskContext.get(), task_cores()
        attempt: Attempt | DatasetAttempt
        if self._commit:
            self._refuse_dynamic_overwrite(options)
            attempt = self._commit.attempt(options.max_records or None)
        else:
            attempt = Attempt(self._job, task.partitionId() if task else 0, _packing(options), options.max_records)
        with attempt:
            for folder, batch in self._placed(batches):
                for block in to_blocks(batch, options.record_type, threads):
                    attempt.add(folder, block)
        return Report(attempt.parts, options.codec, options.overwrite_mode)

    def publish(self, reports: Sequence[Report]) -> None:
        """Check the parts of the tasks that succeeded, and publish them. This runs on the driver."""
        parts: list[Any] = [part for report in reports for part in report.parts]
        _, codec, overwrite_mode = reports[0] if reports else self.stage([])
        if self._commit:
            self._commit.publish(parts)
        else:
            self._publish_parts(parts, codec, overwrite_mode)
        self._published = True

    def abort(self) -> None:
        """Delete whatever is still staged. In a dataset, that is left to a vacuum."""
        self._job.discard()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None and self._published:
            return
        try:
            self.abort()
        except Exception as failure:
            if error is None:
                raise
            error.add_note(f"Staged data may be left, as removing it failed too: {failure}")
        if error is None:
            raise ValueError(f"nothing was written to {self._job.folder.url}: the job was never committed")

    def _publish_parts(self, parts: list[Part], codec: str | None, overwrite_mode: str | None) -> None:
        replaced = {""} if self._overwrite else set()
        if self._overwrite and self._keys and overwrite_mode == "dynamic":
            replaced = {posixpath.dirname(part.name) for part in parts}
        if not parts:  # A folder with only _SUCCESS is what a lost output looks like.
            with Attempt(self._job, 0, _packing(dataclasses.replace(self._options, codec=codec)), None) as attempt:
                attempt.output("")
            parts = attempt.parts
        self._job.publish(parts, replaced)

    def _plan_commit(self) -> DatasetJob | None:
        """None unless the folder is a dataset, or is to become one."""
        options, folder = self._options, self._job.folder
        if not (dataset := Dataset(folder) if options.makes_dataset else find_dataset(folder)):
            if options.commit_id is not None:
                raise ValueError(f"{folder.url} is no dataset, so commitId means nothing: dataset=true makes one")
            return None
        check_id(options.commit_id)
        self._refuse_dynamic_overwrite(options)
        staging = dataset.staging(
            "w" if self._overwrite else "a",
            compression="infer" if options.codec is None else options.codec or None,
            level=options.level,
            chunk_size=options.chunk_size,
            single_member=options.single_member,
        )
        return DatasetJob(dataset, staging, options.commit_id)

    def _refuse_dynamic_overwrite(self, options: Options) -> None:
        if self._overwrite and self._keys and options.overwrite_mode == "dynamic":
            raise ValueError(
                f"{self._job.folder.url} is a dataset, whose overwrite replaces every partition: "
                "set partitionOverwriteMode to static if that is what you mean"
            )

    def _settled_options(self) -> Options:
        """The options, with the query's settings in place of those not given."""
        given = self._options
        session_limit = max(0, int(query_setting("spark.sql.files.maxRecordsPerFile") or 0))
        return dataclasses.replace(
            given,
            codec=self._session.codec() if given.codec is None else given.codec,
            overwrite_mode=given.overwrite_mode or (query_setting(_OVERWRITE_MODE) or "static").lower(),
            max_records=session_limit if given.max_records is None else given.max_records,
        )

    def _placed(self, batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[str, pa.RecordBatch]]:
        if not self._keys:
            yield from (("", batch) for batch in batches)
            return
        for table in _gathered(batches):
            for folder, rows in by_folder(table, self._keys):
                yield from ((folder, batch) for batch in rows.to_batches())


def _packing(options: Options) -> Packing:
    return Packing.choose("", options.codec, options.level, options.chunk_size, options.single_member)


def _gathered(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Many rows at once, so that each folder gets a long run of them."""
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        size += batch.nbytes
        if size >= _SORTED_AT_ONCE:
            yield pa.Table.from_batches(held)
            held, size = [], 0
    if held:
        yield pa.Table.from_batches(held)
