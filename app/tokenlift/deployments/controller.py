"""What Serve's controller knows and does, where Serve's public API doesn't reach. Calls block."""

from collections.abc import Mapping
from typing import Any

import ray
from ray.serve._private.client import ServeControllerClient
from ray.serve.config import HTTPOptions
from ray.serve.context import _get_global_client
from ray.serve.schema import ServeDeploySchema


def is_running() -> bool:
    return ray.is_initialized() and bool(_get_global_client(raise_if_no_controller_running=False))


def deploy(config: ServeDeploySchema) -> None:
    """Apply a config file as `serve run` and `serve deploy` do, without waiting for the result."""
    _client().deploy_apps(config)


def http_options() -> HTTPOptions:
    """Those that Serve started with. It ignores the ones in any later file."""
    options: HTTPOptions = _client().http_config
    return options


def route_prefix(app_name: str) -> str:
    return str(_ask("get_serve_instance_details")["applications"][app_name]["route_prefix"] or "")


def apps_with_args(args: Mapping[str, Any]) -> list[str]:
    """The names of the applications that have these `args` in the latest config file."""
    return [name for name, config in _ask("get_app_configs").items() if config.args == args]


def running_deployments(app_name: str) -> set[str]:
    """Those with a running replica. `serve.status` lists none until a build has succeeded."""
    running = _ask("_all_running_replicas")
    return {one.name for one, replicas in running.items() if replicas and one.app_name == app_name}


def _ask(method: str) -> Any:
    return ray.get(getattr(_client()._controller, method).remote())


def _client() -> ServeControllerClient:
    client = _get_global_client()
    assert client is not None
    return client
