"""Kept-alive HTTP connections to one S3 host, used on the caller's thread, with the settings of botocore's client."""

import functools
import http.client
import os
import re
import ssl
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, cast
from urllib.parse import urlsplit

from aiobotocore.httpsession import AIOHTTPSession
from botocore.httpsession import get_cert_path
from botocore.utils import get_environ_proxies

_IDLE_SECONDS = 12  # As in aiobotocore. S3 closes a connection after about 20.
_LONGEST_ERROR = _LONGEST_LINE = 1 << 16
_MOST_FIELDS = 1000
_STATUS_LINE = re.compile(rb"HTTP/1\.([01]) (\d{3})\s")


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]  # By lower-case name.
    body: bytes


class _Response(http.client.HTTPResponse):
    """Reads the head by itself, as the standard library's e-mail parser would double the cost of a small read."""

    def begin(self) -> None:
        self.status = 100
        while self.status < 200:
            if not (line := self.fp.readline(_LONGEST_LINE)):
                raise http.client.RemoteDisconnected("the server closed the connection without a reply")
            if not (start := _STATUS_LINE.match(line)):
                raise http.client.BadStatusLine(repr(line[:80]))
            self.status, self.fields = int(start[2]), self._read_fields()
        self.chunked, self.chunk_left = self.fields.get("transfer-encoding", "").lower() == "chunked", None
        length = self.fields.get("content-length", "")
        self.length = int(length) if length.isdecimal() and not self.chunked else None
        is_kept = start and start[1] == b"1" and "close" not in self.fields.get("connection", "").lower()
        self.will_close = not (is_kept and (self.chunked or self.length is not None))

    def _read_fields(self) -> dict[str, str]:
        fields: dict[str, str] = {}
        for _number in range(_MOST_FIELDS):
            if (line := self.fp.readline(_LONGEST_LINE)) in (b"\r\n", b"\n"):
                return fields
            name, _, value = line.decode("latin-1").partition(":")
            fields[name.lower()] = value.strip()
        raise http.client.HTTPException("the head of the reply is cut short, or has no end")


class Connections:
    """Threads share them. They belong to one client, so a forked process, which builds its own, never uses them."""

    def __init__(self, fs: Any, config: Any, url: str) -> None:
        address = urlsplit(url)
        self._new: Callable[..., http.client.HTTPConnection] = functools.partial(
            http.client.HTTPConnection, address.netloc
        )
        if address.scheme == "https":
            self._new = functools.partial(http.client.HTTPSConnection, address.netloc, context=_tls(fs, config))
        self._connect_timeout, self._read_timeout = config.connect_timeout, config.read_timeout
        self._places = threading.Semaphore(config.max_pool_connections or 1 << 30)
        self._idle: deque[tuple[http.client.HTTPConnection, float]] = deque()
        weakref.finalize(self, _close_all, self._idle).atexit = False

    def get(self, target: str, headers: dict[str, str], most: int) -> Reply:
        """The reply to a GET. A body of more than `most` bytes is an error, as it may be the whole of a huge object."""
        with self._places:
            if kept := self._take_idle():
                try:
                    return self._exchange(kept, target, headers, most)
                except (ConnectionError, ssl.SSLEOFError):  # The server may have closed it while it lay idle.
                    pass
            return self._exchange(self._new(timeout=self._connect_timeout), target, headers, most)

    def _take_idle(self) -> http.client.HTTPConnection | None:
        try:
            while True:
                connection, since = self._idle.pop()
                if time.monotonic() - since < _IDLE_SECONDS:
                    return connection
                connection.close()
        except IndexError:
            return None

    def _exchange(
        self, connection: http.client.HTTPConnection, target: str, headers: dict[str, str], most: int
    ) -> Reply:
        try:
            if not connection.sock:
                connection.response_class = _Response
                connection.connect()
                connection.sock.settimeout(self._read_timeout)
            connection.request("GET", target, headers=headers)
            with cast(_Response, connection.getresponse()) as reply:
                most = most if reply.status < 300 else _LONGEST_ERROR
                if (reply.length or 0) > most or len(body := reply.read(most + 1)) > most:
                    raise http.client.HTTPException(f"asked for {headers['Range']}, and got a longer reply")
                if reply.length:
                    raise http.client.IncompleteRead(body, reply.length)
        except BaseException:
            connection.close()
            raise
        if connection.sock:
            self._idle.append((connection, time.monotonic()))
        return Reply(reply.status, reply.fields, body)


def goes_direct(fs: Any, config: Any, url: str) -> bool:
    """Whether the client reaches this URL as `Connections` would: with no proxy, and no transport of the user's."""
    proxies = get_environ_proxies(url) | get_environ_proxies(fs.s3.meta.endpoint_url) | (config.proxies or {})
    connector = set(getattr(config, "connector_args", None) or ()) - {"keepalive_timeout"}
    is_usual = getattr(config, "http_session_cls", AIOHTTPSession) is AIOHTTPSession and not connector
    return is_usual and not proxies.get(urlsplit(url).scheme)


def _tls(fs: Any, config: Any) -> ssl.SSLContext:
    """Trusts just what the client trusts: the first that is set of these, in botocore's order."""
    choices = fs.client_kwargs.get("verify"), fs.session.get_config_variable("ca_bundle")
    verify = next(one for one in (*choices, os.environ.get("REQUESTS_CA_BUNDLE", True)) if one is not None)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if verify:
        context.load_verify_locations(get_cert_path(verify))
    else:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if certificate := config.client_cert:
        context.load_cert_chain(*([certificate] if isinstance(certificate, str) else certificate))
    return context


def _close_all(idle: deque[tuple[http.client.HTTPConnection, float]]) -> None:
    for connection, _ in idle:
        connection.close()
