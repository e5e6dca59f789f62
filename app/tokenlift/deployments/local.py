"""Runs the application on a Ray of its own, which ends with this process."""

import asyncio
import logging
import signal
import time
from collections.abc import Mapping

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.config import ControllerOptions

from tokenlift.deployments.application import bind
from tokenlift.errors import SetupError
from tokenlift.logs import log_to_terminal
from tokenlift.sizing import Plan

log = logging.getLogger(__name__)

_NAME = "tokenlift"
_STOPS = (signal.SIGINT, signal.SIGTERM)


def serve_until_interrupted(
    plan: Plan, host: str, port: int, variables: Mapping[str, str], grace_s: float
) -> None:
    log_to_terminal()
    try:
        ray.init(address="local", runtime_env={"env_vars": dict(variables)})
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # in place of Ray's own
        _start_proxy(host, port, variables)
        try:
            serve.run(bind(plan), name=_NAME, logging_config={"enable_access_log": False})
        except RuntimeError:
            raise SetupError("The server did not start; the cause is above.") from None
        while True:
            time.sleep(3600)
    except KeyboardInterrupt:
        pass
    finally:
        if ray.is_initialized():
            asyncio.run(_stop(grace_s))  # in Serve's throughput mode, a handle needs a loop
        for stop in _STOPS:  # a stop cut short would leave processes
            signal.signal(stop, signal.SIG_IGN)
        ray.shutdown()


def _start_proxy(host: str, port: int, variables: Mapping[str, str]) -> None:
    try:
        serve.start(
            http_options={"host": host, "port": port},
            controller_options=ControllerOptions(runtime_env={"env_vars": dict(variables)}),
        )
    except (RayError, TimeoutError) as error:
        cause = str(getattr(error, "cause", error)).strip().rpartition("\n")[2]
        raise SetupError(
            f"Ray Serve's proxy failed to start on {host}:{port}, or took too long: {cause}"
        ) from None


async def _stop(grace_s: float) -> None:
    hurry = asyncio.Event()
    for stop in _STOPS:
        asyncio.get_running_loop().add_signal_handler(stop, hurry.set)

    async def close(limit_s: float) -> None:
        closing = serve.get_app_handle(_NAME).broadcast("close", limit_s)
        await closing.results_async(timeout_s=limit_s + 5)

    async def close_if_hurried() -> None:
        await hurry.wait()
        await close(0)

    try:
        if _has_an_ingress():
            log.info("Stopping: streams have %g s to finish. Ctrl-C ends them now.", grace_s)
            hurried = asyncio.create_task(close_if_hurried())
            await close(grace_s)
            hurried.cancel()
    except Exception as error:
        log.warning("Streams may be cut, because the orderly stop failed: %r", error)
    await serve.shutdown_async()


def _has_an_ingress() -> bool:
    """One takes requests before `serve.run` returns."""
    application = serve.status().applications.get(_NAME)
    ingress = application and application.deployments.get("Ingress")
    return bool(ingress and "RUNNING" in ingress.replica_states)
