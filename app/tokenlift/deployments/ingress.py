"""The Ingress deployment: the HTTP application, joined to the Scheduler and the Decoders."""

import logging
import sys
from typing import Any

from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette

from tokenlift.api.app import create_app
from tokenlift.api.door import Closing
from tokenlift.api.served import ServedModel
from tokenlift.deployments.ray_telemetry import RayCounters, log_as_replica, request_log_file
from tokenlift.deployments.transport import Transport
from tokenlift.sizing import Plan
from tokenlift.telemetry.monitor import Monitor
from tokenlift.telemetry.request_log import RequestLog

log = logging.getLogger(__name__)


class Ingress:
    def __init__(
        self, plan: Plan, scheduler: DeploymentHandle[Any], decoder: DeploymentHandle[Any]
    ) -> None:
        log_as_replica()
        # While a thread checks a large body, each turn of the event loop waits this long for it.
        sys.setswitchinterval(0.001)
        self._closing = Closing()
        settings, model = plan.settings, plan.served_name
        log.info("Requests are logged to %s", file := request_log_file(settings))
        sinks = RequestLog(settings, model, file).write, RayCounters(settings).count
        monitor = Monitor(settings, model, sinks)
        transport = Transport(plan, scheduler, decoder, monitor)
        self._app = create_app(ServedModel(plan), transport, self._closing, monitor)

    async def close(self, grace_s: float) -> None:
        await self._closing.close(grace_s)

    def __serve_build_asgi_app__(self) -> Starlette:
        return self._app
