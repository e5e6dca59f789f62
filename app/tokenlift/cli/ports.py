"""Ports and files that no other server on this machine has."""

import contextlib
import random
import socket
from collections.abc import Iterator
from pathlib import Path

from tokenlift.protocol.errors import SetupError

# Both ranges lie between the ports of Ray's workers and those of `serve run`'s replicas. A port
# that the system picks could be picked again, for one of Ray's sockets, before it is bound.
_SINGLES = range(20_000, 22_000)
_BLOCKS = range(22_000, 30_000, 100)


def free_port() -> int:
    with _bind_one_of(_SINGLES) as bound:
        return int(bound.getsockname()[1])


@contextlib.contextmanager
def private_serve(folder: Path) -> Iterator[dict[str, str]]:
    """The variables that keep one Ray Serve apart from the others, for as long as it lasts.

    HAProxy goes on sending requests to a dead Ingress's port for a moment. If another server's
    Ingress could take that port, it would answer them. So each server has a block of ports, and
    holds the first as a lock.
    """
    with _bind_one_of(_BLOCKS) as lock:
        first = lock.getsockname()[1]
        values = {
            "HAPROXY_CONFIG_FILE_LOC": folder / "haproxy.cfg",
            "HAPROXY_SOCKET_PATH": folder / "admin.sock",
            "HAPROXY_SERVER_STATE_BASE": folder,
            "HAPROXY_SERVER_STATE_FILE": folder / "server-state",
            "HAPROXY_EXPORTER_SOCKET_PATH": folder / "exporter.sock",
            "HAPROXY_METRICS_SOCKET_PATH": folder / "metrics.sock",
            "HAPROXY_METRICS_PORT": first + 1,
            "HAPROXY_STATS_PORT": first + 2,
            "FALLBACK_PROXY_HTTP_PORT": first + 3,
            "DIRECT_INGRESS_MIN_HTTP_PORT": first + 4,
            "DIRECT_INGRESS_MAX_HTTP_PORT": first + _BLOCKS.step,  # the first that isn't used
        }
        yield {f"RAY_SERVE_{name}": str(value) for name, value in values.items()}


def _bind_one_of(ports: range) -> socket.socket:
    for port in random.SystemRandom().sample(ports, len(ports)):
        with contextlib.suppress(OSError):
            return socket.create_server(("127.0.0.1", port))
    raise SetupError(f"No port from {ports[0]} to {ports[-1]} is free.")
