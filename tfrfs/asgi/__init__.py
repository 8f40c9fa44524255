"""Starlette and FastAPI uploads into records with no temporary file, and records back out as responses."""

from tfrfs.errors import require

require("starlette", "asgi")
require("python_multipart", "asgi")

from tfrfs.asgi.receiving import body, files, ingest, records  # noqa: E402
from tfrfs.asgi.responses import send_records, send_shard, send_stored  # noqa: E402
from tfrfs.uploads import Limits  # noqa: E402

__all__ = ["Limits", "body", "files", "ingest", "records", "send_records", "send_shard", "send_stored"]
