"""An SSH server on loopback that offers one key just one thing: `python ssh_server.py PORT KEY SFTP-SERVER...`.

OpenSSH's own sshd needs a system user when root starts it, so only its sftp-server is used.
"""

import contextlib
import socket
import subprocess
import sys
import threading

import paramiko


class OneKey(paramiko.ServerInterface):
    def __init__(self, key):
        self.key = key

    def get_allowed_auths(self, username):
        return "publickey"

    def check_auth_publickey(self, username, key):
        return paramiko.AUTH_SUCCESSFUL if key == self.key else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, chanid):
        return paramiko.OPEN_SUCCEEDED if kind == "session" else paramiko.OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED


class Sftp(paramiko.SubsystemHandler):
    def start_subsystem(self, name, transport, channel):
        near, far = socket.socketpair()
        with near, far, subprocess.Popen(sys.argv[3:], stdin=far, stdout=far):
            threading.Thread(target=relay, args=(near, channel), daemon=True).start()
            relay(channel, near)
            near.shutdown(socket.SHUT_RDWR)


def relay(source, destination):
    with contextlib.suppress(OSError, EOFError):
        while data := source.recv(1 << 18):
            destination.sendall(data)


if __name__ == "__main__":
    key = paramiko.ECDSAKey.from_private_key_file(sys.argv[2])
    listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
    while True:
        connection = listener.accept()[0]
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        transport = paramiko.Transport(connection)
        transport.add_server_key(key)
        transport.set_subsystem_handler("sftp", Sftp)
        transport.start_server(threading.Event(), OneKey(key))
