"""An HTTP proxy on loopback that logs requests, and can slow them down or break them."""

import asyncio
import contextlib
import sys
import threading
import time
from dataclasses import dataclass, field
from urllib.parse import urlsplit

_STEP = 1 << 18


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    sent: int = 0
    received: int = 0


@dataclass
class Proxy:
    """`fault(request)` may answer a status, a (status, body), "reset", "stall", "cut" (half the reply) or "lose"."""

    upstream: str
    delay: float = 0
    bytes_per_second: float = 0
    fault: object = None
    log: list = field(default_factory=list)
    url: str = ""

    async def serve(self, client, to_client):
        address = urlsplit(self.upstream)
        with contextlib.suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            server, to_server = await asyncio.open_connection(address.hostname, address.port, limit=_STEP)
            try:
                while await self._exchange(client, to_client, server, to_server):
                    pass
            finally:
                to_server.close()
        to_client.close()

    async def _exchange(self, client, to_client, server, to_server):
        line, headers, head = await _read_head(client)
        request = Request(*line.split()[:2], headers)
        self.log.append(request)
        fault = self.fault and self.fault(request)
        await asyncio.sleep(3600 if fault == "stall" else self.delay)
        if fault == "reset":
            return to_client.transport.abort()
        if "expect" in headers:
            to_client.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if isinstance(fault, int | tuple):
            status, body = fault if isinstance(fault, tuple) else (fault, b"")
            await client.readexactly(int(headers.get("content-length", 0)))
            to_client.write(
                b"HTTP/1.1 %d Injected\r\nContent-Length: %d\r\nConnection: close\r\n\r\n" % (status, len(body))
            )
            to_client.write(body)
            return False
        to_server.write(head)
        request.sent = await self._relay(client, to_server, int(headers.get("content-length", 0)))
        line = "HTTP/1.1 100"
        while line.split()[1] == "100":
            line, headers, head = await _read_head(server)
        if fault == "lose":
            return to_client.transport.abort()
        to_client.write(head)
        if request.method == "HEAD" or line.split()[1] in ("204", "304"):
            pass
        elif "chunked" in headers.get("transfer-encoding", ""):
            while (size := await server.readline()) and (data := await server.readexactly(int(size, 16) + 2)):
                to_client.write(size + data)
                if len(data) == 2:
                    break
        else:
            size = int(headers.get("content-length", 1 << 60))
            request.received = await self._relay(server, to_client, size // 2 if fault == "cut" else size)
        await to_client.drain()
        return fault != "cut" and headers.get("connection") != "close" and line.startswith("HTTP/1.1")

    async def _relay(self, reader, writer, size):
        moved, start = 0, time.monotonic()
        while moved < size and (data := await reader.read(min(_STEP, size - moved))):
            moved += len(data)
            if self.bytes_per_second and (early := start + moved / self.bytes_per_second - time.monotonic()) > 0.001:
                await asyncio.sleep(early)
            writer.write(data)
            await writer.drain()
        return moved


async def _read_head(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    line, *fields = head.decode("latin-1").strip().split("\r\n")
    return line, {name.lower(): value.strip() for name, _, value in (text.partition(":") for text in fields)}, head


@contextlib.contextmanager
def proxying(upstream, **settings):
    proxy, ready, stop = Proxy(upstream, **settings), threading.Event(), []

    async def main():
        server = await asyncio.start_server(proxy.serve, "127.0.0.1", 0, limit=_STEP, backlog=1024)
        proxy.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        done, loop = asyncio.Event(), asyncio.get_running_loop()
        stop.append(lambda: loop.call_soon_threadsafe(done.set))
        ready.set()
        await done.wait()
        server.close()

    thread = threading.Thread(target=asyncio.run, args=(main(),), daemon=True)
    thread.start()
    ready.wait()
    try:
        yield proxy
    finally:
        stop[0]()
        thread.join()


async def _serve_forever(upstream, port, delay, bytes_per_second):
    proxy = Proxy(upstream, float(delay), float(bytes_per_second))
    server = await asyncio.start_server(proxy.serve, "127.0.0.1", int(port), limit=_STEP, backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve_forever(*sys.argv[1:]))
