"""Storage servers on loopback, shared by the tests and the benchmarks."""

import base64
import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from http.server import ThreadingHTTPServer
from pathlib import Path

BUCKET = "bkt"
TOOLS = Path(__file__).parents[1] / ".tools"

# Without these, the cloud clients and TensorFlow probe metadata addresses.
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}
os.environ.update(OFFLINE)


def free_port(*also_plus):
    """A free port, such that the ports at these distances above it are free too."""
    for port in range(11000 + int.from_bytes(os.urandom(2)) % 9000, 22000):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            for distance in (0, *also_plus):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port + distance))
            return port
    raise OSError("no free port")


def wait_until(ready, seconds=90):
    deadline = time.monotonic() + seconds
    while True:
        try:
            return ready()
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


@contextlib.contextmanager
def running(command, port, **popen):
    """Run a server until the block ends, and give its URL once it accepts connections."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(list(map(str, command)), **quiet | popen)
    try:
        wait_until(lambda: socket.create_connection(("127.0.0.1", port)).close())
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


def _s3_options(endpoint):
    import s3fs

    options = {"endpoint_url": endpoint, "key": "test", "secret": "test"}
    fs = s3fs.S3FileSystem(**options)
    wait_until(lambda: fs.exists(BUCKET) or fs.call_s3("create_bucket", Bucket=BUCKET))
    with fs.open(f"{BUCKET}/ready", "wb", block_size=5 << 20) as file:  # SeaweedFS takes long over its first part.
        file.write(bytes(6 << 20))
    return options


@contextlib.contextmanager
def moto():
    """Storage options for moto's S3 server."""
    port = free_port()
    with running([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port], port) as endpoint:
        yield _s3_options(endpoint)


@contextlib.contextmanager
def gcs_emulator():
    """Storage options for the GCS emulator."""
    port = free_port()
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "-H", "127.0.0.1", "--port", port]
    with running([*command, "--in-memory", "--default-bucket", BUCKET], port) as endpoint:
        yield {"endpoint_url": endpoint, "token": "anon", "project": "test"}


def find_tool(name, folder=""):
    """A program from `make interop`, or else from the PATH."""
    return shutil.which(name, path=f"{TOOLS / folder / 'bin'}{os.pathsep}{os.environ['PATH']}")


def find_weed():
    return find_tool("weed")


@contextlib.contextmanager
def seaweedfs(parent=None):
    """Storage options for SeaweedFS, an S3 server that enforces preconditions."""
    port = free_port(1, 2, 3, 10000, 10001, 10002, 10003)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        command = [
            *(find_weed(), "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *(f"-s3.port={port}", f"-master.port={port + 1}", f"-volume.port={port + 2}", f"-filer.port={port + 3}"),
            *("-s3", "-s3.port.iceberg=0", "-master.telemetry=false"),
            *("-master.volumeSizeLimitMB=1024", "-volume.max=60"),
        ]
        with running(command, port, cwd=folder) as endpoint:
            yield _s3_options(endpoint)


def azure_options(endpoint, key):
    return {"connection_string": f"AccountName=account;AccountKey={key};BlobEndpoint={endpoint}/account"}


@contextlib.contextmanager
def azurite():
    """The address of Microsoft's Blob Storage emulator, and the key of its account."""
    from azure.storage.blob import BlobServiceClient

    port, key = free_port(), base64.b64encode(os.urandom(32)).decode()
    program = find_tool("azurite-blob", "azurite")
    command = [program, "--blobHost", "127.0.0.1", "--blobPort", port, "--disableTelemetry", "--inMemoryPersistence"]
    # Its own Node.js is beside it. The SDK is often newer than the emulator.
    path = f"{Path(program).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"AZURITE_ACCOUNTS": f"account:{key}", "PATH": path}
    with (
        tempfile.TemporaryDirectory() as folder,
        running([*command, "--silent", "--skipApiVersionCheck"], port, cwd=folder, env=environment) as endpoint,
    ):
        with BlobServiceClient.from_connection_string(azure_options(endpoint, key)["connection_string"]) as client:
            client.create_container(BUCKET)
        yield endpoint, key


def find_sftp_server():
    return shutil.which("sftp-server", path=f"{TOOLS}/openssh/libexec:/usr/lib/openssh:/usr/libexec")


@contextlib.contextmanager
def openssh(*arguments):
    """The address of OpenSSH's SFTP server, and storage options with a throwaway key for it."""
    import paramiko

    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        paramiko.ECDSAKey.generate().write_private_key_file(key := f"{folder}/key")
        command = [sys.executable, Path(__file__).with_name("ssh_server.py"), port, key, find_sftp_server()]
        with running([*command, *arguments], port):
            options = {"username": "test", "key_filename": key, "allow_agent": False, "look_for_keys": False}
            yield f"sftp://127.0.0.1:{port}", options


@contextlib.contextmanager
def serving(handler, tls=None, **attributes):
    """A server in this process for a request handler class, with a `url`, a `log` and these attributes."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        vars(server).update(attributes, log=[], url=f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}")
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


@contextlib.contextmanager
def slowed(options, delay=0.03, bytes_per_second=25e6):
    """The same storage options, through a proxy process that delays each request and caps each connection."""
    port = free_port()
    command = [sys.executable, Path(__file__).with_name("proxy.py"), options["endpoint_url"], port]
    with running([*command, delay, bytes_per_second], port) as endpoint:
        yield options | {"endpoint_url": endpoint}
