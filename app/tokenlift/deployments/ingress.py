"""The Ingress deployment: the HTTP application, joined to the Scheduler and the Decoders."""

import asyncio
import gc
import logging
import sys
from functools import partial
from typing import Any

from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette

from tokenlift.api.app import create_app
from tokenlift.api.closing import Closing
from tokenlift.config.resolve import ServerConfig
from tokenlift.deployments import ray_internals
from tokenlift.deployments.calls import call, detach
from tokenlift.deployments.config_checks import check_address, is_loopback
from tokenlift.deployments.logs import log_as_replica
from tokenlift.deployments.ray_metrics import RayCounters
from tokenlift.deployments.transport import Transport
from tokenlift.frontend.served import ServedModel
from tokenlift.models.torchless import import_tokenizers
from tokenlift.protocol.errors import SetupError
from tokenlift.starting import long_lived_objects, release_freed_memory
from tokenlift.telemetry.monitor import Monitor
from tokenlift.telemetry.request_log import RequestLog, check_folder, log_folder

log = logging.getLogger(__name__)

_FLUSH_S = 1.0
_TIMELINES_TIMEOUT_S = 0.5


class Ingress:
    async def __init__(  # type: ignore[misc]
        self, config: ServerConfig, scheduler: DeploymentHandle[Any], decoder: DeploymentHandle[Any]
    ) -> None:
        with long_lived_objects():
            import_tokenizers()
        log_as_replica()
        # While a thread checks a large body, each turn of the event loop waits this long for it.
        sys.setswitchinterval(0.001)
        # Requests free their objects as they end, so frequent collections would find nothing.
        gc.set_threshold(20_000)
        self._closing = Closing()
        settings, model = config.settings, config.served_name
        http = await asyncio.to_thread(ray_internals.http_options)
        try:
            # The build may have run on another node, or before Serve had an address.
            check_address(http, settings)
            check_folder(settings.request_log)
            # A config file may lack the worker hook, which would have done this already.
            ray_internals.make_haproxy_folders_private()
        except SetupError as error:
            log.error("The Ingress can't start: %s", error)
            raise
        name = f"requests-{ray_internals.own_replica_id()}.jsonl"
        log.info("Requests are logged to %s", file := log_folder(settings.request_log) / name)
        self._request_log = RequestLog(settings, model, file)
        self._flushing = detach(self._flush_request_log())
        sinks = self._request_log.write, RayCounters(settings).count
        monitor = Monitor(settings, model, sinks)
        transport = Transport(
            config,
            partial(call, scheduler.address),
            lambda: detach(ray_internals.broadcast(decoder, "timelines", _TIMELINES_TIMEOUT_S)),
            monitor,
        )
        self._app = create_app(
            ServedModel(config),
            transport,
            transport.responses,
            self._closing,
            monitor,
            is_on_loopback=is_loopback(http.host),
        )
        release_freed_memory()

    async def close(self, grace_s: float) -> None:
        await self._closing.close(grace_s)

    def __serve_build_asgi_app__(self) -> Starlette:
        return self._app

    async def _flush_request_log(self) -> None:
        """Lines that a full disk refused are written once it has room, even if no request comes."""
        while True:
            await asyncio.sleep(_FLUSH_S)
            self._request_log.flush()
