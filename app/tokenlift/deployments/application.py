"""Puts the three deployments together."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.serve.exceptions import RayServeException

from tokenlift.api.auth import Keyring
from tokenlift.config.machine import Machine, this_machine
from tokenlift.config.resolve import ServerConfig, resolve_config, wants_gpus
from tokenlift.config.settings import Settings, parse_settings
from tokenlift.deployments import ray_internals
from tokenlift.deployments.config_checks import check_address
from tokenlift.deployments.decoder import INGRESS_SILENCE_S, Decoder
from tokenlift.deployments.ingress import Ingress
from tokenlift.deployments.logs import log_to_terminal
from tokenlift.deployments.scheduler import Scheduler
from tokenlift.deployments.shards import placement, shard_resources
from tokenlift.deployments.startup import outcome_of_refusal
from tokenlift.frontend.served import ServedModel
from tokenlift.protocol.errors import SetupError
from tokenlift.protocol.scheduling import HEARTBEAT_S
from tokenlift.telemetry.request_log import check_folder

log = logging.getLogger(__name__)

# Serve's own limit on a replica's calls must never bind: the Scheduler does the limiting.
_NO_LIMIT = 1_000_000
# Ray starts workers at nice 15, below its own housekeeping.
_FOREGROUND = {"RAY_worker_niceness": "0"}
# A Decoder sees at its next heartbeat that it drains. Serve must not stop an idle one before that,
# or before the requests that were granted until then have arrived.
_AWAIT_LAST_GRANTS: dict[str, Any] = {"graceful_shutdown_wait_loop_s": 2 * HEARTBEAT_S}
# By default, glibc would keep each of an Ingress's threads at the size of its largest request.
_THRIFTY_MALLOC = {
    "MALLOC_ARENA_MAX": "2",
    "MALLOC_MMAP_THRESHOLD_": str(1 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(16 << 20),
}


def build_application(
    args: Mapping[str, Any], decoder_class: type[Decoder] = Decoder
) -> serve.Application:
    log_to_terminal()
    try:
        settings = parse_settings(args)
        if ray_internals.is_serve_running():
            check_address(ray_internals.http_options(), settings)
        server_config = _resolve(settings)
        # A bad tokenizer, template, key or folder fails here, not in each Ingress.
        ServedModel(server_config)
        Keyring(settings)
        check_folder(settings.request_log)
    except SetupError as error:
        log.error("%s\n%s", error, outcome_of_refusal(args))
        # Serve retries a build that fails in any other way, and buries the message.
        raise RayServeException(str(error)) from None
    # Serve runs this build in the application's runtime_env.
    runtime_env = dict(ray.get_runtime_context().runtime_env) if ray.is_initialized() else {}
    return _bind(server_config, decoder_class, runtime_env)


def build_checked(args: Mapping[str, Any], runtime_env: Mapping[str, Any]) -> serve.Application:
    """For settings that have passed `tokenlift check` in this process."""
    return _bind(_resolve(parse_settings(args)), Decoder, runtime_env)


def _bind(
    server_config: ServerConfig, decoder_class: type[Decoder], runtime_env: Mapping[str, Any]
) -> serve.Application:
    log.info("%s", server_config.summary())
    drain_s = server_config.settings.autoscaling.drain_timeout_s
    # Serve replaces a frozen replica after three checks in a row have timed out.
    frozen_s = server_config.settings.failover.silence_timeout_s
    decoder = serve.deployment(
        decoder_class,
        name="Decoder",
        **_options(drain_s, frozen_s, shard_resources(server_config), runtime_env)
        | _AWAIT_LAST_GRANTS,
        **placement(server_config),
        **_scaling(server_config),
        max_constructor_retry_count=_num_start_attempts(),
    ).bind(server_config)
    # On a Decoder's node, an Ingress or the Scheduler would keep it from being scaled away.
    node = server_config.settings.ingress.node_resource or ray_internals.HEAD_NODE_RESOURCE
    front = {"num_cpus": 0, "resources": {node: 0.001}}
    # A Scheduler has nothing to drain: its tickets move to the next one.
    scheduler = serve.deployment(Scheduler, **_options(1, frozen_s, front, runtime_env))
    ingress = serve.deployment(
        serve.ingress()(Ingress),
        **_options(drain_s, INGRESS_SILENCE_S, front, runtime_env, **_THRIFTY_MALLOC),
        num_replicas=server_config.settings.ingress.replicas,
    )
    application: serve.Application = ingress.bind(
        server_config, scheduler.bind(server_config, decoder), decoder
    )
    return application


def _num_start_attempts() -> int:
    """How many failed Decoders fail a start or a deploy. After a success, Serve retries for ever.

    On one machine, a second attempt would load the model again only to fail in the same way. In a
    cluster, the node may be at fault, or may have been taken away.
    """
    return 1 if _is_one_machine(_node_resources()) else 3


def _options(
    drain_s: float,
    health_timeout_s: float,
    resources: Mapping[str, Any],
    runtime_env: Mapping[str, Any],
    **variables: str,
) -> dict[str, Any]:
    # The application's runtime_env is copied, because Serve passes it on only to a deployment that
    # has none of its own.
    variables = {**_FOREGROUND, **variables, **runtime_env.get("env_vars", {})}
    return {
        "max_ongoing_requests": _NO_LIMIT,
        "graceful_shutdown_wait_loop_s": 0.2,
        "graceful_shutdown_timeout_s": drain_s,
        "health_check_period_s": 2,
        "health_check_timeout_s": health_timeout_s,
        "ray_actor_options": {**resources, "runtime_env": {**runtime_env, "env_vars": variables}},
    }


def _scaling(server_config: ServerConfig) -> dict[str, Any]:
    settings = server_config.settings.autoscaling
    if settings.min_replicas == server_config.max_replicas:
        return {"num_replicas": settings.min_replicas}
    config = {
        "min_replicas": settings.min_replicas,
        "max_replicas": server_config.max_replicas,
        "upscale_delay_s": settings.upscale_delay_s,
        "downscale_delay_s": settings.downscale_delay_s,
        "metrics_interval_s": 1,
        "look_back_period_s": 2,
        "policy": {"policy_function": ray_internals.follow_the_scheduler},
    }
    if settings.min_replicas == 0:
        config["initial_replicas"] = 1  # a model that can't load fails the start, not a request
    return {"autoscaling_config": config}


def _resolve(settings: Settings) -> ServerConfig:
    """For the nodes and GPUs that Ray has, which a check before Ray's start can't know."""
    return resolve_config(settings, *_decoder_machines(settings))


def _decoder_machines(settings: Settings) -> tuple[Machine | None, int]:
    """The smallest node that can hold a Decoder (None for this one), and how many can."""
    if not (nodes := _node_resources()):
        return None, 1
    if _is_one_machine(nodes):  # Ray may hide the GPUs from this process
        here, num_gpus = this_machine(), int(nodes[0].get("GPU", 0))
        # Ray counts no GPU behind a broken driver, which must not pass for a machine without one.
        return replace(here, num_gpus=num_gpus or here.num_gpus * bool(here.gpu_fault)), 1
    threads = 1 if settings.engine.threads == "auto" else settings.engine.threads
    num_shards = settings.model.tensor_parallel
    able = [node for node in nodes if node.get("CPU", 0) >= threads * num_shards]
    if wants_gpus(settings, any(node.get("GPU") for node in able)):
        able = [node for node in able if node.get("GPU", 0) >= num_shards]
    if not able:
        return None, 0
    cpus, memory, gpus = (int(min(n.get(k, 0) for n in able)) for k in ("CPU", "memory", "GPU"))
    return Machine(cpus, cpus, memory, gpus), len(able)


def _node_resources() -> list[dict[str, float]]:
    return [n["Resources"] for n in ray.nodes() if n["Alive"]] if ray.is_initialized() else []


def _is_one_machine(nodes: list[dict[str, float]]) -> bool:
    """A lone head with no CPUs is a cluster whose workers have yet to come."""
    return len(nodes) == 1 and bool(nodes[0].get("CPU"))
