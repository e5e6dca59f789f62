"""How the start went, as Serve's controller knows it and `serve run` doesn't say."""

import asyncio
import ipaddress
import logging
import re

from ray import serve
from ray.exceptions import RayError
from ray.serve.context import _get_global_client
from ray.serve.schema import ApplicationStatusOverview

from tokenlift.sizing import Plan

log = logging.getLogger(__name__)


async def announce(plan: Plan) -> None:
    while True:
        await asyncio.sleep(0.5)
        application = await _application()
        if application and application.status == "RUNNING":
            _greet(plan, *await asyncio.to_thread(_address))
            return
        if application and application.status == "DEPLOY_FAILED":
            log.error("The server did not start; the cause is above. Stop it with Ctrl-C.")
            return


async def start_failure() -> str | None:
    """The last line of the error with which a Decoder has just failed to start."""
    application = await _application()
    decoder = application and application.deployments.get("Decoder")
    if not decoder or "failed to start" not in decoder.message:
        return None
    return re.sub(r"^[\w.]+Error: ", "", decoder.message.strip().splitlines()[-1])


def _is_public(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host != "localhost"


def _greet(plan: Plan, host: str, port: int) -> None:
    if _is_public(host) and not plan.settings.tenants:
        log.warning(
            "The server listens on %s with no API keys, so anyone who reaches it can use it. "
            "Add `tenants` to its settings.",
            host,
        )
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    log.info("Ready: %s at %s/v1, and the console at %s/", plan.served_name, url, url)


async def _application() -> ApplicationStatusOverview | None:
    try:
        status = await asyncio.to_thread(serve.status)
    except RayError:  # the controller is restarting
        return None
    return status.applications.get(serve.get_replica_context().app_name)


def _address() -> tuple[str, int]:
    client = _get_global_client()
    assert client is not None
    return str(client.http_config.host), client.http_config.port
