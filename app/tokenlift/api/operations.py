"""The routes through which the server is watched: metrics, the console and the diagnosis."""

import asyncio
import math
import mimetypes
import time
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import NamedTuple

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tokenlift.api.errors import ApiError
from tokenlift.frontend.served import ServedModel
from tokenlift.protocol.errors import Unavailable
from tokenlift.protocol.metrics import RequestTimeline
from tokenlift.protocol.scheduling import ClusterStatus
from tokenlift.telemetry import series
from tokenlift.telemetry.console_state import console_state
from tokenlift.telemetry.counts import CountsView
from tokenlift.telemetry.diagnosis import Diagnosis, diagnose
from tokenlift.telemetry.exposition import counts_text, gauges_text, percentiles_text
from tokenlift.telemetry.history import LONGEST_WINDOW_S
from tokenlift.telemetry.monitor import Cluster, Monitor
from tokenlift.telemetry.server_info import resolved_settings, server_facts

CONSOLE_FILES = {
    "/" if file.name == "index.html" else f"/console/{file.name}": file
    for file in (resources.files("tokenlift") / "console").iterdir()
}
_CONSOLE_HEADERS = {
    "content-security-policy": "default-src 'self'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
_PRIVATE = {"cache-control": "no-store"}  # a cache would hand one key's answer to the next
_WRITING_SHARE = 0.05  # the most time that frequent scrapes may spend on formatting the counts
_SHARED_VIEW_S = 0.4  # consoles that ask within this time share one view of the Decoders
_RATES_S, _PERCENTILES_S = 10, 60

_DecoderView = tuple[ClusterStatus | None, Mapping[str, Sequence[RequestTimeline]]]


class _Text(NamedTuple):
    body: asyncio.Future[bytes]
    version: tuple[int, float]  # of the counts, and of the history
    begun_at: float


class Operations:
    def __init__(self, model: ServedModel, monitor: Monitor, cluster: Cluster) -> None:
        self._config, self._monitor, self._cluster = model.config, monitor, cluster
        self._model = model
        self._texts: dict[str | None, _Text] = {}
        self._writing_s = 0.0
        self._view: asyncio.Task[_DecoderView] | None = None
        self._viewed_at = -math.inf
        self.routes = [
            Route("/metrics", self.metrics),
            Route("/diagnosis", self.diagnosis),
            Route("/server_info", self.server_info),
            Route("/console/state", self.console_state, include_in_schema=False),
            *map(_file_route, CONSOLE_FILES),
        ]

    async def metrics(self, request: Request) -> Response:
        """The whole server's metrics, in Prometheus's text format."""
        status = await self._monitor.refresh(self._cluster)
        if not self._monitor.has_caught_up:  # lower counts would be read as a restart
            raise Unavailable("The Scheduler doesn't answer.")
        gauges = gauges_text(status, self._monitor.history.last(_RATES_S), self._config)
        counts = await asyncio.shield(self._counts_text(_confined_to(request)))
        return Response(gauges + counts, headers=_PRIVATE, media_type=CONTENT_TYPE_LATEST)

    async def diagnosis(self, request: Request) -> Response:
        """What has been wrong in the last `window_s` seconds (60), and the setting to try."""
        if _confined_to(request):
            message = "The diagnosis needs the key of a tenant that has `operator: true`."
            raise ApiError(message, status=403, code="not_an_operator")
        return JSONResponse(self._diagnose(_window_s(request)).to_json(), headers=_PRIVATE)

    async def server_info(self, request: Request) -> Response:
        """The version, weights, hardware and reply format; and, for an operator, the settings."""
        status = await self._monitor.refresh(self._cluster)
        info = {
            **server_facts(self._config, status),
            "reply_format": self._model.describe_format(request.scope["tenant"]),
            "settings": None,
        }
        if not _confined_to(request):
            info["settings"] = resolved_settings(self._config, status)
        elif self._config.settings.model.served_name:
            info["model_revision"] = None  # a commit's hash is enough to find the model on the hub
        return JSONResponse(info, headers=_PRIVATE)

    async def console_state(self, request: Request) -> Response:
        if (by := request.query_params.get("by", "prompt_length")) not in series.COHORT:
            raise ApiError(f"by must be one of {', '.join(series.COHORT)}.", "by")
        tenant, window_s = _confined_to(request), _window_s(request)
        window = self._monitor.history.window(window_s, tenant)
        diagnosis = None if tenant else self._diagnose(window_s)
        is_stale = time.monotonic() - self._viewed_at > _SHARED_VIEW_S
        if self._view is None or (self._view.done() and is_stale):
            self._view, self._viewed_at = (
                asyncio.create_task(self._view_decoders()),
                time.monotonic(),
            )
        status, timelines = await asyncio.shield(self._view)
        state = console_state(self._config, status, timelines, window, by, tenant, diagnosis)
        return JSONResponse({**state, "viewer": request.scope["tenant"].name}, headers=_PRIVATE)

    def _diagnose(self, window_s: int) -> Diagnosis:
        return diagnose(self._monitor.history.busy_window(window_s), self._config.settings)

    async def _view_decoders(self) -> _DecoderView:
        status = await self._monitor.refresh(self._cluster)
        # A call to a Decoder would wake one that has been scaled to zero.
        return status, await self._cluster.timelines() if status and status.reports else {}

    def _counts_text(self, tenant: str | None) -> asyncio.Future[bytes]:
        store, history = self._monitor.store, self._monitor.history
        text, now = self._texts.get(tenant), time.monotonic()
        version = store.num_changes, history.noted_at
        if text is None or (
            text.version != version
            and text.body.done()
            and now - text.begun_at > self._writing_s / _WRITING_SHARE
        ):
            samples, recent = (
                dict(store.total.samples),
                history.window(_PERCENTILES_S, tenant).table,
            )
            slos_s, model = self._config.settings.slo.seconds, self._config.served_name

            def write() -> bytes:
                started = time.thread_time()
                body = counts_text(CountsView(samples, slos_s, tenant), model)
                body += percentiles_text(recent, model)
                self._writing_s = time.thread_time() - started
                return body

            body = asyncio.get_running_loop().run_in_executor(None, write)
            text = self._texts[tenant] = _Text(body, version, now)
        return text.body


def _confined_to(request: Request) -> str | None:
    """The one tenant whose figures this request may see, or None if it may see them all."""
    tenant = request.scope.get("tenant")
    return None if tenant is None or tenant.is_operator else str(tenant.name)


def _window_s(request: Request) -> int:
    text = request.query_params.get("window_s", "60")
    if not (text.isdecimal() and len(text) < 9 and 5 <= int(text) <= LONGEST_WINDOW_S):
        raise ApiError(f"window_s must be a whole number from 5 to {LONGEST_WINDOW_S}.", "window_s")
    return int(text)


def _file_route(path: str) -> Route:
    file = CONSOLE_FILES[path]
    answer = Response(file.read_bytes(), 200, _CONSOLE_HEADERS, mimetypes.guess_type(file.name)[0])
    return Route(path, answer, methods=["GET"], include_in_schema=False)
