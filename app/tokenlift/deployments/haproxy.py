"""Keeps other users of a machine away from HAProxy's sockets and files."""

import os
from pathlib import Path

import ray
from ray.serve._private import constants

from tokenlift.protocol.errors import SetupError


def make_folders_private() -> None:
    """Ray gives the admin socket mode 666, with no setting for it, so its folder has to guard it.

    Whoever reaches that socket can send the server's requests, keys and all, to another address.
    """
    if not constants.RAY_SERVE_ENABLE_HA_PROXY:
        return
    files = (
        constants.RAY_SERVE_HAPROXY_SOCKET_PATH,
        constants.RAY_SERVE_HAPROXY_CONFIG_FILE_LOC,
        constants.RAY_SERVE_HAPROXY_SERVER_STATE_FILE,
        constants.RAY_SERVE_HAPROXY_EXPORTER_SOCKET_PATH,
        constants.RAY_SERVE_HAPROXY_METRICS_SOCKET_PATH,
    )
    for parent in {Path(file).parent for file in files}:
        # Ray puts each file in a subfolder that is named after the node.
        folder = parent / ray.get_runtime_context().get_node_id()
        for one in (parent, folder):
            one.mkdir(0o700, parents=True, exist_ok=True)
            if one.lstat().st_uid not in (0, os.getuid()):
                raise SetupError(
                    f"{one} belongs to another user, who could replace HAProxy's files in it. "
                    "Have it removed, or use `tokenlift serve`, which has a folder of its own."
                )
        folder.chmod(0o700)
