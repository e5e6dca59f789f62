"""Every use of Ray's private, developer or alpha API: the file to read when Ray is upgraded.

A lint rule in pyproject.toml bans those imports elsewhere. Two hooks can't move here, since Serve
finds them by name on a deployment's class: `Ingress.__serve_build_asgi_app__` and
`Decoder.record_autoscaling_stats`.

Each of Serve's processes imports this module as it starts, through `tokenlift.prepare_worker`. So
it imports nothing heavy beyond Ray Serve itself.
"""

import asyncio
import logging
import math
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray import serve
from ray._private.node import Node
from ray._private.ray_constants import DASHBOARD_ADDRESS, KV_NAMESPACE_DASHBOARD
from ray._private.worker import global_worker
from ray.experimental.internal_kv import _internal_kv_put
from ray.serve._private import constants
from ray.serve._private.api import _coerce_controller_options, _create_controller_and_proxy_refs
from ray.serve._private.build_app import build_app
from ray.serve._private.client import ServeControllerClient
from ray.serve._private.common import RequestMetadata
from ray.serve.config import AutoscalingContext, HTTPOptions
from ray.serve.context import _get_global_client, _set_global_client
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import ApplicationStatusOverview, LoggingConfig, ServeDeploySchema

from tokenlift.protocol.errors import SetupError

AppStatus = ApplicationStatusOverview

HEAD_NODE_RESOURCE = "node:__internal_head__"
WANTED_DECODERS = "wanted_decoders"  # the autoscaling metric that each Decoder reports


# The autoscaling policy. Serve pickles it by value for its controller, with every global of this
# module that it names, so it uses nothing else from here but constants.


def follow_the_scheduler(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    """The Decoders' autoscaling policy: as many as the Scheduler wants.

    A deployment's policy sees only that deployment's metrics, so the Scheduler tells each Decoder
    the number, and they pass it on. An application's policy would need a line in the config file.
    """
    wanted = (context.aggregated_metrics or {}).get(WANTED_DECODERS, {}).values()
    return math.ceil(round(max(wanted), 3)) if wanted else context.target_num_replicas, {}


# This replica, and the others.


def own_replica_id() -> str:
    return serve.get_replica_context().replica_id.unique_id


def own_app_name() -> str:
    return serve.get_replica_context().app_name


def replica_log_handlers() -> list[logging.Handler]:
    """The handlers behind this replica's log in Ray's dashboard."""
    return logging.getLogger(constants.SERVE_LOGGER_NAME).handlers


def own_node() -> tuple[str, int]:
    """This node's address, and the port of its raylet."""
    assert global_worker.node
    return ray.util.get_node_ip_address(), int(global_worker.node.node_manager_port)


def sibling(deployment: str) -> DeploymentHandle[Any]:
    """A handle to another deployment of this application, which `bind` can't give in a cycle."""
    return serve.get_deployment_handle(deployment, own_app_name(), _check_exists=False)


class OwnReplica:
    """Makes Serve count the requests that reach this replica over links, as it counts calls.

    Serve's dashboard shows those counts, and Serve stops a replica only once it has no requests.
    """

    _CALL = RequestMetadata("", "")

    def __init__(self) -> None:
        self._replica = global_worker.actors[global_worker.actor_id]._replica_impl
        self._metrics = self._replica._metrics_manager

    @property
    def is_draining(self) -> bool:
        return bool(self._replica._shutting_down)

    def begin_request(self) -> None:
        self._on_serves_loop(partial(self._metrics.inc_num_ongoing_requests, self._CALL))

    def end_request(self, elapsed_s: float, has_failed: bool) -> None:
        def count() -> None:
            self._metrics.dec_num_ongoing_requests(self._CALL)
            self._metrics.record_request_metrics(
                route="", latency_ms=1000 * elapsed_s, is_error=has_failed
            )

        self._on_serves_loop(count)

    def _on_serves_loop(self, work: Callable[[], object]) -> None:
        """Outside its throughput mode, Serve runs our code in another thread than its own."""
        if (loop := self._replica._event_loop) is asyncio.get_running_loop():
            work()
        else:
            loop.call_soon_threadsafe(work)


async def broadcast(handle: DeploymentHandle[Any], method: str, timeout_s: float) -> list[Any]:
    """Calls each replica that isn't draining, and returns the answers that come in time."""
    try:
        async with asyncio.timeout(timeout_s):
            # `results_async` gives no answer at all if one replica is frozen.
            calls = await handle.broadcast(method)._fetch_replica_results_async()
    except (TimeoutError, DeploymentUnavailableError):
        return []
    answers = [asyncio.ensure_future(one.get_async()) for one in calls]
    await asyncio.wait(answers, timeout=timeout_s)
    for one, answer in zip(calls, answers, strict=True):
        if answer.cancel():
            one.cancel()
    return [a.result() for a in answers if a.done() and not a.cancelled() and not a.exception()]


async def call_each_ingress(app_name: str, method: str, *args: object, timeout_s: float) -> None:
    """Unlike `broadcast`, this raises unless every replica answers in time."""
    response = serve.get_app_handle(app_name).broadcast(method, *args)
    await response.results_async(timeout_s=timeout_s)


# A Ray of our own.


def start_local_ray(has_dashboard: bool) -> None:
    """Without the dashboard, two processes that one machine has no use for are left out too.

    `ray.init` has no option for either. One is the dashboard's head, which would only report usage
    statistics. The other is the autoscaler's monitor, which has no nodes to add.
    """
    if has_dashboard:
        ray.init(address="local", include_dashboard=True)
        return
    with mock.patch.object(Node, "start_api_server"), mock.patch.object(Node, "start_monitor"):
        ray.init(address="local", include_dashboard=False)
    # Until it finds some address for the head, Ray's agent logs a traceback every second.
    _internal_kv_put(DASHBOARD_ADDRESS, "127.0.0.1:0", namespace=KV_NAMESPACE_DASHBOARD)


# Serve's controller. The plain functions that reach it block.


def controller_runtime_env(config: ServeDeploySchema) -> Any:
    return config.controller_options and config.controller_options.runtime_env


def start_serve(config: ServeDeploySchema) -> Callable[[], object]:
    """Start the controller and the proxy, with the options of a config file.

    Unlike `serve.start`, this returns before the proxy is ready. Its result waits for that.
    """
    controller, proxies = _create_controller_and_proxy_refs(
        config.http_options.model_dump(),
        config.grpc_options.model_dump(),
        config.logging_config,
        config.tracing_config,
        _coerce_controller_options(config.controller_options),
        config.proxy_location,
    )
    _set_global_client(ServeControllerClient(controller))
    return partial(ray.get, proxies, timeout=constants.HTTP_PROXY_TIMEOUT)


async def stop_serve() -> None:
    await serve.shutdown_async()


def is_serve_running() -> bool:
    return ray.is_initialized() and bool(_get_global_client(raise_if_no_controller_running=False))


def deploy(config: ServeDeploySchema) -> None:
    """Apply a config file as `serve run` and `serve deploy` do, without waiting for the result."""
    _client().deploy_apps(config)


def deploy_built(
    application: serve.Application, name: str, route_prefix: str | None, logs: LoggingConfig | None
) -> None:
    """As `serve.run` does, but waits only until the proxy is up."""
    built = build_app(application, name=name, route_prefix=route_prefix, logging_config=logs)
    _client().deploy_applications(
        [built], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
    )


def app_statuses() -> Mapping[str, AppStatus]:
    return serve.status().applications


def http_options() -> HTTPOptions:
    """The options that Serve started with. It ignores those of any later config file."""
    options: HTTPOptions = _client().http_config
    return options


def route_prefix(app_name: str) -> str:
    return str(_ask("get_serve_instance_details")["applications"][app_name]["route_prefix"] or "")


def apps_with_args(args: Mapping[str, Any]) -> list[str]:
    """The names of the applications that have these `args` in the latest config file."""
    return [name for name, config in _ask("get_app_configs").items() if config.args == args]


def running_deployments(app_name: str) -> set[str]:
    """The deployments with a running replica. `serve.status` lists none after a failed build."""
    running = _ask("_all_running_replicas")
    return {one.name for one, replicas in running.items() if replicas and one.app_name == app_name}


def _ask(method: str) -> Any:
    return ray.get(getattr(_client()._controller, method).remote())


def _client() -> ServeControllerClient:
    client = _get_global_client()
    assert client is not None
    return client


# HAProxy.


def make_haproxy_folders_private() -> None:
    """Keeps the machine's other users away from HAProxy's sockets and files.

    Whoever reaches the admin socket can send the server's requests, keys and all, to another
    address. Ray gives it mode 666, with no setting for that, so its folder has to guard it.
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
