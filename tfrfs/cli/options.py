"""Arguments and options that commands share, named as the library names them."""

import functools
import json
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import click

from tfrfs.dataset.api import Dataset
from tfrfs.format.frames import DEFAULT_MAX_RECORD_SIZE
from tfrfs.read.tfds import with_split
from tfrfs.storage import descriptors
from tfrfs.storage.resolve import Resolver
from tfrfs.write.options import WriteOptions

F = TypeVar("F", bound=Callable[..., Any])

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


class _Size(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)(?:i?b)?", str(value).lower())
        if not match:
            self.fail(f"{value!r} is not a size such as 4096, 32K or 1.5G", param, ctx)
        return int(float(match[1]) * _UNITS[match[2]])


SIZE = _Size()


def stack(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _as_source(ctx: click.Context, param: click.Parameter, value: str | tuple[str, ...]) -> Any:
    if isinstance(value, tuple):
        return [_as_source(ctx, param, name) for name in value]
    return sys.stdin.buffer if value == "-" else value


def as_destination(ctx: click.Context, param: click.Parameter, value: str | None) -> Any:
    if value is None:
        return None
    if value == "-" or descriptors.is_stdout(value):
        if sys.stdout.isatty():
            raise click.BadParameter("binary output does not go to a terminal: redirect it", ctx, param)
        return sys.stdout.buffer
    if (descriptor := descriptors.named_by(value)) is not None:  # The shell has decided what to keep of the file.
        return ctx.with_resource(descriptors.open_to_write(descriptor, value, append=True))
    return value


def _as_storage_options(ctx: click.Context, param: click.Parameter, items: tuple[str, ...]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for item in items:
        key, equals, value = item.partition("=")
        try:
            if item.lstrip().startswith("{"):
                options |= json.loads(item)
            elif not equals:
                raise ValueError("it has no '='")
            else:  # Digits stay text, since a key or a password may be all digits.
                literal = {"true": True, "false": False, "null": None}.get(value.lower(), value)
                options[key] = json.loads(value) if value.startswith("{") else literal
        except ValueError as error:  # The item may be a secret, so it is not quoted.
            raise click.BadParameter(f"expected KEY=VALUE or a JSON object, but {error}", ctx, param) from None
    return options


def source(command: F) -> F:
    return click.argument("src", callback=_as_source)(command)


def sources(command: F) -> F:
    return click.argument("src", nargs=-1, required=True, callback=_as_source)(command)


def destination(command: F) -> F:
    return click.argument("dst", callback=as_destination)(command)


def output(text: str) -> Callable[[F], F]:
    return click.option("--output", "-o", "dst", metavar="DST", callback=as_destination, help=text)


def filesystem(command: F) -> F:
    return click.option(
        "--storage-option",
        "-O",
        "storage_options",
        multiple=True,
        metavar="KEY=VALUE",
        callback=_as_storage_options,
        help="An option for the filesystem, or a JSON object of them. Repeatable.",
    )(command)


def storage(command: F) -> F:
    """Adds `storage_options` and `max_record_size`."""
    text = f"Refuse larger records.  [default: {DEFAULT_MAX_RECORD_SIZE >> 20}M, or all that a plain file holds]"
    return filesystem(click.option("--max-record-size", type=SIZE, help=text)(command))


def version(command: F) -> F:
    return click.option("--version", type=int, help="This version of the dataset.  [default: the latest]")(command)


def split(command: Callable[..., Any], may_cut: bool = False) -> Callable[..., Any]:
    """Adds --split, and makes `src` that split. Unless it `may_cut`, a slice has to be of whole shards."""
    example = "'train[:90%]'" if may_cut else "train, or all"

    @click.option("--split", "spec", metavar="SPLIT", help=f"This split of a TFDS folder, as {example}.")
    @functools.wraps(command)
    def of_split(src: Any, spec: str | None, **others: Any) -> Any:
        chosen = with_split(src, spec, may_cut)
        return command(src=chosen if spec is None or isinstance(src, list) else chosen[0], **others)

    return of_split


def versioned_shards(command: Callable[..., Any]) -> Callable[..., Any]:
    """`versioned`, for a command that works on whole shards."""
    return versioned(command, may_cut=False)


def versioned(command: Callable[..., Any], may_cut: bool = True) -> Callable[..., Any]:
    """Adds --version and --split, and makes `src` that version or split."""
    command = split(command, may_cut)

    @version
    @functools.wraps(command)
    def at_version(src: Any, version: int | None, **others: Any) -> Any:
        if version is None:
            return command(src=src, **others)
        url, *more = src if isinstance(src, list) else [src]
        if more or not isinstance(url, str):
            raise click.UsageError("--version needs SRC to be one dataset")
        snapshot = Dataset(url, storage_options=others["storage_options"]).at(version)
        return command(src=[snapshot] if isinstance(src, list) else snapshot, **others)

    return at_version


def index(command: F) -> F:
    return click.option(
        "--index",
        metavar="URL",
        callback=lambda ctx, param, value: {None: True, "none": False}.get(value, value),
        help="A file or folder for indexes in place of the sidecar, or 'none'.",
    )(command)


def reading(command: F) -> F:
    """Adds the keywords of `Reader`."""
    return index(storage(command))


def compressing(command: F) -> F:
    return stack(
        click.option(
            "--compression",
            type=click.Choice(["infer", "none", "gzip", "zlib"], case_sensitive=False),
            default="infer",
            callback=lambda ctx, param, value: None if value == "none" else value,
            help="The output's codec.  [default: infer from its name]",
        ),
        click.option("--level", type=click.IntRange(0, 9), help="Compression level.  [default: 6 or 7]"),
        click.option("--chunk-size", type=SIZE, help="Uncompressed bytes packed together.  [default: fit the data]"),
        click.option("--single-member", is_flag=True, help="Write gzip as one member, for TensorFlow before 2.5."),
    )(command)


def packing(command: F) -> F:
    """Adds the keywords of `Writer`, but for `mode`."""
    return compressing(reading(command))


def overwrite(command: F) -> F:
    return click.option(
        "--overwrite",
        "-f",
        "mode",
        is_flag=True,
        callback=lambda ctx, param, value: "w" if value else "x",
        help="Replace files that exist.",
    )(command)


def writing(command: F) -> F:
    """Adds the keywords of `Writer`, and `max_record_size`."""
    return overwrite(packing(command))


def write_options(writing: dict[str, Any]) -> WriteOptions:
    """What the options of `writing` say of the output."""
    names = "mode", "compression", "level", "chunk_size", "single_member", "index"
    return WriteOptions(Resolver(writing["storage_options"]), *(writing[name] for name in names))


def shard_limits(command: F) -> F:
    return stack(
        click.option("--max-records", type=click.IntRange(1), help="The most records in a shard."),
        click.option("--max-bytes", type=SIZE, help="The most uncompressed bytes in a shard."),
    )(command)


def key(command: F) -> F:
    return click.option("--key", metavar="FEATURE", help="Index the records by this feature, for `get --key`.")(command)


def where(command: F) -> F:
    text = "Only the records that fit this SQL condition, as in \"label = 3 and name like 'cat%'\"."
    return click.option("--where", metavar="CONDITION", help=text)(command)


def as_json(command: F) -> F:
    return click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")(command)


def dry_run(command: F) -> F:
    return click.option("--dry-run", "-n", is_flag=True, help="Say what would change, and change nothing.")(command)
