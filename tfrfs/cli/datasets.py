"""`tfrfs dataset`: the operations of `tfrfs.Dataset`, and `tfrfs.build`."""

import functools
import json
import pkgutil
import re
import sys
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, TextIO

import click

import tfrfs
from tfrfs.cli import console, editing, examples, options
from tfrfs.cli.console import counted
from tfrfs.dataset.staging import SHARD_SIZE
from tfrfs.operations.convert import commit
from tfrfs.read.listing import Listing
from tfrfs.read.stream import stream
from tfrfs.storage.resolve import Resolver

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


@click.group()
def dataset() -> None:
    """Versioned datasets: commit, undo, erase and export.

    DATASET is a folder's path or URL. Every command that reads takes it as a SRC, with --version for an earlier one.
    """


def _opening(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the argument DATASET, which the command gets as a `tfrfs.Dataset`."""

    @click.argument("url", metavar="DATASET")
    @click.option("--single-writer", is_flag=True, help="Only one process ever changes it, so any store will do.")
    @functools.wraps(command)
    def opened(url: str, single_writer: bool, storage_options: dict[str, Any], **arguments: Any) -> None:
        if url == "-":
            raise click.UsageError("a dataset is a folder, and cannot be standard input or output")
        command(tfrfs.Dataset(url, single_writer=single_writer, storage_options=storage_options), **arguments)

    return opened


def _as_duration(ctx: click.Context, param: click.Parameter, value: str | None) -> timedelta | None:
    if value is None:
        return None
    if not (match := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhdw])", "0s" if value == "0" else value)):
        raise click.BadParameter(f"{value!r} is not a time such as 0, 90s, 15m, 12h, 7d or 2w", ctx, param)
    return timedelta(**{_UNITS[match[2]]: float(match[1])})


def _as_metadata(ctx: click.Context, param: click.Parameter, value: str | None) -> Any:
    try:
        return None if value is None else json.loads(value)
    except ValueError as error:
        raise click.BadParameter(f"expected a JSON object: {error}", ctx, param) from None


_committing = options.stack(
    click.option("--replace", "mode", flag_value="w", default="a", help="Replace all records, rather than add."),
    click.option("--id", help="Of all commits with this id, only the first is stored."),
    click.option("--metadata", metavar="JSON", callback=_as_metadata, help="Keys to set, or with null to delete."),
    options.shard_limits,
    options.compressing,
    options.key,
)


@dataset.command()
@_opening
@options.storage
@options.as_json
def adopt(target: tfrfs.Dataset, max_record_size: int | None, as_json: bool) -> None:
    """Make a folder of shards a dataset. No shard is changed."""
    _report(target, target.adopt(max_record_size=max_record_size), as_json)


@dataset.command()
@options.sources
@options.versioned
@_opening
@_committing
@options.storage
@options.as_json
def append(target: tfrfs.Dataset, src: Any, as_json: bool, **writing: Any) -> None:
    """Commit the records of SRC. The first commit makes the dataset."""
    listing = Listing(src, Resolver(_storage_options()), True, writing["max_record_size"])
    with console.progress("appending") as progress:
        writer = commit(listing, stream(listing, progress=progress), target, **writing)
    line = "an earlier commit has this id" if writer.is_duplicate else f"added {counted(writer.count, 'record')}"
    _report(target, writer.version, as_json, line, is_duplicate=writer.is_duplicate)


@dataset.command()
@click.argument("function")
@click.argument("items", nargs=-1)
@_opening
@click.option("--items-from", type=click.File(encoding="utf-8-sig"), help="A file with more items, one on each line.")
@click.option("--workers", "-j", type=click.IntRange(1), help="How many processes.  [default: one for each core]")
@_committing
@options.filesystem
@options.as_json
def build(
    target: tfrfs.Dataset,
    function: str,
    items: tuple[str, ...],
    items_from: TextIO | None,
    max_bytes: int | None,
    as_json: bool,
    **building: Any,
) -> None:
    """Commit the records that FUNCTION, given as module:name or file.py:name, yields for each item's text.

    If it fails, nothing is committed, and the same command goes on from the items that are finished.
    """
    if not (items or items_from):
        raise click.UsageError("there are no items: give them before DATASET, or with --items-from")
    every = [*items, *filter(None, (line.removesuffix("\n") for line in items_from or ()))]
    max_bytes = SHARD_SIZE if max_bytes is None else max_bytes
    _report(target, tfrfs.build(_imported(function), every, target, max_bytes=max_bytes, **building), as_json)


@dataset.command()
@_opening
@options.filesystem
@options.as_json
def version(target: tfrfs.Dataset, as_json: bool) -> None:
    """Print the latest version. With --json, also its counts and metadata."""
    latest = target.at()
    console.report(as_json, _described(latest.header) | {"metadata": latest.metadata}, str(latest.header.version))


@dataset.command()
@_opening
@click.option("--last", "-n", type=click.IntRange(0), help="Only this many of the latest.")
@options.filesystem
@options.as_json
def history(target: tfrfs.Dataset, last: int | None, as_json: bool) -> None:
    """List the versions, oldest first."""
    target.at()
    commits = target.history(last)
    table = [["version", "time (UTC)", "operation", "added", "removed", "records", "shards", "id"]]
    for one in commits:
        counts = (f"{count:,}" for count in (one.added, one.removed, one.records, one.shards))
        table.append([str(one.version), f"{one.time:%Y-%m-%d %H:%M:%S}", one.operation, *counts, one.id or ""])
    lines = examples.aligned(table)
    console.report(as_json, [one._asdict() | {"time": one.time.isoformat()} for one in commits], *lines)


@dataset.command()
@_opening
@options.version
@options.filesystem
@options.as_json
def files(target: tfrfs.Dataset, version: int | None, as_json: bool) -> None:
    """List a version's shards in order, for TensorFlow or anything else."""
    urls = target.files(version)
    console.report(as_json, urls, *urls)


@dataset.command(context_settings={"ignore_unknown_options": True})  # So that -1 is a position.
@_opening
@click.argument("positions", nargs=-1)
@options.where
@options.version
@options.storage
@options.as_json
def remove(
    target: tfrfs.Dataset,
    positions: tuple[str, ...],
    where: str | None,
    version: int | None,
    as_json: bool,
    **limit: Any,
) -> None:
    """Remove records by position (7, -1, or 10:20 for 10 to 19) or --where. Only a vacuum erases them."""
    chosen = target.at(version).header
    doomed = editing.selection_of(positions, where, chosen.records)
    with console.progress("removing") as progress:
        removed = target.remove(doomed, version=chosen.version, progress=progress, **limit)
    _report(target, None, as_json, f"removed {counted(removed, 'record')}", removed=removed)


@dataset.command()
@_opening
@click.option("--max-bytes", type=options.SIZE, default=SHARD_SIZE, help="Uncompressed, in a shard.  [default: 256M]")
@options.storage
@options.as_json
def compact(target: tfrfs.Dataset, as_json: bool, **limits: Any) -> None:
    """Join small neighbouring shards."""
    target.at()
    with console.progress("compacting") as progress:
        fewer = target.compact(progress=progress, **limits)
    _report(target, None, as_json, f"{counted(fewer, 'shard')} fewer", fewer_shards=fewer)


@dataset.command()
@_opening
@click.argument("version", type=int)
@options.filesystem
@options.as_json
def restore(target: tfrfs.Dataset, version: int, as_json: bool) -> None:
    """Commit a new version that has the records of an earlier one."""
    _report(target, target.restore(version), as_json)


@dataset.command()
@_opening
@click.option("--older-than", default="7d", show_default=True, callback=_as_duration, help="As 0, 90s, 15m, 12h or 7d.")
@options.filesystem
@options.as_json
def vacuum(target: tfrfs.Dataset, older_than: timedelta, as_json: bool) -> None:
    """Delete the shards that were retired that long ago, and say whether any copy of a removed record is left."""
    report = target.vacuum(older_than)
    console.report(as_json, report._asdict() | {"is_erased": report.is_erased}, str(report))


@dataset.command()
@_opening
@click.argument("pattern")
@options.version
@options.overwrite
@options.filesystem
@options.as_json
def export(target: tfrfs.Dataset, pattern: str, version: int | None, mode: str, as_json: bool) -> None:
    """Make a plain set of shards of a version, named by PATTERN, such as 'out/train-{shard:05d}-of-{shards:05d}'."""
    with console.progress("exporting") as progress:
        urls = target.export(pattern, version, mode=mode, progress=progress)
    console.report(as_json, urls, *(f"wrote {url}" for url in urls))


@dataset.command()
@_opening
@click.option("--after", type=click.IntRange(0), default=0, show_default=True, help="The last version to pass over.")
@click.option("--timeout", callback=_as_duration, help="End after this long with no commit, as 0, 90s or 15m.")
@examples.showing
@options.storage
def follow(target: tfrfs.Dataset, after: int, timeout: timedelta | None, **given: Any) -> None:
    """Print the records that each commit brings, once each, and wait for more."""
    printer = examples.take_printer(given | {"storage_options": _storage_options()})
    seconds = None if timeout is None else timeout.total_seconds()
    examples.print_commits(printer, target.follow(after, timeout=seconds, max_record_size=given["max_record_size"]))


def _storage_options() -> Any:
    return click.get_current_context().params["storage_options"]


def _imported(name: str) -> Any:
    """Workers that are not forked find the function by its module, so a file is imported too."""
    module, _, function = name.rpartition(":")
    if not (module and function):
        raise click.UsageError(f"expected a function as module:name or file.py:name, not {name!r}")
    path = Path(module)
    sys.path.insert(0, str(path.parent.resolve() if path.suffix == ".py" else Path.cwd()))
    found = pkgutil.resolve_name(f"{path.stem if path.suffix == '.py' else module}:{function}")
    if path.suffix == ".py" and not path.samefile(sys.modules[path.stem].__file__ or ""):
        raise ValueError(f"{module} has the name of another module: rename it")
    return found


def _described(header: Any) -> dict[str, Any]:
    return {"version": header.version, "records": header.records, "shards": header.shards}


def _report(target: tfrfs.Dataset, version: int | None, as_json: bool, *lines: str, **more: Any) -> None:
    log = target.at().log
    header = log.header(version) if version else log.latest()
    state = f"version {header.version} has {counted(header.records, 'record')} in {counted(header.shards, 'shard')}"
    console.report(as_json, _described(header) | more, *lines, state)
