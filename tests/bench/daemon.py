"""A skimd on loopback, for as long as a measurement takes."""

import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection

from tests.paths import BUILD

POLL_S = 0.01
START_TIMEOUT_S = 600  # It may have a model to download.


@dataclass(frozen=True)
class Daemon:
    port: int
    start_s: float  # From launch to ready.


def is_ready(port: int) -> bool:
    try:
        with closing(HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
    except OSError:
        return False


@contextmanager
def launch(model: str, flags: list[str]) -> Iterator[Daemon]:
    """If the daemon ends by itself, its last words are the error."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [str(BUILD / "skimd"), "serve", model, "--host", "127.0.0.1", "--port", str(port), *flags]
    start = time.perf_counter()
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not is_ready(port):
                if process.poll() is not None or time.perf_counter() - start > START_TIMEOUT_S:
                    raise TimeoutError("skimd did not become ready")
                time.sleep(POLL_S)
            yield Daemon(port, time.perf_counter() - start)
        finally:
            status = process.poll()
            process.kill()
            if status is not None:
                log.seek(0)
                last_words = log.read()[-600:].decode(errors="replace").strip()
                raise RuntimeError(f"skimd ended with status {status}: {last_words}")
