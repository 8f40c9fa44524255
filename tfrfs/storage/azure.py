"""Azure Blob Storage's REST API, with adlfs's credentials. adlfs's own files have no preconditions."""

import asyncio
import contextlib
import datetime
import errno
import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlencode, urlsplit
from xml.etree import ElementTree

import aiohttp
from azure.core.exceptions import AzureError, ClientAuthenticationError, ServiceRequestError
from azure.core.rest import HttpRequest
from azure.storage.blob import generate_blob_sas

from tfrfs.format.index import EDGE
from tfrfs.storage.azure_upload import AzureUpload, precondition
from tfrfs.storage.base import Expect, FileInfo, Location, Source, Stage, Traits
from tfrfs.storage.buckets import LABEL, BucketStore, Details, Listing, checked_size
from tfrfs.storage.objects import WRITE_IDS, PreconditionFailed, causes, network_error
from tfrfs.storage.ranges import span
from tfrfs.storage.retry import TransientError, retrying, status_error

_LONGEST_REQUEST = 600  # Seconds. The SDK's read timeout does not cover a server that takes no more of a body.
_VERSION_QUERY = "?versionid="
_HNS = "x-ms-is-hns-enabled"
_DONE = {"PUT": 201, "DELETE": 202}
# Any commit to a blob discards the blocks that other writers have staged for it, which makes their lists invalid.
_LOST_RACE = "ConditionNotMet", "TargetConditionNotMet", "BlobAlreadyExists", "InvalidBlockList"
_OWN_KEYS = {key.replace("-", "_"): key for key in (WRITE_IDS, LABEL)}  # Azure allows no hyphen in a key.


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class AzureStore(BucketStore):
    """A file's version is its ETag, which every read and every edit sends as a precondition.

    A blob whose metadata says so is a folder: hierarchical namespaces and Hadoop's drivers mark them that way.
    """

    _has_answered = False

    def request(self, method: str, path: str, query: Any = None, headers: Any = None, body: bytes = b"") -> Reply:
        return retrying(self._request_once, method, path, query or {}, headers or {}, body)

    def stat(self, location: Location) -> FileInfo:
        with self.statting(location):
            details = self.describe(location)
        if not details.info.size and WRITE_IDS not in details.metadata:  # Some tools mark a folder by an empty blob.
            with contextlib.suppress(PermissionError):
                if super().is_folder(location.path):
                    raise IsADirectoryError(errno.EISDIR, "is a folder", location.url)
        return details.info

    def describe(self, location: Location) -> Details:
        reply, size = self._download(location, 0, EDGE, "anything")
        if reply.status == 416:  # An empty blob has no first byte.
            reply = self.request("HEAD", location.path)
            size = int(reply.headers["Content-Length"])
        named = ((name[10:], text) for name, text in reply.headers.items() if name.lower().startswith("x-ms-meta-"))
        metadata = {_OWN_KEYS.get(key.lower(), key): text for key, text in named}
        if _marks_folder(metadata):
            raise IsADirectoryError(errno.EISDIR, "is a folder", location.url)
        info = FileInfo(size, reply.headers["ETag"].strip('"'), reply.body or None, metadata.get(LABEL))
        details = Details(info, metadata, {"scope": reply.headers.get("x-ms-encryption-scope")})
        self.remember(location, details)
        return details

    def read(self, source: Source, start: int, stop: int) -> bytes:
        try:
            reply, _ = self._download(source.location, start, stop, source.info)
        except PreconditionFailed:
            raise source.changed() from None
        if reply.status == 416 or reply.headers["ETag"].strip('"') != source.info.version:
            raise source.changed()
        return reply.body

    def stage(self, location: Location, expect: Expect, traits: Traits) -> Stage:
        return AzureUpload(self, location, expect, traits)

    def remove(self, location: Location, only: FileInfo | None = None) -> None:
        with contextlib.suppress(FileNotFoundError, PreconditionFailed):
            self.request("DELETE", location.path, headers=precondition(only or "anything"))
        self.remember(location, None)
        self.forget(location.path)

    def list_page(self, prefix: str, deep: bool, token: str | None, most: int) -> tuple[Listing, str | None]:
        container, _, start = prefix.partition("/")
        query = {"restype": "container", "comp": "list", "include": "metadata", "maxresults": most}
        query |= {"prefix": start, "marker": token, "delimiter": not deep and "/"}
        page = self.document(container, {name: value for name, value in query.items() if value}, "EnumerationResults")
        found: Listing = {}
        for entry in page.iterfind("Blobs/*"):
            path = _path_of(container, entry)
            if path.endswith("/") or _marks_folder({key.tag: key.text or "" for key in entry.iterfind("Metadata/*")}):
                found[f"{path.removesuffix('/')}/"] = None
            else:
                size, etag = entry.findtext("Properties/Content-Length", ""), entry.findtext("Properties/Etag", "")
                found[path] = FileInfo(int(size), etag.strip('"'))
        return found, page.findtext("NextMarker")

    def old_versions(self, folder: str) -> list[tuple[str, str]]:
        container, _, start = f"{folder.rstrip('/')}/".partition("/")
        # An account with a hierarchical namespace has no versions, and refuses to list them.
        with contextlib.suppress(OSError):
            return list(self._old_blobs(container, start, "deleted,snapshots,versions"))
        if self.request("HEAD", container, {"restype": "account", "comp": "properties"}).headers.get(_HNS) != "true":
            raise PermissionError(errno.EACCES, "old versions cannot be listed", self.url_of(folder))
        return list(self._old_blobs(container, start, "deleted"))

    def document(self, path: str, query: Mapping[str, Any], root: str) -> ElementTree.Element:
        def fetch() -> ElementTree.Element:
            with contextlib.suppress(ElementTree.ParseError):
                if (tree := ElementTree.fromstring(self._request_once("GET", path, query, {}, b"").body)).tag == root:
                    return tree
            raise TransientError(errno.EIO, f"the reply is not the XML of {root}", self.url_of(path))

        return retrying(fetch)

    def is_folder(self, path: str) -> bool:
        if super().is_folder(path):
            return True
        try:  # It may be marked, and empty.
            with contextlib.suppress(FileNotFoundError):
                self.describe(Location(self, path, self.url_of(path)))
        except IsADirectoryError:
            return True
        return False

    def as_copy_source(self, path: str) -> dict[str, str]:
        """The headers by which the server may read a blob. It does not use the request's own credentials for that."""
        credential, address = self.fs.service_client.credential, self._address(path, {})
        if hasattr(credential, "get_token"):
            token = self.run(credential.get_token, "https://storage.azure.com/.default").token
            return {"x-ms-copy-source": address, "x-ms-copy-source-authorization": f"Bearer {token}"}
        signature = getattr(credential, "signature", "").lstrip("?")
        if key := getattr(credential, "account_key", None):
            expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)
            container, _, blob = path.partition("/")
            signature = generate_blob_sas(
                credential.account_name, container, blob, account_key=key, permission="r", expiry=expiry
            )
        return {"x-ms-copy-source": f"{address}{'&' if '?' in address else '?'}{signature}".rstrip("&?")}

    def has_sidecar(self, location: Location) -> bool:
        return not (self.fs.version_aware and _VERSION_QUERY in location.path)

    def url_of(self, path: str) -> str:
        """With the account, which the options lack if it was given in a URL."""
        account = self._handle.latest.storage_options.get("account_name")
        container, slash, blob = path.partition("/")
        return f"abfss://{container}@{account}.dfs.core.windows.net{slash}{blob}" if account else f"abfs://{path}"

    def identity(self, path: str) -> Hashable:
        return AzureStore, self._handle.latest.service_client.primary_hostname, path

    def _list(self, prefix: str, deep: bool) -> Listing:
        """Without the empty blobs that stand for folders."""
        found = super()._list(prefix, deep)
        empty = {path for path, info in found.items() if info and not info.size}
        folders = {path[: slash.start()] for path in found if empty for slash in re.finditer("/", path)}
        return {path: info for path, info in found.items() if not (path in empty and path in folders)}

    def _old_blobs(self, container: str, prefix: str, include: str) -> Iterator[tuple[str, str]]:
        query = {"restype": "container", "comp": "list", "include": include, "prefix": prefix}
        while True:
            page = self.document(container, query, "EnumerationResults")
            for entry in page.iterfind("Blobs/Blob"):
                if snapshot := entry.findtext("Snapshot"):
                    yield _path_of(container, entry), f"?snapshot={snapshot}"
                elif (version := entry.findtext("VersionId")) and entry.findtext("IsCurrentVersion") != "true":
                    yield _path_of(container, entry), _VERSION_QUERY + version
                elif entry.findtext("Deleted") == "true":
                    yield _path_of(container, entry), ""
            if not (marker := page.findtext("NextMarker")):
                return
            query["marker"] = marker

    def _download(self, location: Location, start: int, stop: int, expect: Expect) -> tuple[Reply, int]:
        """What there is of a range, and the size of the blob."""

        def fetch() -> tuple[Reply, int]:
            headers = {"x-ms-range": span(start, stop), **precondition(expect)}
            reply = self._request_once("GET", location.path, {}, headers, b"")
            if reply.status == 416:
                return reply, 0
            stated = reply.headers.get("Content-Range", "")
            return reply, checked_size(reply.status, stated, reply.body, start, stop, location.url)

        return retrying(fetch)

    def _request_once(self, method: str, path: str, query: Any, headers: dict[str, str], body: bytes) -> Reply:
        client, url = self.fs.service_client, self.url_of(path)
        headers = {"x-ms-version": client.api_version, **headers}
        if method == "PUT":  # These are signed, so they cannot be left to the transport.
            headers |= {"Content-Length": str(len(body)), "Content-Type": "application/octet-stream"}
        request = HttpRequest(method, self._address(path, query), headers=headers, content=body or None)
        options = self.fs.storage_options
        timeouts = {name: options[name] for name in ("connection_timeout", "read_timeout") if options.get(name)}
        try:
            reply = self.run(_send, client, request, timeouts)
        except (AzureError, aiohttp.ClientError, TimeoutError) as error:
            is_network = any(isinstance(cause, ServiceRequestError) for cause in causes(error))
            if isinstance(error, ClientAuthenticationError) and not is_network:
                raise PermissionError(errno.EACCES, error.message, url) from None
            raise network_error(error, url, self._has_answered) from None
        self._has_answered = True
        code = reply.headers.get("x-ms-error-code", "")
        if code in _LOST_RACE:
            raise PreconditionFailed
        if reply.status >= 300 and (reply.status, method) != (416, "GET"):
            message = re.search(rb"<Message>([^<\n]*)", reply.body)  # The rest may quote a signature.
            detail = f"{code} {message[1].decode(errors='replace') if message else ''}".strip()
            if code == "Md5Mismatch":
                raise TransientError(errno.EIO, detail, url)
            raise status_error(reply.status, detail, url, reply.headers.get("Retry-After"))
        is_about_content = method != "DELETE" and query.get("comp") in (None, "blocklist") and reply.status != 416
        if reply.status != _DONE.get(method, reply.status) or (is_about_content and "ETag" not in reply.headers):
            raise TransientError(errno.EIO, f"HTTP {reply.status} does not confirm the request", url)
        return reply

    def _address(self, path: str, query: Mapping[str, Any]) -> str:
        if self.fs.version_aware and _VERSION_QUERY in path:
            path, _, version = path.rpartition(_VERSION_QUERY)
            query = {**query, "versionid": version}
        service = urlsplit(str(self.fs.service_client.url))  # Its query is the shared access signature, if any.
        parameters = "&".join(filter(None, [urlencode(query, quote_via=quote), service.query]))
        return service._replace(path=f"{service.path.rstrip('/')}/{quote(path)}", query=parameters).geturl()


async def _send(client: Any, request: HttpRequest, timeouts: dict[str, float]) -> Reply:
    """One try, through the SDK's signing and transport. Its own download retries in a way that cannot be turned off."""
    async with asyncio.timeout(_LONGEST_REQUEST):
        response = (await client._pipeline.run(request, stream=True, retry_total=0, **timeouts)).http_response
        try:
            body = b"".join([piece async for piece in response.iter_raw()])
        finally:
            await response.close()
    return Reply(response.status_code, response.headers, body)


def _path_of(container: str, entry: ElementTree.Element) -> str:
    name = entry.findtext("Name", "")
    return f"{container}/{name if entry.find('Name[@Encoded]') is None else unquote(name)}"


def _marks_folder(metadata: Mapping[str, str]) -> bool:
    return any(key.lower() in ("hdi_isfolder", "is_directory") and text == "true" for key, text in metadata.items())
