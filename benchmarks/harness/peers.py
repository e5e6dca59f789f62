"""Starts another OpenAI-compatible server, such as llama.cpp's, to compare Tokenlift with."""

import contextlib
import shlex
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from harness.servers import START_TIMEOUT_S, Server, stop
from tokenlift.cli.ports import free_port


@contextlib.contextmanager
def serve_peer(command: str, **fields: object) -> Iterator[Server]:
    """Runs the command, with `{port}` and the given fields filled in, until /health answers."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    words = [word.format(port=port, **fields) for word in shlex.split(command)]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(words, stdout=log, stderr=log, start_new_session=True)
        try:
            deadline = time.monotonic() + START_TIMEOUT_S
            while not _is_healthy(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    text = Path(log.name).read_text(errors="replace")
                    raise SystemExit(f"The peer did not start. Its log ends:\n{text[-3000:]}")
                time.sleep(0.1)
            yield Server(url, process.pid)
        finally:
            stop(process)


def _is_healthy(url: str) -> bool:
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with without_proxy.open(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False
