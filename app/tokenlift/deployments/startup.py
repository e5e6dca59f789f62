"""Tells the operator how a start or a deploy went, which `serve run` doesn't."""

import asyncio
import logging
import re
from collections.abc import Mapping
from typing import Any

from ray.exceptions import RayError

from tokenlift.config.resolve import ServerConfig
from tokenlift.deployments import ray_internals

log = logging.getLogger(__name__)

_KILLED = re.compile("Actor(Died|Unavailable)Error")


async def announce(config: ServerConfig) -> None:
    """Logs the address once the application runs, or what is left if its deploy fails."""
    name = ray_internals.own_app_name()
    while True:
        await asyncio.sleep(0.2)
        application = await _application()
        if application and application.status == "RUNNING":
            url = await asyncio.to_thread(_url, name)
            log.info("Ready: %s at %s/v1, and the console at %s/", config.served_name, url, url)
            return
        if application and application.status == "DEPLOY_FAILED":
            running = await asyncio.to_thread(ray_internals.running_deployments, name)
            log.error("%s", outcome_of_failure(running))
            return


def outcome_of_refusal(args: Mapping[str, Any]) -> str:
    """What is left after the build has refused these settings. No replica has been touched."""
    names = ray_internals.apps_with_args(args) if ray_internals.is_serve_running() else []
    running = set().union(*map(ray_internals.running_deployments, names))
    if "Ingress" not in running:
        return "The server did not start. Correct the settings, then start or deploy it again."
    state = "is still serving, so don't stop it" if "Decoder" in running else "has no Decoder"
    return (
        f"The new settings were not applied. The previous version {state}. Serve won't autoscale "
        "it until you correct the file and send it with `serve deploy`."
    )


def outcome_of_failure(running: set[str]) -> str:
    """What is left after a replica has failed to start, given the deployments that do run."""
    if {"Ingress", "Decoder"} <= running:
        return (
            "The deploy failed; the cause is above. The replicas that run are still serving, so "
            "don't stop the server. Send a corrected file, or the last one, with `serve deploy`."
        )
    return (
        "The server did not start, and is not serving; the cause is above. Correct it, then "
        "start or deploy the server again."
    )


async def start_failure() -> str | None:
    """The last line of the error with which a Decoder has just failed to start.

    One that was killed, or lost with its node, has none: the next may well start.
    """
    application = await _application()
    decoder = application and application.deployments.get("Decoder")
    if not decoder or "failed to start" not in decoder.message:
        return None
    return None if _KILLED.search(decoder.message) else cause_in(decoder.message)


def cause_in(traceback: str) -> str:
    """A traceback's last line, without the exception's class."""
    return re.sub(r"^[\w.]+(Error|Exception): ", "", traceback.strip().rpartition("\n")[2])


async def _application() -> ray_internals.AppStatus | None:
    try:
        statuses = await asyncio.to_thread(ray_internals.app_statuses)
    except RayError:  # the controller is restarting
        return None
    return statuses.get(ray_internals.own_app_name())


def _url(app_name: str) -> str:
    http = ray_internals.http_options()
    host = f"[{http.host}]" if ":" in str(http.host) else http.host
    return f"http://{host}:{http.port}{ray_internals.route_prefix(app_name).rstrip('/')}"
