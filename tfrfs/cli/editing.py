"""Commands that edit shards: append, remove, concat and split."""

import re
from typing import Any

import click
import numpy as np

import tfrfs
from tfrfs.cli import console, options
from tfrfs.cli.console import counted
from tfrfs.cli.producing import name_of, report_written
from tfrfs.operations.edits import Editor
from tfrfs.operations.plan import Plan
from tfrfs.read.stream import read_blocks


@click.command()
@options.sources
@click.argument("dst")
@options.packing
@options.dry_run
@options.as_json
def append(src: Any, dst: str, dry_run: bool, as_json: bool, **packing: Any) -> None:
    """Add the records of SRC to the end of DST, in DST's codec."""
    if dst == "-":
        raise click.UsageError("standard output cannot be appended to")
    blocks = read_blocks(src, max_record_size=packing["max_record_size"], storage_options=packing["storage_options"])
    if dry_run:
        records = sum(map(len, blocks))
    else:
        with console.progress("appending") as progress, tfrfs.Writer(dst, "a", **packing) as writer:
            for block in blocks:
                writer.write_block(block)
                if progress:
                    progress(len(block.data))
        records = writer.count
    line = f"{'would append' if dry_run else 'appended'} {counted(records, 'record')} to {name_of(dst)}"
    console.report(as_json, {"dry_run": dry_run, "records": records, "url": name_of(dst)}, line)


@click.command(context_settings={"ignore_unknown_options": True})  # So that -1 is a position.
@options.source
@click.argument("positions", nargs=-1, required=True)
@options.output("Leave SRC as it is, and write to this file, folder/ or {shard} pattern.")
@options.writing
@options.dry_run
@options.as_json
def remove(src: Any, positions: tuple[str, ...], dst: Any, dry_run: bool, as_json: bool, **writing: Any) -> None:
    """Remove records by position in the whole of SRC: 7, -1, or 10:20 for 10 to 19."""
    if dst is None and not isinstance(src, str):
        raise click.UsageError("standard input cannot be edited in place: add --output")
    with console.progress("removing") as progress:
        editor = Editor(src, progress=progress, in_place=dst is None, **writing)
        doomed = editor.select(np.concatenate([_numbers(position, editor.records) for position in positions]))
        plan = editor.remove(doomed, dst)
        if not dry_run:
            editor.run_removal(plan, doomed)
    line = f"{'would remove' if dry_run else 'removed'} {counted(len(doomed), 'record')}"
    _report(plan, dry_run, as_json, dst, line, removed=len(doomed))


@click.command()
@options.sources
@options.destination
@options.writing
@options.dry_run
@options.as_json
def concat(src: Any, dst: Any, dry_run: bool, as_json: bool, **writing: Any) -> None:
    """Join the records of SRC into DST, which may be one of them."""
    with console.progress("joining") as progress:
        editor = Editor(src, progress=progress, **writing)
        if editor.has_streams and not dry_run:
            return report_written(as_json, tfrfs.convert(editor.locations, dst, progress=progress, **writing), dst)
        plan = editor.concat(dst)
        if not dry_run:
            plan.run(progress)
    return _report(plan, dry_run, as_json, dst)


@click.command()
@options.sources
@click.argument("pattern")
@click.option("--shards", type=click.IntRange(1), help="Make this many even parts.")
@options.shard_limits
@options.writing
@options.dry_run
@options.as_json
def split(src: Any, pattern: str, dry_run: bool, as_json: bool, **writing: Any) -> None:
    """Cut SRC, in order, into files named by PATTERN, such as 'train-{shard:05d}-of-{shards:05d}.gz'."""
    sizes = [writing.pop(name) for name in ("shards", "max_records", "max_bytes")]
    with console.progress("splitting") as progress:
        plan = Editor(src, progress=progress, **writing).split(pattern, *sizes)
        if not dry_run:
            plan.run(progress)
    _report(plan, dry_run, as_json, pattern)


def _numbers(position: str, count: int) -> Any:
    if re.fullmatch(r"-?\d{1,18}", position):
        return np.array([int(position)])
    if not (match := re.fullmatch(r"(-?\d+)?:(-?\d+)?", position)):
        raise click.UsageError(f"{position!r} is neither an option nor a position such as 7, -1 or 10:20")
    numbers = np.arange(*slice(*(bound and int(bound) for bound in match.groups())).indices(count))
    if not len(numbers):
        raise IndexError(f"the range {position} holds none of the {count:,} records")
    return numbers


def _report(plan: Plan, dry_run: bool, as_json: bool, dst: Any, *closing: str, **more: Any) -> None:
    written = [{"url": product.location.url, "records": product.records} for product in plan.products]
    deleted = [location.url for location in plan.surplus]
    write, delete = ("would write", "would delete") if dry_run else ("wrote", "deleted")
    lines = [f"{write} {counted(product.records, 'record')} to {product.location.url}" for product in plan.products]
    lines += [f"{delete} {url}" for url in deleted]
    data = {"dry_run": dry_run, "written": written, "deleted": deleted, **more}
    console.report(as_json, data, *lines, *closing, dst=dst)
