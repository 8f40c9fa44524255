"""What commands print: results, progress and errors. Text from files and names never acts on the terminal."""

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any

import click

from tfrfs.errors import printable
from tfrfs.format.scan import Progress
from tfrfs.index.sidecar import NotAnIndex
from tfrfs.storage import descriptors

FAILED = 1
DATA_LOST = 3


def report(as_json: bool, data: Any, *lines: str, dst: object = None) -> None:
    """Print a result, on standard error if the records themselves went to standard output."""
    is_taken = descriptors.is_stdout(dst) if isinstance(dst, str) else dst is sys.stdout.buffer
    for line in [json.dumps(data)] if as_json else map(printable, lines):
        click.echo(line, err=is_taken)


def note(message: str) -> None:
    """Tell the user of something that is no error."""
    click.echo(f"tfrfs: {printable(message)}", err=True)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def described(error: BaseException) -> dict[str, Any]:
    fields = {key: value for key, value in vars(error).items() if not key.startswith("_")}
    return {"error": type(error).__name__, **fields, "message": one_line(error)}


def one_line(error: BaseException) -> str:
    message = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.strerror:
        message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, FileExistsError) and not isinstance(error, NotAnIndex):
        message += "; pass --overwrite to replace it"
    return "; ".join([message, *getattr(error, "__notes__", [])])


@contextlib.contextmanager
def progress(activity: str) -> Iterator[Progress]:
    """A byte counter that shows on a terminal once the work has taken half a second."""
    if not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    with tqdm(desc=activity, unit="B", unit_scale=True, delay=0.5, leave=False) as bar:
        yield bar.update
