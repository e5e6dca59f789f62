"""The one path of every route that generates: read the body, prepare the request, and reply."""

import time
from collections.abc import Sequence

from tokenlift.api.body import parse_body
from tokenlift.api.dialects.base import Body, Context, Dialect, NeedsStoredParts, ReplyWriter
from tokenlift.api.errors import ApiError, as_api_error
from tokenlift.api.exchange import Exchange
from tokenlift.api.reply import Reply
from tokenlift.frontend.generation import Decoders, generate
from tokenlift.frontend.memory import BYTES_PER_TOKEN
from tokenlift.frontend.request import GenerationRequest
from tokenlift.frontend.served import ServedModel
from tokenlift.protocol.stored import StoredResponses
from tokenlift.telemetry.monitor import Monitor
from tokenlift.telemetry.request_stats import RequestStats

_SHORT_BODY_BYTES = 4 << 10


class Generating:
    def __init__(
        self, model: ServedModel, decoders: Decoders, responses: StoredResponses, monitor: Monitor
    ) -> None:
        self._model, self._decoders, self._responses = model, decoders, responses
        self._monitor, self._settings = monitor, model.config.settings

    async def answer(self, dialect: Dialect[Body], exchange: Exchange) -> None:
        stats = self._monitor.open(exchange.tenant)
        try:
            reply = await self._read_and_prepare(dialect, exchange, stats)
            await reply.send(self._settings.ingress.keep_alive_s)
        except Exception as cause:
            (error := as_api_error(cause)).record_in(stats)
            scope, receive, send = exchange.asgi
            await error.to_response(scope)(scope, receive, send)
        finally:
            self._monitor.close(stats)

    async def _read_and_prepare(
        self, dialect: Dialect[Body], exchange: Exchange, stats: RequestStats
    ) -> Reply:
        """What a body takes from stored responses counts against the limits as if it were sent."""
        data = await exchange.read_body()
        stats.arrived_at = time.monotonic()  # a slow upload doesn't count as queue time
        self._model.refusals.check(stats.tenant.name, stats.arrived_at)
        try:
            return await self._prepare(dialect, exchange, stats, data)
        except NeedsStoredParts as need:
            keys, need.__traceback__ = need.keys, None
        max_bytes, tenant = self._settings.limits.max_body_bytes, stats.tenant.name
        if (num_bytes := len(data) + await self._responses.measure(tenant, keys)) > max_bytes:
            message = (
                "With the stored responses that it names, the body is larger than "
                f"limits.max_body_bytes ({max_bytes}). Start a shorter conversation."
            )
            raise ApiError(message, status=413, code="request_too_large")
        exchange.claim.resize(BYTES_PER_TOKEN * num_bytes)
        parts = await self._responses.read(tenant, keys)
        return await self._prepare(dialect, exchange, stats, data, [parts.get(key) for key in keys])

    async def _prepare(
        self,
        dialect: Dialect[Body],
        exchange: Exchange,
        stats: RequestStats,
        data: bytes,
        parts: Sequence[bytes | None] = (),
    ) -> Reply:
        """A short, plain request stays on the event loop: a thread would cost more than it does."""
        model, recalled = self._model, [part for part in parts if part]
        num_bytes = len(data) + sum(map(len, recalled))

        def read() -> tuple[GenerationRequest, ReplyWriter]:
            body = parse_body(data, dialect.schema, recalled)
            model.check_name(body.model)
            return dialect.read(body, Context(model, stats.tenant.name, self._responses, parts))

        def prepare(request: GenerationRequest, writer: ReplyWriter) -> Reply:
            exchange.claim.num_kept_bytes = writer.num_kept_bytes
            generation = generate(request, model, self._decoders, stats, exchange.claim)
            return Reply(generation, writer, stats, exchange)

        if num_bytes > _SHORT_BODY_BYTES:
            return await exchange.in_worker(lambda: prepare(*read()), num_bytes)
        request, writer = read()
        if request.is_plain:
            return prepare(request, writer)
        return await exchange.in_worker(lambda: prepare(request, writer), num_bytes)
