"""Ports and files that no other server on this machine has."""

import contextlib
import random
import socket
from collections.abc import Iterator
from pathlib import Path

from tokenlift.errors import SetupError

# Between Ray's workers' ports and its replicas'. A port that the system picks could be picked
# again, for one of Ray's sockets, before it is bound.
_QUIET = range(20_000, 30_000)


def free_ports() -> Iterator[int]:
    for port in random.SystemRandom().sample(_QUIET, len(_QUIET)):
        with contextlib.suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port
    raise SetupError(f"No port from {_QUIET[0]} to {_QUIET[-1]} is free.")


def private_haproxy(folder: Path) -> dict[str, str]:
    ports = free_ports()
    values = {
        "CONFIG_FILE_LOC": folder / "haproxy.cfg",
        "SOCKET_PATH": folder / "admin.sock",
        "SERVER_STATE_BASE": folder,
        "SERVER_STATE_FILE": folder / "server-state",
        "EXPORTER_SOCKET_PATH": folder / "exporter.sock",
        "METRICS_SOCKET_PATH": folder / "metrics.sock",
        "METRICS_PORT": next(ports),
        "STATS_PORT": next(ports),
    }
    return {f"RAY_SERVE_HAPROXY_{name}": str(value) for name, value in values.items()}
