"""A body that is itself a TFRecord file, as records."""

import contextlib
from collections.abc import Iterator

from tfrfs.errors import CorruptError
from tfrfs.read.stream import read_blocks
from tfrfs.uploads.body import Body

LARGEST_UPLOADED_RECORD = 64 << 20
_MOST_INFLATION = 200  # Far above what Examples usually reach, and well below a gzip bomb's 1,000.


def uploaded_records(
    body: Body, *, max_record_size: int = LARGEST_UPLOADED_RECORD, max_inflated_size: int | None = None
) -> Iterator[bytes]:
    """The records in `body`. Damaged data, or a record over `max_record_size`, is refused with a 400.

    A body that inflates to over `max_inflated_size` bytes is refused with a 413. By default, that is 64 MiB plus 200
    times the bytes received so far.
    """
    size = 0
    try:
        with contextlib.closing(read_blocks(body, max_record_size=max_record_size)) as blocks:
            for block in blocks:
                size += len(block.data)
                in_proportion = LARGEST_UPLOADED_RECORD + _MOST_INFLATION * body.taken
                if size > (limit := in_proportion if max_inflated_size is None else max_inflated_size):
                    way_on = "send it in smaller parts, or have the server raise max_inflated_size"
                    raise body.refusal(413, f"the upload inflates to over the limit of {limit:,} bytes: {way_on}")
                yield from block.records()
    except CorruptError as error:
        raise body.refusal(400, str(error)) from error
