"""Serves a settings file on a Ray cluster whose nodes are all on this machine, until Ctrl-C.

The head holds no Decoder. Ray's autoscaler starts a worker node for each Decoder that Serve asks
for, and ends it when it is idle.
"""

import argparse
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import yaml

from tokenlift.cli.config_file import read_config
from tokenlift.cli.ports import free_port, private_serve
from tokenlift.config.settings import parse_settings
from tokenlift.deployments.config_checks import check_address, parse_config
from tokenlift.protocol.errors import SetupError

BIN = Path(sys.executable).parent
HEAD_ID = "f" * 51 + "00000"  # the provider below counts its nodes up from this one
PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
STORE_BYTES = 128 << 20


def cluster_config(address: str, num_workers: int, num_cpus: int, idle_s: float) -> dict[str, Any]:
    resources = {"CPU": num_cpus, "object_store_memory": STORE_BYTES}
    commands = "initialization setup head_setup worker_setup head_start_ray worker_start_ray"
    return {
        "cluster_name": "local",
        "max_workers": num_workers,
        "idle_timeout_minutes": idle_s / 60,
        "provider": {
            "type": "external",
            "module": PROVIDER,
            "gcs_address": address,
            "head_node_id": HEAD_ID,
            "launch_multiple": True,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": resources, "node_config": {}, "max_workers": num_workers},
        },
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{name}_commands": [] for name in commands.split()},
    }


def serve_config(file: Path, num_workers: int, num_cpus: int) -> dict[str, Any]:
    """The file, with numbers for the sizes that `auto` would take from a node that isn't there."""
    config = read_config(file)
    config["proxy_location"] = "HeadOnly"  # the nodes share one set of ports
    application = config["applications"][0]
    args = application["args"] = application.get("args") or {}
    settings = parse_settings(args)
    for section, key, value in (
        ("engine", "threads", num_cpus),
        ("engine", "kv_cache_tokens", 32_768),
        ("autoscaling", "max_replicas", num_workers),
    ):
        if getattr(getattr(settings, section), key) == "auto":
            args[section] = {**(args.get(section) or {}), key: value}
    ours = {**application, "import_path": "tokenlift:build"}
    check_address(parse_config({**config, "applications": [ours]}).http_options, settings)
    return config


def start_head(port: int, config: Path) -> subprocess.Popen[bytes]:
    subprocess.run([BIN / "ray", "get-auth-token", "--generate"], check=True, capture_output=True)
    variables = {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": HEAD_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID,
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    }
    command = (
        f"start --head --block --num-cpus 0 --num-gpus 0 --port {port} "
        f"--object-store-memory {STORE_BYTES} "
        "--min-worker-port 0 --max-worker-port 0 --dashboard-agent-listen-port 0"
    )
    return subprocess.Popen(
        [BIN / "ray", *command.split(), "--autoscaling-config", config],
        env={**os.environ, **variables},
        stdout=subprocess.DEVNULL,
        start_new_session=True,  # or Ctrl-C would end it before its processes are listed
    )


def wait_for_head(head: subprocess.Popen[bytes], port: int) -> None:
    while head.poll() is None:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.2)
    raise SetupError("Ray's head did not start; the cause is above.")


def end_tree(root: subprocess.Popen[bytes]) -> None:
    """The worker nodes don't end with the head, so each process is ended by its id."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [(top := psutil.Process(root.pid)), *top.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    root.wait()


def main(file: Path, workers: int, cpus: int, idle: float) -> None:
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # keeps the nodes on 127.0.0.1
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"  # unlike `ray.init`, `ray start` would report
    os.environ.pop("RAY_ADDRESS", None)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.ExitStack() as stack:
        # Ray's sockets need a short path, and a later `serve run` must not find this address.
        folder = tempfile.TemporaryDirectory(prefix="tl", dir="/tmp", ignore_cleanup_errors=True)
        os.environ["RAY_TMPDIR"] = name = stack.enter_context(folder)
        os.environ.update(stack.enter_context(private_serve(Path(name))))
        nodes, application = Path(name, "cluster.yaml"), Path(name, "serve_config.yaml")
        address = f"127.0.0.1:{(port := free_port())}"
        application.write_text(yaml.safe_dump(serve_config(file, workers, cpus)))
        nodes.write_text(yaml.safe_dump(cluster_config(address, workers, cpus, idle)))
        stack.callback(end_tree, head := start_head(port, nodes))
        wait_for_head(head, port)
        print(f"To see the nodes: ray status --address {address}", flush=True)
        serving = subprocess.Popen([BIN / "serve", "run", "--address", address, application])
        stack.callback(end_tree, serving)
        serving.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=Path("serve_config.yaml"))
    parser.add_argument("--workers", type=int, default=2, help="the most worker nodes (2)")
    parser.add_argument("--cpus", type=int, default=1, help="CPUs of each (1)")
    parser.add_argument(
        "--idle", type=float, default=10, help="seconds until an idle one ends (10)"
    )
    try:
        main(**vars(parser.parse_args()))
    except SetupError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        pass
