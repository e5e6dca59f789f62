"""Starts another OpenAI-compatible server, such as llama.cpp's, to compare Tokenlift with."""

import contextlib
import shlex
import urllib.request
from collections.abc import Iterator

from harness.servers import Server, started
from tokenlift.cli.ports import free_port


@contextlib.contextmanager
def serve_peer(command: str, **fields: object) -> Iterator[Server]:
    """Runs the command, with `{port}` and the given fields filled in, until /health answers."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    words = [word.format(port=port, **fields) for word in shlex.split(command)]
    with started(words, lambda _log: _is_healthy(url)) as pid:
        yield Server(url, pid)


def _is_healthy(url: str) -> bool:
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with without_proxy.open(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False
