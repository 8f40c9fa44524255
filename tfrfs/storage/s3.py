"""S3 and its compatibles. s3fs's own files publish on errors, upload serially and ignore preconditions when empty."""

import contextlib
import email.utils
import errno
import math
import re
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from tfrfs.errors import ConflictError
from tfrfs.format.index import EDGE
from tfrfs.storage import s3_client, write_ids
from tfrfs.storage.base import SIDE_FOLDER, Expect, FileInfo, Location, Source, Stage, Traits
from tfrfs.storage.buckets import LABEL, BucketStore, Details, Listing, is_side_file, is_staged
from tfrfs.storage.objects import WRITE_IDS, PreconditionFailed
from tfrfs.storage.retry import retrying
from tfrfs.storage.s3_reads import get_range
from tfrfs.storage.s3_upload import S3Upload, attributes_in, precondition, stranded

_VERSION_QUERY = "?versionId="
_STAGED = re.compile(rf"/{re.escape(SIDE_FOLDER)}/.*({write_ids.PATTERN})\.tmp$")
_LISTINGS = "list_objects_v2", "list_multipart_uploads", "list_object_versions"
_FOLDER_TYPES = ("application/x-directory", "httpd/unix-directory")


class _NamedVersion(NamedTuple):
    """The version of `path` that a name with "?versionId=" selects."""

    etag: str
    path: str
    id: str


class PendingUpload(NamedTuple):
    path: str
    id: str
    age: float  # In seconds, by the server's clock.


class S3Store(BucketStore):
    """A file's version is its ETag, which every read and every edit sends as a precondition."""

    def request(self, method: str, path: str, **parameters: Any) -> dict[str, Any]:
        return retrying(self.request_once, method, path, **parameters)

    def request_once(self, method: str, path: str, **parameters: Any) -> dict[str, Any]:
        bucket, key = self.split(path)
        name = {"Bucket": bucket, "Prefix" if method in _LISTINGS else "Key": key}
        return self.run(s3_client.call, self.fs, method, self.url_of(path), name | parameters)

    def split(self, path: str) -> tuple[str, str]:
        """An access point's name holds slashes. s3fs knows those, but would cut a key at "?versionId="."""
        bucket = self.fs.split_path(path)[0] if path.startswith("arn:") else path.partition("/")[0]
        return bucket, path[len(bucket) + 1 :]

    def host(self) -> str:
        """The client's, which may have its endpoint from the environment or a profile."""
        return urlsplit(self.run(s3_client.endpoint_in_use, self.fs, self.url_of(""))).hostname or ""

    def stat(self, location: Location) -> FileInfo:
        with self.statting(location):
            try:
                details = self.describe(location)
            except (FileNotFoundError, PermissionError):
                if _VERSION_QUERY in location.name and self.fs.version_aware and not is_side_file(location):
                    return self._stat_version(location)
                raise
        if not details.info.size and details.attributes.get("ContentType", "").startswith(_FOLDER_TYPES):
            raise IsADirectoryError(errno.EISDIR, "is a folder", location.url)
        return details.info

    def stat_without_data(self, location: Location) -> FileInfo:
        if _VERSION_QUERY not in location.name:
            with self.statting(location), contextlib.suppress(PermissionError):  # A HEAD's refusal gives no reason.
                if (info := _info_from(self.request("head_object", location.path))).size:
                    return info
        return self.stat(location)

    def describe(self, location: Location) -> Details:
        details = self._details(location.path)
        self.remember(location, details)
        return details

    def read(self, source: Source, start: int, stop: int) -> bytes:
        path, etag, version_id = self.address(source)
        try:
            reply = retrying(get_range, self, path, start, stop, f'"{etag}"', version_id)
        except OSError as error:
            if isinstance(error, PreconditionFailed) or error.errno == errno.ERANGE:
                raise source.changed() from None
            raise
        if reply["ETag"].strip('"') != etag:  # Not every server honours the precondition.
            raise source.changed()
        source.is_known_whole = WRITE_IDS in reply.get("Metadata", ())
        data: bytes = reply["Body"]
        return data

    def address(self, source: Source) -> tuple[str, Hashable, str | None]:
        """The path, ETag and version id by which the server knows a source."""
        version = source.info.version
        if isinstance(version, _NamedVersion):
            return version.path, version.etag, version.id
        return source.location.path, version, None

    def stage(self, location: Location, expect: Expect, traits: Traits) -> Stage:
        if isinstance(expect, FileInfo) and isinstance(expect.version, _NamedVersion):
            raise OSError(errno.EROFS, "a version that is named by its id can only be read", location.url)
        return S3Upload(self, location, expect, traits)

    def remove(self, location: Location, only: FileInfo | None = None) -> None:
        with contextlib.suppress(FileNotFoundError, PreconditionFailed):
            if only or not is_staged(location) or not self._remove_version(location):
                self._delete(location, only)
        self.remember(location, None)
        self.forget(location.path)

    def abort_uploads(self, folder: Location, is_abandoned: Callable[[str], bool] | None = None) -> list[str]:
        """Abort the multipart uploads that failed writes left below a folder, and return their URLs.

        An upload does not say who began it. So these are the uploads of staged files whose writer is not known to run,
        and those that this process failed to abort.
        """
        prefix = f"{folder.path.rstrip('/')}/"
        ours = [
            upload
            for upload in list(stranded)
            if upload.location.path.startswith(prefix) and upload.location.store.identity("") == self.identity("")
        ]
        for upload in ours:
            upload.abort()
        aborted = [upload.location.url for upload in ours]
        with contextlib.suppress(PermissionError, FileNotFoundError):
            for path, upload_id, _ in self.pending_uploads(prefix):
                if (is_abandoned or _is_abandoned)(path):
                    self.abort_upload(path, upload_id)
                    aborted.append(self.url_of(path))
        return aborted

    def abort_upload(self, path: str, upload_id: str) -> None:
        with contextlib.suppress(FileNotFoundError, ConflictError):
            self.request("abort_multipart_upload", path, UploadId=upload_id)

    def pending_uploads(self, prefix: str) -> list[PendingUpload]:
        found: list[PendingUpload] = []
        markers: dict[str, Any] = {}
        bucket = self.split(prefix)[0]
        while True:
            reply = self.request("list_multipart_uploads", prefix, **markers)
            date = email.utils.parsedate_tz(reply["ResponseMetadata"]["HTTPHeaders"].get("date"))
            now = email.utils.mktime_tz(date) if date else time.time()
            for item in reply.get("Uploads", ()):
                age = now - item["Initiated"].timestamp() if "Initiated" in item else math.inf
                found.append(PendingUpload(f"{bucket}/{item['Key']}", item["UploadId"], age))
            following = {name: reply.get(f"Next{name}") for name in ("KeyMarker", "UploadIdMarker")}
            if not reply.get("IsTruncated") or following == markers:
                return found
            markers = following

    def list_page(self, prefix: str, deep: bool, token: str | None, most: int) -> tuple[Listing, str | None]:
        query = {"Delimiter": None if deep else "/", "ContinuationToken": token, "MaxKeys": most}
        reply, bucket = self.request("list_objects_v2", prefix, **query), self.split(prefix)[0]
        found: Listing = {f"{bucket}/{folder['Prefix']}": None for folder in reply.get("CommonPrefixes", ())}
        for item in reply.get("Contents", ()):
            is_file = item.get("ETag") and not item["Key"].endswith("/")
            found[f"{bucket}/{item['Key']}"] = FileInfo(item["Size"], item["ETag"].strip('"')) if is_file else None
        if reply.get("IsTruncated") and reply.get("NextContinuationToken") in (None, "", token):
            raise OSError(errno.EIO, "the listing is cut short, with no way to go on", self.url_of(prefix))
        return found, reply["NextContinuationToken"] if reply.get("IsTruncated") else None

    def old_versions(self, folder: str) -> list[tuple[str, str]]:
        prefix, bucket = f"{folder.rstrip('/')}/", self.split(folder)[0]
        found: list[tuple[str, str]] = []
        markers: dict[str, Any] = {}
        try:
            while True:
                reply = self.request("list_object_versions", prefix, **markers)
                old = (item for item in reply.get("Versions", ()) if not item["IsLatest"])
                found += [(f"{bucket}/{item['Key']}", _VERSION_QUERY + item["VersionId"]) for item in old]
                following = {name: reply.get(f"Next{name}") for name in ("KeyMarker", "VersionIdMarker")}
                if not reply.get("IsTruncated"):
                    return found
                if following == markers:
                    raise OSError(errno.EIO, "the listing is cut short, with no way to go on", self.url_of(prefix))
                markers = following
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.ENOSYS):
                raise
            # A bucket that has never had versioning names no version of any object.
            sample = next((path for path, info in self.list_page(prefix, True, None, 1000)[0].items() if info), None)
            if sample and "VersionId" not in self._details(sample).attributes:
                return []
            raise PermissionError(errno.EACCES, error.strerror, self.url_of(prefix)) from None

    def lists_any_prefix(self, folder: str) -> bool:
        return not self.split(folder)[0].endswith("--x-s3")  # A directory bucket.

    def glob(self, pattern: str) -> Listing:
        if _VERSION_QUERY in pattern:
            hint = "no such version" if self.fs.version_aware else "only a version_aware filesystem reads a version"
            raise FileNotFoundError(errno.ENOENT, hint, self.url_of(pattern))
        return super().glob(pattern)

    def identity(self, path: str) -> Hashable:
        return S3Store, s3_client.endpoint_of(self.fs), path

    def _details(self, path: str, version_id: str | None = None) -> Details:
        try:  # A small GET costs what a HEAD does, brings the bytes that are wanted next, and explains its errors.
            reply = retrying(get_range, self, path, 0, EDGE, None, version_id)
        except OSError as error:
            if error.errno != errno.ERANGE:  # An empty object has no first byte.
                raise
            reply = self.request("head_object", path, VersionId=version_id)
        return Details(_info_from(reply), _metadata_in(reply), attributes_in(reply))

    def _stat_version(self, location: Location) -> FileInfo:
        path, _, version_id = location.path.rpartition(_VERSION_QUERY)
        try:
            info = self._details(path, version_id).info
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            raise FileNotFoundError(errno.ENOENT, "no such version", location.url) from None
        return info._replace(version=_NamedVersion(str(info.version), path, version_id))

    def _delete(self, location: Location, only: FileInfo | None) -> None:
        try:
            self.request("delete_object", location.path, **precondition(only or "anything"))
        except OSError as error:
            if not only or error.errno != errno.ENOSYS:  # Many servers take no precondition on a deletion.
                raise
            if self.stat(location).version == only.version:
                self.request("delete_object", location.path)

    def _remove_version(self, location: Location) -> bool:
        """In a versioned bucket a plain delete only hides an object, which keeps its records and is still billed."""
        with contextlib.suppress(PermissionError):
            if version_id := self.recall(location).attributes.get("VersionId"):
                self.request("delete_object", location.path, VersionId=version_id)
                return True
        return False


def _is_abandoned(path: str) -> bool:
    return bool((staged := _STAGED.search(path)) and not write_ids.is_running(staged[1]))


def _info_from(reply: dict[str, Any]) -> FileInfo:
    """From the reply to a HEAD, or to a GET of the first bytes."""
    size = reply["Size"] if "Size" in reply else reply["ContentLength"]
    return FileInfo(size, reply["ETag"].strip('"'), reply.get("Body"), _metadata_in(reply).get(LABEL))


def _metadata_in(reply: dict[str, Any]) -> dict[str, str]:
    return {key.lower(): value for key, value in reply.get("Metadata", {}).items()}
