"""Ranged GETs at a fraction of botocore's CPU time, nearly all of which goes into building and parsing each request.

A bucket's first read goes through botocore, which settles the host, the region and the headers. Later reads repeat that
request for other keys and ranges. botocore's signer still signs them, but as `Range` and `If-Match` need no signature,
one serves all reads of a key for a while. Whatever is refused or redirected goes back to botocore.
"""

import http.client
import io
import os
import time
import weakref
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, urlsplit

from botocore import UNSIGNED
from botocore.awsrequest import AWSRequest, HeadersDict
from botocore.exceptions import FlexibleChecksumError
from botocore.httpchecksum import handle_checksum_body
from botocore.parsers import ResponseParserError, RestXMLParser

from tfrfs.storage import s3_client
from tfrfs.storage.objects import WRITE_IDS, network_error
from tfrfs.storage.ranges import span
from tfrfs.storage.s3_connections import Connections, Reply, goes_direct

if TYPE_CHECKING:
    from tfrfs.storage.s3 import S3Store

_SIGNATURE_SECONDS = 30  # botocore renews credentials minutes before they expire.
_PAUSE_SECONDS = 30
_KEPT_SIGNATURES = 4096
_FOR_BOTOCORE = {*range(300, 400), 400, 401, 403}
_OF_ONE_TRY = {
    *("range", "if-match", "authorization", "x-amz-date", "x-amz-security-token", "x-amz-content-sha256"),
    *("amz-sdk-invocation-id", "amz-sdk-request"),
}

_routes: "weakref.WeakKeyDictionary[Any, dict[str, _Route]]" = weakref.WeakKeyDictionary()  # By client and bucket.


def get_range(
    store: "S3Store", path: str, start: int, stop: int, etag: str | None, version_id: str | None
) -> dict[str, Any]:
    """One try, with the reply and the errors of `s3_client.call`. With an `etag`, the reply may lack the attributes."""
    bucket, key = store.split(path)
    name = quote(key, safe="/~") + (f"?versionId={quote(version_id, safe='')}" if version_id else "")
    route = _routes_of(store.fs).get(bucket)
    was_tried = route and route.is_open()
    if route and was_tried and (reply := route.get(store, path, name, start, stop, etag)):
        return reply
    reply = store.request_once("get_object", path, Range=(start, stop), IfMatch=etag, VersionId=version_id)
    if route and was_tried:
        route.pause()  # The server takes only botocore's form, or the route is out of date.
    elif (not route or route.is_out_of_date()) and (sent := reply.get("Signing")) and sent.request.url.endswith(name):
        _routes_of(store.fs)[bucket] = _Route(store.fs, bucket, sent, sent.request.url.removesuffix(name))
    return reply


def _routes_of(fs: Any) -> dict[str, "_Route"]:
    return _routes.setdefault(client, {}) if (client := s3_client.connected(fs)) else {}


class _Signatures(NamedTuple):
    """A signer whose credentials are fixed, and the headers that it has made, by name of object."""

    signer: Any
    since: float
    headers: dict[str, dict[str, str]]


class _Route:
    """How botocore last read from a bucket. `base` is the start of that request's URL."""

    def __init__(self, fs: Any, bucket: str, sent: s3_client.Signing, base: str) -> None:
        self._bucket, self._sent, self._base, self._base_path = bucket, sent, base, urlsplit(base).path
        headers = sent.request.headers.items()
        self._headers = {name: os.fsdecode(value) for name, value in headers if name.lower() not in _OF_ONE_TRY}
        context, self._is_signed = sent.request.context, sent.arguments["signature_version"] is not UNSIGNED
        # Other signatures, such as a directory bucket's, and credentials for one request need botocore each time.
        is_usual = sent.arguments["signature_version"] in ("s3v4", UNSIGNED)
        is_usual &= "request_credentials" not in context.get("signing", {})
        self._connections = None
        if is_usual and goes_direct(fs, context["client_config"], base):
            self._connections = Connections(fs, context["client_config"], base)
        self._operation = fs.s3.meta.service_model.operation_model("GetObject")
        self._signatures: _Signatures | None = None
        self._paused_at: float | None = None

    def is_open(self) -> bool:
        return self._connections is not None and self._paused_at is None

    def pause(self) -> None:
        self._paused_at = time.monotonic()

    def is_out_of_date(self) -> bool:
        return self._paused_at is not None and time.monotonic() - self._paused_at > _PAUSE_SECONDS

    def get(
        self, store: "S3Store", path: str, name: str, start: int, stop: int, etag: str | None
    ) -> dict[str, Any] | None:
        """None if botocore has to take the request over."""
        assert self._connections
        headers = self._signed_headers(store, path, name) | {"Range": span(start, stop)}
        if etag:
            headers["If-Match"] = etag
        try:
            reply = self._connections.get(self._base_path + name, headers, stop - start)
            if reply.status in _FOR_BOTOCORE:
                self._signatures = None
                return None
            fields = self._fields(reply, in_full=not etag)
        except (OSError, http.client.HTTPException, FlexibleChecksumError, ResponseParserError) as error:
            raise network_error(error, store.url_of(path), has_answered=True) from None
        except ValueError:  # It quotes a header that it rejects, which may hold a secret.
            return None
        if reply.status >= 300:
            raise s3_client.refusal(fields, store.url_of(path))
        return s3_client.checked_range(fields, reply.status, start, stop, store.url_of(path))

    def _signed_headers(self, store: "S3Store", path: str, name: str) -> dict[str, str]:
        if not self._is_signed:
            return self._headers
        kept, now = self._signatures, time.time()  # The monotonic clock stands still while a machine sleeps.
        if not kept or not 0 <= now - kept.since < _SIGNATURE_SECONDS or len(kept.headers) >= _KEPT_SIGNATURES:
            signer = store.run(s3_client.signer_for, store.fs, self._bucket, store.url_of(path), self._sent)
            kept = self._signatures = _Signatures(signer, now, {})
        if name not in kept.headers:
            request = AWSRequest("GET", self._base + name, self._headers)
            kept.signer.add_auth(request)
            kept.headers[name] = dict(request.headers.raw_items())
        return kept.headers[name]

    def _fields(self, reply: Reply, in_full: bool) -> dict[str, Any]:
        """The reply by botocore's names. Its checksum of a whole object, if it has one, is verified."""
        status, headers, body = reply
        if status < 300 and "x-amz-checksum-" in "".join(headers):
            response = {"headers": headers, "context": {}, "body": io.BytesIO(body)}
            raw = SimpleNamespace(headers=headers, raw=response["body"])
            handle_checksum_body(raw, response, self._sent.request.context, self._operation)
            response["body"].read()  # type: ignore[attr-defined]
        if status < 300 and not in_full:
            ours = {WRITE_IDS: ids} if (ids := headers.get(f"x-amz-meta-{WRITE_IDS}")) else {}
            stated = headers.get("content-range", "")
            return {"Body": body, "ETag": headers.get("etag"), "ContentRange": stated, "Metadata": ours}
        response = {"status_code": status, "headers": HeadersDict(headers), "body": body * (status >= 300)}
        return dict(RestXMLParser().parse(response, self._operation.output_shape), Body=body)
