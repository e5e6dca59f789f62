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
from tokenlift.deployments.logs import log_to_terminal
from tokenlift.deployments.startup import cause_in
from tokenlift.protocol.errors import SetupError

log = logging.getLogger(__name__)

_STOPS = (signal.SIGINT, signal.SIGTERM)
_POLL_S = 0.25


def serve_until_interrupted(config: ServeDeploySchema, grace_s: float) -> None:
    """Serve is given the whole file, so each key means what it does under `serve run`."""
    log_to_terminal()
    (application,) = config.applications
    os.environ.pop("RAY_ADDRESS", None)  # Ray's own processes inherit it, and could follow it
    # Each of our processes has a runtime_env, so Ray could use none that it started in advance.
    os.environ.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")
    try:
        ray.init(address="local")
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # in place of Ray's own
        with _starting_the_proxy(config):
            wait_for_proxy = ray_internals.start_serve(config)
        ray_internals.deploy(config)
        with _starting_the_proxy(config):
            wait_for_proxy()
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
