"""The cluster of cluster/rayservice.yaml on one machine: `python resilient.py CONFIG`.

It has Redis, a head, two front nodes whose ports it prints, and a node with room for two
Decoders. A head that has died is started again once the file `~/new head` exists.
"""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
from ray._private.node import Node  # noqa: TID251
from ray._private.parameter import RayParams  # noqa: TID251

STORE_BYTES = 128 << 20


def spare_ports():
    """The top of this server's own block of ports. Its Ingresses take theirs from the bottom."""
    return itertools.count(int(os.environ["RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT"]) - 1, -1)


def start(command, **variables):
    environment = {**os.environ, **variables}
    return subprocess.Popen(command.split(), env=environment, start_new_session=True)


def start_worker(gcs_port, ports, **resources):
    """Returns its proxy's port. `ray start` adds no node to a cluster that is kept on loopback."""
    variables = {
        "RAY_SERVE_WORKER_PROXY_HTTP_PORT": str(proxy_port := next(ports)),
        "RAY_SERVE_HAPROXY_METRICS_PORT": str(next(ports)),
        "RAY_SERVE_HAPROXY_STATS_PORT": str(next(ports)),
        "RAY_gcs_rpc_server_reconnect_timeout_s": "600",  # as KubeRay sets it
    }
    parameters = RayParams(
        # Spelled otherwise, or a new head would take this node for a head that is still running.
        gcs_address=f"localhost:{gcs_port}",
        include_log_monitor=False,  # the head's reads the folder that the nodes share
        num_gpus=0,
        object_store_memory=STORE_BYTES,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        env_vars=variables,
        **resources,
    )
    Node(parameters, shutdown_at_exit=False, spawn_reaper=False)
    return proxy_port


def main(config):
    ports = spare_ports()
    redis_port, gcs_port = next(ports), next(ports)
    address, new_head = f"127.0.0.1:{gcs_port}", Path.home() / "new head"

    def start_head():
        command = (
            f"ray start --head --block --port {gcs_port} --num-cpus 0 --num-gpus 0 "
            f"--object-store-memory {STORE_BYTES} "
            "--min-worker-port 0 --max-worker-port 0 --dashboard-agent-listen-port 0"
        )
        return start(command, RAY_REDIS_ADDRESS=f"127.0.0.1:{redis_port}")

    subprocess.run(["ray", "get-auth-token", "--generate"], check=True, capture_output=True)
    start(f"redis-server --bind 127.0.0.1 --port {redis_port} --loglevel warning")
    head = start_head()
    while subprocess.run(["ray", "health-check", "--address", address], check=False).returncode:
        time.sleep(0.5)
    for _ in range(2):
        port = start_worker(gcs_port, ports, num_cpus=0, resources={"front": 1})
        print(f"A front node listens on {port}", flush=True)
    start_worker(gcs_port, ports, num_cpus=2)
    start(f"serve run --address {address} {config}")
    while True:
        time.sleep(0.2)
        if head.poll() is not None and new_head.exists():
            new_head.unlink()
            head = start_head()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main(sys.argv[1])
    finally:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
