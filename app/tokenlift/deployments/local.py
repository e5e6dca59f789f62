"""Runs the application on a Ray of its own, which ends with this process."""

import asyncio
import contextlib
import logging
import os
import signal
import time
from collections.abc import Iterator

import ray
from ray.exceptions import RayError
from ray.serve.schema import ServeDeploySchema

from tokenlift.deployments import ray_internals
from tokenlift.deployments.config_checks import variables_of, variables_set
from tokenlift.deployments.logs import log_to_terminal
from tokenlift.deployments.startup import cause_in
from tokenlift.protocol.errors import SetupError
from tokenlift.starting import long_lived_objects, release_freed_memory

log = logging.getLogger(__name__)

_STOPS = (signal.SIGINT, signal.SIGTERM)
_POLL_S = 0.25
# The keys of an application that `_deploy` can apply without a build by Serve.
_PLAIN_KEYS = {"name", "import_path", "route_prefix", "runtime_env", "logging_config", "args"}


def serve_until_interrupted(config: ServeDeploySchema, grace_s: float, has_dashboard: bool) -> None:
    """Each key of the file means what it does under `serve run`. Its settings have been checked."""
    log_to_terminal()
    (application,) = config.applications
    os.environ.pop("RAY_ADDRESS", None)  # Ray's own processes inherit it, and could follow it
    # Each of our processes has a runtime_env, so Ray could use none that it started in advance.
    os.environ.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")
    try:
        ray_internals.start_local_ray(has_dashboard)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # in place of Ray's own
        with _starting_the_proxy(config):
            wait_for_proxy = ray_internals.start_serve(config)
            _deploy(config, may_redeploy=has_dashboard)
            wait_for_proxy()
        release_freed_memory()
        _wait_until_running(application.name)
        while True:
            time.sleep(3600)
    except KeyboardInterrupt:
        pass
    finally:
        if ray.is_initialized():
            # In Serve's throughput mode, a handle needs a loop.
            asyncio.run(_stop(application.name, grace_s))
        for stop in _STOPS:  # a signal during Ray's shutdown would leave its processes running
            signal.signal(stop, signal.SIG_IGN)
        ray.shutdown()


def _deploy(config: ServeDeploySchema, may_redeploy: bool) -> None:
    """Builds the application here if it can, which saves the seconds that Serve's worker would
    take to import what this process has.

    Serve builds it if the file overrides its deployments or asks for another environment, or if a
    later `serve deploy` may have to compare its file with this one.
    """
    (app,) = config.applications
    is_plain = app.model_fields_set <= _PLAIN_KEYS and set(app.runtime_env) <= {"env_vars"}
    if may_redeploy or not is_plain or config.target_capacity is not None:
        ray_internals.deploy(config)
        return
    with long_lived_objects():
        from tokenlift.deployments.application import build_checked

    variables = variables_of(config, app)
    with variables_set(variables):
        built = build_checked(app.args, {"env_vars": variables})
    ray_internals.deploy_built(
        built, app.name, app.route_prefix, app.logging_config or config.logging_config
    )


@contextlib.contextmanager
def _starting_the_proxy(config: ServeDeploySchema) -> Iterator[None]:
    http = config.http_options
    try:
        yield
    except (RayError, TimeoutError, ValueError) as error:
        cause = cause_in(str(getattr(error, "cause", error)))
        raise SetupError(
            f"Ray Serve's proxy failed to start on {http.host}:{http.port}, or took too long: "
            f"{cause}"
        ) from None


def _wait_until_running(name: str) -> None:
    while (application := ray_internals.app_statuses()[name]).status != "RUNNING":
        if application.status == "DEPLOY_FAILED":
            failed = [d for d in application.deployments.values() if d.status == "DEPLOY_FAILED"]
            cause = cause_in((failed[0] if failed else application).message)
            raise SetupError(f"The server did not start: {cause}")
        time.sleep(_POLL_S)


async def _stop(name: str, grace_s: float) -> None:
    hurry = asyncio.Event()
    for stop in _STOPS:
        asyncio.get_running_loop().add_signal_handler(stop, hurry.set)

    async def close(limit_s: float) -> None:
        await ray_internals.call_each_ingress(name, "close", limit_s, timeout_s=limit_s + 5)

    async def close_if_hurried() -> None:
        await hurry.wait()
        await close(0)

    try:
        # An Ingress takes requests before the whole application runs.
        if ray_internals.is_serve_running() and "Ingress" in ray_internals.running_deployments(
            name
        ):
            log.info("Stopping: streams have %g s to finish. Ctrl-C ends them now.", grace_s)
            hurried = asyncio.create_task(close_if_hurried())
            await close(grace_s)
            hurried.cancel()
    except Exception as error:
        log.warning("Streams may be cut, because the orderly stop failed: %r", error)
    await ray_internals.stop_serve()
