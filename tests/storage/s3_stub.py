"""A strict stand-in for S3. It enforces preconditions, checksums, part sizes and policies, with S3's error bodies."""

import base64
import datetime
import hashlib
import re
import zlib
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, quote, unquote
from xml.sax.saxutils import escape

from tests.storage.stub_server import Reply, Stub, dechunked, page_of, ranged

_STORED = re.compile(
    r"content-(type|language|disposition)|cache-control|x-amz-(meta-.*|storage-class|object-lock-.*)"
    r"|x-amz-server-side-encryption(-aws-kms-key-id|-bucket-key-enabled|-customer-key-md5)?"
)
_KEY = "x-amz-server-side-encryption-customer-key-md5"
_PERMISSIONS = {
    **dict.fromkeys(["CreateMultipartUpload", "UploadPart", "UploadPartCopy", "CompleteMultipartUpload"], "PutObject"),
    "HeadObject": "GetObject",
    "ListObjectsV2": "ListBucket",
    "ListObjectVersions": "ListBucketVersions",
    "ListParts": "ListMultipartUploadParts",
    "ListMultipartUploads": "ListBucketMultipartUploads",
}
_ERRORS = {
    "AccessDenied": (403, "Access Denied"),
    "BadDigest": (400, "The CRC32 you specified did not match the calculated checksum."),
    "ConditionalRequestConflict": (409, "The conditional request cannot succeed due to a conflicting operation."),
    "EntityTooSmall": (400, "Your proposed upload is smaller than the minimum allowed size"),
    "ExpiredToken": (400, "The provided token has expired."),
    "IncompleteBody": (400, "You did not provide the number of bytes specified by the Content-Length HTTP header."),
    "InternalError": (500, "We encountered an internal error. Please try again."),
    "InvalidArgument": (400, "Invalid version id specified"),
    "InvalidPart": (400, "One or more of the specified parts could not be found."),
    "InvalidRange": (416, "The requested range is not satisfiable"),
    "InvalidRequest": (400, "The request is not valid."),
    "MetadataTooLarge": (400, "Your metadata headers exceed the maximum allowed metadata size"),
    "NoSuchKey": (404, "The specified key does not exist."),
    "NoSuchUpload": (404, "The specified upload does not exist."),
    "NoSuchVersion": (404, "The specified version does not exist."),
    "NotImplemented": (501, "A header you provided implies functionality that is not implemented"),
    "PreconditionFailed": (412, "At least one of the pre-conditions you specified did not hold"),
    "RequestTimeout": (400, "Your socket connection to the server was not read from or written to in time."),
    "SlowDown": (503, "Please reduce your request rate."),
    "TooManyRequests": (429, "Reduce your concurrent request rate for the same object."),
    "XAmzContentSHA256Mismatch": (400, "The provided 'x-amz-content-sha256' header does not match what was computed."),
}


def error(code, status=None, headers=None):
    usual, message = _ERRORS[code]
    return Reply(
        status or usual, headers or {}, _xml("Error", Code=code, Message=message, RequestId="4442587FB7D0A2F9")
    )


@dataclass
class Object:
    data: bytes
    headers: dict = field(default_factory=dict)
    tags: dict = field(default_factory=dict)
    version: str = ""

    def __post_init__(self):
        self.crc = base64.b64encode(zlib.crc32(self.data).to_bytes(4)).decode()
        # No MD5 of the data, as under KMS. It is still the same for the same bytes.
        self.etag = f'"{hashlib.md5(f"{self.crc} {len(self.data)}".encode()).hexdigest()}"'


@dataclass
class Upload:
    name: str
    model: Object
    initiated: datetime.datetime
    parts: dict = field(default_factory=dict)


class S3Stub(Stub):
    """`allows(permission, key or prefix)` is the policy. `tamper(data)` is what is stored once a body has passed."""

    def __init__(self, tls=None):
        super().__init__(tls)
        self.options = {"endpoint_url": self.url, "key": "test", "secret": "test"}
        self.uploads, self.versions, self.part_sizes = {}, {}, []
        self.allows, self.tamper = lambda permission, name: True, lambda data: data
        self.is_versioned = self.wants_equal_parts = self.requester_pays = False
        self.gives_checksums = self.checks_completions = self.checks_copies = True
        self.page_size = 1000

    def contents(self):
        return {name: found.data for name, found in self.objects.items()}

    def put(self, name, data, headers=None, tags=None):
        found = self.objects[name] = Object(data, headers or {}, tags or {}, f"v{next(self.counter)}")
        if self.is_versioned:
            self.versions[name, found.version] = found
        return found

    def classify(self, request):
        query, method = request.query, request.method
        request.name = unquote(request.path[1:].partition("/")[2]) or query.get("prefix", "")
        if "list-type" in query:
            request.action = "ListObjectsV2"
        elif "versions" in query:
            request.action = "ListObjectVersions"
        elif "session" in query:
            request.action = "CreateSession"
        elif "uploads" in query:
            request.action = "CreateMultipartUpload" if method == "POST" else "ListMultipartUploads"
        elif "partNumber" in query:
            request.action = "UploadPartCopy" if request.headers["x-amz-copy-source"] else "UploadPart"
        elif "uploadId" in query:
            request.action = {"GET": "ListParts", "POST": "CompleteMultipartUpload"}.get(method, "AbortMultipartUpload")
        else:
            request.action = f"{method.title()}Object{'Tagging' * ('tagging' in query)}"

    def respond(self, request):
        permission = _PERMISSIONS.get(request.action, request.action) + "Version" * ("versionId" in request.query)
        _require(self.allows(permission, request.name), "AccessDenied")
        _require(not self.requester_pays or request.headers["x-amz-request-payer"], "AccessDenied")
        return getattr(self, request.action)(request)

    def CreateSession(self, request):
        keys = dict.fromkeys(["AccessKeyId", "SecretAccessKey", "SessionToken"], "test")
        return Reply(200, {}, _xml("CreateSessionResult", Credentials=keys | {"Expiration": "2999-01-01T00:00:00Z"}))

    def GetObject(self, request):
        found = self._find(request.name, request.query.get("versionId"), request.headers[_KEY])
        _require(request.headers["If-Match"] in (None, found.etag), "PreconditionFailed")
        counted = found.tags and self.allows("GetObjectTagging", request.name)
        headers = self._headers(found) | found.headers | ({"x-amz-tagging-count": len(found.tags)} if counted else {})
        return ranged(request, found.data, headers, error("InvalidRange"))

    HeadObject = GetObject

    def GetObjectTagging(self, request):
        _require(request.name in self.objects, "NoSuchKey")
        tags = [{"Key": key, "Value": value} for key, value in self.objects[request.name].tags.items()]
        return Reply(200, {}, _xml("Tagging", TagSet={"Tag": tags}))

    def PutObject(self, request):
        data, model = self._received(request), self._model(request)
        self._check(request)
        stored = self.put(request.name, data, model.headers, model.tags)
        return Reply(200, self._headers(stored) | self._checksum(stored))

    def DeleteObject(self, request):
        if version := request.query.get("versionId"):
            if self.objects.get(request.name) is self.versions.pop((request.name, version), 0):
                del self.objects[request.name]
        else:
            self._check(request)
            self.objects.pop(request.name, None)
        return Reply(204)

    def ListObjectsV2(self, request):
        query, prefix = request.query, request.name
        _require("--x-s3" not in request.path or prefix[-1:] in ("", "/"), "InvalidRequest")
        most, after = min(self.page_size, int(query.get("max-keys", 1000))), query.get("continuation-token", "")
        names, folders, token = page_of(self.objects, prefix, query.get("delimiter"), after, most)
        found = {name: self.objects[name] for name in names}
        body = _xml(
            "ListBucketResult",
            KeyCount=len(names) + len(folders),
            EncodingType="url",
            IsTruncated=str(bool(token)).lower(),
            NextContinuationToken=token or [],
            Contents=[{"Key": quote(name), "Size": len(one.data), "ETag": one.etag} for name, one in found.items()],
            CommonPrefixes=[{"Prefix": quote(folder)} for folder in folders],
        )
        return Reply(200, {}, body)

    def ListObjectVersions(self, request):
        after = request.query.get("key-marker", ""), request.query.get("version-id-marker", "")
        every = {(name, "null"): one for name, one in self.objects.items() if not self.is_versioned} | self.versions
        rest = sorted(key for key in every if key[0].startswith(request.name) and key > after)
        page = rest[: self.page_size]
        listed = [
            {"Key": key[0], "VersionId": key[1], "IsLatest": str(self.objects.get(key[0]) is every[key]).lower()}
            for key in page
        ]
        more = {"NextKeyMarker": page[-1][0], "NextVersionIdMarker": page[-1][1]} if page else {}
        is_truncated = str(len(rest) > len(page)).lower()
        return Reply(200, {}, _xml("ListVersionsResult", IsTruncated=is_truncated, Version=listed, **more))

    def CreateMultipartUpload(self, request):
        upload_id = f"u{next(self.counter)}"
        self.uploads[upload_id] = Upload(request.name, self._model(request), datetime.datetime.now(datetime.UTC))
        return Reply(200, {}, _xml("InitiateMultipartUploadResult", UploadId=upload_id))

    def UploadPart(self, request):
        part = self._add_part(request, self._received(request))
        return Reply(200, {"ETag": part.etag} | self._checksum(part))

    def UploadPartCopy(self, request):
        headers = request.headers
        path, _, version = headers["x-amz-copy-source"].partition("?versionId=")
        name = unquote(path).lstrip("/").partition("/")[2]
        _require(self.allows("GetObject", name), "AccessDenied")
        source = self._find(name, version, headers[_KEY.replace("x-amz-", "x-amz-copy-source-")])
        wanted = headers["x-amz-copy-source-if-match"]
        _require(not (wanted and self.wants_equal_parts), "NotImplemented")
        _require(wanted in (None, source.etag) or not self.checks_copies, "PreconditionFailed")
        first, last = map(int, re.findall(r"\d+", headers["x-amz-copy-source-range"] or f"0-{len(source.data) - 1}"))
        _require(last < len(source.data), "InvalidRequest")
        part = self._add_part(request, self.tamper(source.data[first : last + 1]))
        return Reply(200, {}, _xml("CopyPartResult", ETag=part.etag))

    def ListParts(self, request):
        after = int(request.query.get("part-number-marker", 0))
        parts = sorted(item for item in self._upload(request).parts.items() if item[0] > after)
        page = [{"PartNumber": number, "Size": len(part.data)} for number, part in parts[: self.page_size]]
        return Reply(200, {}, _xml("ListPartsResult", IsTruncated=str(len(parts) > len(page)).lower(), Part=page))

    def CompleteMultipartUpload(self, request):
        upload, text = self._upload(request), request.body.decode()
        parts = [upload.parts.get(int(number)) for number in re.findall(r"<PartNumber>(\d+)", text)]
        _require([part and part.etag for part in parts] == re.findall(r"<ETag>(.*?)<", text), "InvalidPart")
        sizes = self.part_sizes = [len(part.data) for part in parts]
        _require(all(size >= 5 << 20 for size in sizes[:-1]), "EntityTooSmall")
        _require(not self.wants_equal_parts or set(sizes[:-1]) <= {max(sizes)}, "InvalidPart")
        if self.checks_completions:
            _require(int(request.headers["x-amz-mp-object-size"] or sum(sizes)) == sum(sizes), "InvalidRequest")
            self._check(request)
        stored = self.put(upload.name, b"".join(part.data for part in parts), upload.model.headers, upload.model.tags)
        del self.uploads[request.query["uploadId"]]
        return Reply(200, self._headers(stored), _xml("CompleteMultipartUploadResult", ETag=stored.etag))

    def AbortMultipartUpload(self, request):
        self._upload(request)
        del self.uploads[request.query["uploadId"]]
        return Reply(204)

    def ListMultipartUploads(self, request):
        after = request.query.get("key-marker", ""), request.query.get("upload-id-marker", "")
        found = sorted((one.name, key) for key, one in self.uploads.items() if one.name.startswith(request.name))
        rest = [entry for entry in found if entry > after]
        page = [
            {"Key": name, "UploadId": key, "Initiated": self.uploads[key].initiated.isoformat()}
            for name, key in rest[: self.page_size]
        ]
        more = {"NextKeyMarker": page[-1]["Key"], "NextUploadIdMarker": page[-1]["UploadId"]} if page else {}
        is_truncated = str(len(rest) > len(page)).lower()
        return Reply(200, {}, _xml("ListMultipartUploadsResult", IsTruncated=is_truncated, Upload=page, **more))

    def _find(self, name, version, customer_key):
        if version:
            _require(re.fullmatch(r"v\d+", version), "InvalidArgument")
            _require((name, version) in self.versions, "NoSuchVersion")
            return self.versions[name, version]
        _require(name in self.objects, "NoSuchKey" if self.allows("ListBucket", None) else "AccessDenied")
        _require(self.objects[name].headers.get(_KEY) == customer_key, "InvalidRequest")
        return self.objects[name]

    def _check(self, request):
        found = self.objects.get(request.name)
        _require(not (request.headers["If-None-Match"] and found), "PreconditionFailed")
        if wanted := request.headers["If-Match"]:
            _require(self.allows("GetObject", request.name), "AccessDenied")
            _require(found, "NoSuchKey")
            _require(wanted == found.etag, "PreconditionFailed")

    def _received(self, request):
        headers, data, trailers = request.headers, request.body, {}
        if "aws-chunked" in (headers["Content-Encoding"] or ""):
            data, trailers = dechunked(data)
        _require(
            len(data) == int(headers["X-Amz-Decoded-Content-Length"] or headers["Content-Length"]), "IncompleteBody"
        )
        crc = trailers.get("x-amz-checksum-crc32") or headers["x-amz-checksum-crc32"]
        _require(crc in (None, base64.b64encode(zlib.crc32(data).to_bytes(4)).decode()), "BadDigest")
        if len(signed := headers["x-amz-content-sha256"] or "") == 64:
            _require(signed == hashlib.sha256(data).hexdigest(), "XAmzContentSHA256Mismatch")
        return self.tamper(data)

    def _model(self, request):
        headers = {key.lower(): value for key, value in request.headers.items() if _STORED.fullmatch(key.lower())}
        metadata = [key.removeprefix("x-amz-meta-") + headers[key] for key in headers if key.startswith("x-amz-meta-")]
        _require(sum(map(len, metadata)) <= 2048, "MetadataTooLarge")
        tags = dict(parse_qsl(request.headers["x-amz-tagging"] or "", keep_blank_values=True))
        _require(not tags or self.allows("PutObjectTagging", request.name), "AccessDenied")
        return Object(b"", headers, tags)

    def _upload(self, request):
        _require(request.query["uploadId"] in self.uploads, "NoSuchUpload")
        return self.uploads[request.query["uploadId"]]

    def _add_part(self, request, data):
        upload = self._upload(request)
        _require(upload.model.headers.get(_KEY) == request.headers[_KEY], "InvalidRequest")
        part = upload.parts[int(request.query["partNumber"])] = Object(data)
        return part

    def _headers(self, found):
        encryption = {key: value for key, value in found.headers.items() if "encryption" in key}
        return {"ETag": found.etag, **encryption} | ({"x-amz-version-id": found.version} if self.is_versioned else {})

    def _checksum(self, found):
        return {"x-amz-checksum-crc32": found.crc} if self.gives_checksums else {}


def s3_stub(tls=None):
    return S3Stub(tls).serving()


def _require(condition, code):
    if not condition:
        raise error(code)


def _xml(root, **children):
    def element(tag, value):
        if isinstance(value, list):
            return "".join(element(tag, item) for item in value)
        inner = "".join(element(*child) for child in value.items()) if isinstance(value, dict) else escape(str(value))
        return f"<{tag}>{inner}</{tag}>"

    return f'<?xml version="1.0" encoding="UTF-8"?>\n{element(root, children)}'.encode()
