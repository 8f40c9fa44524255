"""Commands that look inside records: head, tail, cat and schema, and the Parquet side of convert."""

import base64
import contextlib
import itertools
import json
import math
import sys
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

import click
import numpy as np

from tfrfs.cli import console, options
from tfrfs.errors import ExampleError, printable
from tfrfs.format.example import Feature, FeatureLists, Features, decode_sequence
from tfrfs.format.floats import float_text
from tfrfs.format.folder_values import check_agreement
from tfrfs.format.frames import Block
from tfrfs.operations.tailing import follow_file, last_records
from tfrfs.read.listing import Entry, Listing
from tfrfs.read.stream import read_blocks
from tfrfs.storage.resolve import Resolver

_MOST_VALUES, _MOST_STEPS, _MOST_BYTES = 12, 5, 80
_WIDEST = 60  # One longer name is not worth padding all the others for.

_showing = options.stack(
    click.option("--json/--text", "as_json", default=None, help="[default: text on a terminal, JSON Lines in a pipe]"),
    click.option("--full", is_flag=True, help="Do not shorten long values in text. JSON is always whole."),
)


@click.command()
@options.sources
@click.option("--records", "-n", "count", type=click.IntRange(0), default=10, show_default=True, help="How many.")
@_showing
@options.reading
def head(src: Any, count: int, as_json: bool | None, full: bool, **reading: Any) -> None:
    """Print the first records, decoded if they are Examples or SequenceExamples."""
    with contextlib.closing(read_blocks(src, **reading)) as blocks:
        _show(itertools.islice(_rows_in(blocks), count), as_json, full)


@click.command()
@options.sources
@click.option("--records", "-n", "count", type=click.IntRange(0), default=10, show_default=True, help="How many.")
@click.option("--follow", "-f", is_flag=True, help="Then print each new record of the file or dataset, until stopped.")
@_showing
@options.reading
def tail(src: Any, count: int, follow: bool, as_json: bool | None, full: bool, **reading: Any) -> None:
    """Print the last records, numbered from the end. Another program may be writing the file."""
    listing = Listing(src, Resolver(reading.pop("storage_options")), **reading)
    entries = listing.entries
    if follow and (len(entries) > 1 or listing.searches):
        raise click.UsageError("--follow takes one file or a dataset: `tfrfs dataset adopt` makes one of a folder")
    blocks, end = last_records(entries, count)
    _show(_rows_in(blocks), as_json, full, map(str, itertools.count(-sum(map(len, blocks)))))
    sys.stdout.flush()
    if follow and not entries[0].is_stream():
        labels = map("+{}".format, itertools.count(1))
        for block in follow_file(entries[0], end):
            _show(_rows_in([block]), as_json, full, labels)
            sys.stdout.flush()
    elif end.unfinished:
        click.echo(printable(f"tfrfs: {end.unfinished}; the file may still be being written"), err=True)


@click.command()
@options.sources
@_showing
@options.reading
def cat(src: Any, as_json: bool | None, full: bool, **reading: Any) -> None:
    """Print every record, decoded if it is an Example or SequenceExample."""
    with contextlib.closing(read_blocks(src, **reading)) as blocks:
        _show(_rows_in(blocks), as_json, full)


@click.command()
@options.sources
@click.option("--sample", type=click.IntRange(1), metavar="N", help="Scan only the first N records.")
@options.reading
@options.as_json
def schema(src: Any, sample: int | None, as_json: bool, **reading: Any) -> None:
    """List the features: their kinds, their numbers of values, and how many records have them."""
    from tfrfs.arrow.decoding import survey_blocks
    from tfrfs.arrow.tables import first_records

    with console.progress("scanning") as progress:
        survey = survey_blocks(_reporting(first_records(read_blocks(src, **reading), sample), progress))
    features, table = [], [["feature", "kind", "values", "steps", "present", "no kind"]]
    for key in sorted(survey.features, key=lambda key: (key.is_list, key.name)):
        found = survey.features[key]
        counts = {"lengths": found.lengths, "steps": found.steps, "present": found.present, "kindless": found.kindless}
        features.append({"name": key.name, "feature_list": key.is_list, "kinds": list(found.kinds), **counts})
        share = _share(found.present, survey.records)
        kinds, kindless = ", ".join(found.kinds) or "-", f"{found.kindless:,}"
        table.append([printable(key.name), kinds, _span(found.lengths), _span(found.steps), share, kindless])
    partitions = [{"name": name, "present": present} for name, present in survey.partitions.items()]
    for name, present in survey.partitions.items():
        table.append([printable(name), "folder", "1", "-", _share(present, survey.records), "0"])
    widths = [min(_WIDEST, max(map(len, column))) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    summary = f"{console.counted(len(features), 'feature')} in {console.counted(survey.records, 'record')}"
    console.report(
        as_json, {"records": survey.records, "features": features, "partitions": partitions}, *lines, summary
    )


def convert_to_parquet(entries: list[Entry], dst: str, mode: str, scalars: bool, **reading: Any) -> int:
    """Write the Examples in some shards as one Parquet file. Returns the number of rows."""
    import tfrfs.arrow
    from tfrfs.arrow.decoding import survey_blocks
    from tfrfs.arrow.parquet import write_parquet

    location = Resolver(reading["storage_options"]).locate(dst)
    once = any(entry.is_stream() for entry in entries)
    if once and scalars:
        raise click.UsageError("--scalars reads the records twice, so they cannot come from a pipe")

    def read() -> Any:
        if once:
            return tfrfs.arrow.read(entries, **reading)
        survey = survey_blocks(read_blocks(entries, **reading))
        survey.check_density()
        return tfrfs.arrow.read(entries, schema=survey.schema(scalars=scalars), **reading)

    return write_parquet(location, read, "anything" if mode == "w" else "absent")


def _reporting(blocks: Iterable[Block], progress: Any) -> Generator[Block, None, None]:
    for block in blocks:
        if progress:
            progress(len(block.data))
        yield block


def _share(present: int, records: int) -> str:
    return f"{present:,} ({present * 1000 // records / 10:g}%)"


def _span(ends: tuple[int, int] | None) -> str:
    return "-" if ends is None else " to ".join(f"{end:,}" for end in dict.fromkeys(ends))


class _Row(NamedTuple):
    record: bytes
    block: Block
    number: int  # In its shard.


def _rows_in(blocks: Iterable[Block]) -> Generator[_Row, None, None]:
    for block in blocks:
        for number, record in enumerate(block.records(), block.first):
            yield _Row(record, block, number)


def _show(rows: Iterable[_Row], as_json: bool | None, full: bool, labels: Iterable[str] | None = None) -> None:
    as_json = not sys.stdout.isatty() if as_json is None else as_json
    for row, label in zip(rows, labels or map(str, itertools.count()), strict=False):
        try:
            message = decode_sequence(row.record)
        except ExampleError:
            message = None
        sys.stdout.write(_as_json(row, message) if as_json else _as_text(label, row, message, full))


def _as_json(row: _Row, message: tuple[Features, FeatureLists] | None) -> str:
    data: dict[str, Any]
    if message is None:
        value = _json_string(row.record)
        folders = {"partition": dict(row.block.partition)} if row.block.partition else {}
        data = {**({"text": value} if isinstance(value, str) else value), **folders}
    else:
        context, lists = message
        data = {name: _json_values(context[name]) for name in sorted(context)}
        for key, text in row.block.partition.items():
            if (feature := context.get(key)) is None:
                data[key] = text
                continue
            try:
                check_agreement(text, feature if isinstance(feature, list) else feature.tolist())
            except ValueError as error:
                raise ExampleError(str(error), row.block.url, row.number, key) from None
        if lists:
            steps = {name: list(map(_json_values, lists[name])) for name in sorted(lists)}
            data = {"context": data, "feature_lists": steps}
    return json.dumps(data) + "\n"


def _json_values(feature: Feature) -> Any:
    if feature is None:
        return None
    if isinstance(feature, list):
        return list(map(_json_string, feature))
    if feature.dtype == np.int64:
        return feature.tolist()
    # JSON has no numbers for NaN and the infinities.
    return [number if math.isfinite(number) else json.dumps(number) for number in map(float, map(float_text, feature))]


def _json_string(value: bytes) -> str | dict[str, str]:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(value).decode()}


def _as_text(label: str, row: _Row, message: tuple[Features, FeatureLists] | None, full: bool) -> str:
    context, lists = message or ({}, {})
    names = {name: printable(name) for name in [*row.block.partition, *context, *lists]}
    width = min(_WIDEST, max(map(len, names.values()), default=0))
    lines = [f"record {label}, {console.counted(len(row.record), 'byte')}" + ", not an Example" * (message is None)]
    lines += [f"  {names[key]:{width}}  folder {text!r}" for key, text in row.block.partition.items()]
    if message is None:
        lines.append(f"  {_text_string(row.record, full)}")
    lines += [f"  {names[name]:{width}}  {_text_values(context[name], full)}" for name in sorted(context)]
    for name, steps in sorted(lists.items()):
        shown = steps if full else steps[:_MOST_STEPS]
        lines.append(f"  {names[name]:{width}}  {console.counted(len(steps), 'step')}")
        lines += [f"    {_text_values(step, full)}" for step in shown] + ["    ..."] * (len(shown) < len(steps))
    return "\n".join(lines) + "\n"


def _text_values(feature: Feature, full: bool) -> str:
    if feature is None:
        return "no kind"
    shown = feature if full else feature[:_MOST_VALUES]
    if isinstance(shown, list):
        kind, values = "bytes", [_text_string(value, full) for value in shown]
    elif shown.dtype == np.int64:
        kind, values = "int64", list(map(str, shown))
    else:
        kind, values = "float", list(map(float_text, shown))
    return f"{kind} [{', '.join(values)}" + (f", ...] ({len(feature):,} values)" if len(shown) < len(feature) else "]")


def _text_string(value: bytes, full: bool) -> str:
    text = _json_string(value)
    whole, most = (text, _MOST_BYTES) if isinstance(text, str) else (value, _MOST_BYTES // 4)
    return repr(whole) if full or len(whole) <= most else f"{whole[:most]!r}... ({len(value):,} bytes)"
