"""A model of TensorFlow's gzip reader, to tell which files it would cut short or reject."""

from tfrfs.format import deflating
from tfrfs.format.window import Window

_BUFFER = 256 << 10  # The default size of both its input and its output buffer.


def gzip_bytes_delivered(window: Window) -> tuple[int, bool]:
    """How many uncompressed bytes TensorFlow gets from a gzip file, and whether it then raises an error.

    It asks for more input whenever one inflate call gives no output. If the file has no more, it reports a clean end,
    whatever still waits in its buffer.
    """
    inflater, delivered, buffered = deflating.inflater("gzip"), 0, 0
    while True:
        try:
            output = inflater.decompress(window.data[:buffered], _BUFFER)
        except deflating.ERRORS:
            return delivered, True
        left = len(inflater.unused_data if inflater.eof else inflater.unconsumed_tail)
        window.advance(buffered - left)
        buffered = left
        delivered += len(output)
        if inflater.eof:
            inflater = deflating.inflater("gzip")
        if not output:
            buffered = len(window.peek(_BUFFER))
            if buffered == left:
                return delivered, False
