"""SFTP through paramiko's client, for what fsspec leaves out: modes, exclusive writes and reconnecting."""

import contextlib
import errno
import socket
import stat
from collections.abc import Callable
from typing import Any, TypeVar

from tfrfs.storage.renaming import RenamingStore

R = TypeVar("R")


class SftpStore(RenamingStore):
    is_remote = True

    def attempt(self, url: str, action: Callable[..., R], *args: Any, **kwargs: Any) -> R:
        def connected() -> R:
            if not self._is_connected():  # fsspec would go on handing out this filesystem, dead.
                self.fs.client.close()
                self.fs._connect()
            with contextlib.suppress(AttributeError, OSError):  # Otherwise most requests wait 40 ms. Not all are TCP.
                self.fs.client.get_transport().sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            try:
                return action(*args, **kwargs)
            except Exception as error:
                if self._is_connected():
                    raise
                raise ConnectionResetError(errno.ECONNRESET, f"the connection was lost ({error})") from None

        return super().attempt(url, connected)

    def create(self, path: str, like: str) -> Any:
        try:
            old = self.fs.ftp.stat(like)
        except FileNotFoundError:
            return self.fs.open(path, "wb")
        file, mode = self.fs.open(path, "wb"), stat.S_IMODE(old.st_mode)
        new = file.stat()
        if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
            for owner in (new.st_uid, old.st_uid):  # A member may set the group, and only root the owner.
                with contextlib.suppress(OSError):
                    file.chown(owner, old.st_gid)
            if file.stat().st_gid != old.st_gid:
                mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3  # Another group gets what anyone had.
        with contextlib.suppress(OSError):  # Gateways to object stores have no modes.
            file.chmod(mode)
        if stat.S_IMODE(file.stat().st_mode) & ~mode & (stat.S_IRGRP | stat.S_IROTH):
            raise PermissionError(errno.EACCES, f"the server cannot make the new file as private as {like}")
        return file

    def create_exclusively(self, path: str, content: bytes) -> bool:
        try:
            file = self.fs.open(path, "wxb")
        except OSError as error:
            if error.errno:
                raise
            if "unsupported" in str(error).lower():
                return False
            raise FileExistsError from None  # The protocol has no code for it.
        with file:
            file.write(content)
        return True

    def rename(self, path: str, target: str, overwrite: bool) -> None:
        ftp = self.fs.ftp
        if overwrite:
            # A version is a size and a time in whole seconds, so a replacement must not share the old file's second.
            with contextlib.suppress(OSError):
                if (later := ftp.stat(target).st_mtime + 1) > ftp.stat(path).st_mtime:
                    ftp.utime(path, (later, later))
            with contextlib.suppress(OSError):  # The server may lack this extension.
                ftp.posix_rename(path, target)
                return
        ftp.rename(path, target)  # The protocol's own rename refuses an existing target.

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        with self.fs.open(path, "rb") as file:
            return b"".join(file.readv([(start, stop - start)]))  # `read` waits for each 32 kB before asking for more.

    def write_to(self, file: Any, content: bytes) -> None:
        # The last byte collects every reply. Left waiting, they would be lost to the next user of the connection.
        for pipelined, part in ((True, content[:-1]), (False, content[-1:])):
            file.set_pipelined(pipelined)
            file.write(part)

    def _is_connected(self) -> bool:
        channel = self.fs.ftp.get_channel()
        return bool(channel.get_transport().is_active() and not channel.closed and not channel.eof_received)
