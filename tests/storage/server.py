"""A real S3 server on loopback: MinIO if it is on the PATH, and else moto's."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

KEY, SECRET = "dummy-key", "dummy-secret-value"
MINIO = shutil.which("minio")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def client_settings(endpoint):
    """An environment in which AWS clients know of nothing but this endpoint."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }


@contextmanager
def running(folder):
    """Yields the server's port once it serves."""
    port = free_port()
    if MINIO:
        command = [MINIO, "server", f"--address=127.0.0.1:{port}", f"--certs-dir={folder}/certs"]
        command += [f"--console-address=127.0.0.1:{free_port()}", f"{folder}/data"]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    settings = {
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    log = Path(folder, "server.log")
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | settings)
    try:
        deadline = time.monotonic() + 90
        while not _serves(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The S3 server did not start:\n{log.read_text()}")
            time.sleep(0.1)
        yield port
    finally:
        process.kill()
        process.wait()


def _serves(port):
    try:
        with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
            connection.sendall(b"GET / HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")
            return connection.recv(12)[9:] in (b"200", b"403")
    except OSError:
        return False
