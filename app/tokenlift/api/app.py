"""The HTTP routes."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tokenlift.api.auth import AuthMiddleware
from tokenlift.api.body import parse_body
from tokenlift.api.closing import Closing
from tokenlift.api.dialects.base import Dialect
from tokenlift.api.dialects.chat import CHAT
from tokenlift.api.dialects.completions import COMPLETIONS
from tokenlift.api.dialects.fields import Addressed
from tokenlift.api.dialects.messages.request import MESSAGES, count_tokens
from tokenlift.api.dialects.messages.schemas import CountTokensBody
from tokenlift.api.dialects.responses import stored
from tokenlift.api.dialects.responses.request import RESPONSES
from tokenlift.api.dialects.schemas import DetokenizeBody, TokenizeBody
from tokenlift.api.errors import ApiError, as_api_error
from tokenlift.api.exchange import Endpoint, Exchange
from tokenlift.api.generating import Generating
from tokenlift.api.openapi import describe_routes
from tokenlift.api.operations import Operations
from tokenlift.api.origins import OriginMiddleware, cors_origins
from tokenlift.api.tokens import detokenize, tokenize
from tokenlift.api.workers import Workers
from tokenlift.frontend.errors import RequestError
from tokenlift.frontend.generation import Decoders
from tokenlift.frontend.memory import MemoryBudget
from tokenlift.frontend.served import ServedModel
from tokenlift.protocol.errors import Refused, Unavailable
from tokenlift.protocol.request import Tenant
from tokenlift.protocol.stored import StoredResponses
from tokenlift.telemetry.monitor import Monitor

_Body = TypeVar("_Body", bound=Addressed)


class _Application(Starlette):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Each middleware wraps `send`, but only for the status and headers. Tokens skip them all.
        scope["send_body"] = send
        await super().__call__(scope, receive, send)


def create_app(
    model: ServedModel,
    decoders: Decoders,
    responses: StoredResponses,
    closing: Closing,
    monitor: Monitor,
    is_on_loopback: bool = True,
) -> Starlette:
    @contextlib.asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        following = asyncio.create_task(monitor.follow(decoders))
        yield
        following.cancel()
        await monitor.refresh(decoders)  # hands over the last counts

    middleware = [Middleware(OriginMiddleware, model.config.settings, is_on_loopback)]
    if origins := cors_origins(model.config.settings):
        everything = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": ["*"]}
        options: dict[str, Any] = {"allow_origins": origins, **everything}
        middleware.append(Middleware(CORSMiddleware, **options))
    middleware.append(Middleware(AuthMiddleware, model.config.settings, closing))
    handlers = dict.fromkeys(
        [ApiError, RequestError, HTTPException, Refused, Unavailable, Exception], _error_response
    )
    return _Application(
        routes=_Routes(model, decoders, responses, closing, monitor).routes,
        lifespan=lifespan,
        middleware=middleware,
        exception_handlers=handlers,
    )


class _Routes:
    def __init__(
        self,
        model: ServedModel,
        decoders: Decoders,
        responses: StoredResponses,
        closing: Closing,
        monitor: Monitor,
    ) -> None:
        self._closing = closing
        self._generating = Generating(model, decoders, responses, monitor)
        self._model, self._settings = model, model.config.settings
        self._decoders = decoders
        self._started_at = int(time.time())
        self._budget, self._workers = MemoryBudget(self._settings.limits.memory_bytes), Workers()
        self._schemas: dict[str, type[BaseModel]] = {}
        self.routes = [
            self._dialect_route(CHAT),
            self._dialect_route(COMPLETIONS),
            self._dialect_route(RESPONSES),
            *(
                self._route(method, "/v1/responses/{id}", act.__doc__, partial(act, responses))
                for method, act in [("GET", stored.retrieve), ("DELETE", stored.delete)]
            ),
            self._dialect_route(MESSAGES),
            self._json_route("/v1/messages/count_tokens", CountTokensBody, count_tokens),
            self._json_route("/tokenize", TokenizeBody, tokenize),
            self._json_route("/detokenize", DetokenizeBody, detokenize),
            Route("/v1/models", self.list_models),
            Route("/v1/models/{name:path}", self.get_model),
            Route("/tokenizer_info", self.tokenizer_info),
            Route("/health", self.health),
            Route("/ready", self.ready),
            *Operations(model, monitor, decoders).routes,
            Route("/openapi.json", self.openapi),
        ]

    def _route(
        self,
        method: str,
        path: str,
        summary: str | None,
        handle: Callable[[Exchange], Awaitable[None]],
    ) -> Route:
        endpoint = Endpoint(handle, self._settings, self._budget, self._workers)
        endpoint.__doc__ = summary
        return Route(path, endpoint, methods=[method])

    def _json_route(
        self,
        path: str,
        schema: type[_Body],
        answer: Callable[[_Body, ServedModel, Tenant], Iterator[str]],
    ) -> Route:
        async def prepare(exchange: Exchange) -> Iterator[str]:
            data = await exchange.read_body()
            return await exchange.in_worker(
                lambda: answer(parse_body(data, schema), self._model, exchange.tenant), len(data)
            )

        async def handle(exchange: Exchange) -> None:
            await exchange.while_wanted(exchange.sender.write_json(await prepare(exchange), {}))

        self._schemas[path] = schema
        return self._route("POST", path, answer.__doc__, handle)

    def _dialect_route(self, dialect: Dialect[_Body]) -> Route:
        handle = partial(self._generating.answer, dialect)
        self._schemas[dialect.path] = dialect.schema
        return self._route("POST", dialect.path, dialect.summary, handle)

    async def list_models(self, request: Request) -> Response:
        """The served model, under its name and each alias."""
        cards = [self._card(name) for name in self._model.names]
        return JSONResponse({"object": "list", "data": cards})

    async def get_model(self, request: Request) -> Response:
        """The served model, under one of its names."""
        name = request.path_params["name"]
        self._model.check_name(name)
        return JSONResponse(self._card(name)) if name else await self.list_models(request)

    async def tokenizer_info(self, request: Request) -> Response:
        """The tokenizer's named tokens, and the chat template."""
        pretrained, template = self._model.tokenizer.pretrained, self._model.template
        names = ("bos_token", "eos_token", "pad_token", "unk_token")
        info = {name: getattr(pretrained, name) for name in names}
        is_shown = self._model.shows_template_to(request.scope["tenant"])
        source = template.source if template and is_shown else None
        return JSONResponse({**info, "chat_template": source})

    async def health(self, request: Request) -> Response:
        """Answers as long as the Ingress does, even while the model loads."""
        return JSONResponse({"status": "ok"})

    async def ready(self, request: Request) -> Response:
        """200 if a request would be served; 503 while no Decoder is up, or the server closes."""
        if self._closing.has_begun:
            raise Unavailable(str(self._closing.error))
        await self._decoders.check_ready()
        return JSONResponse({"status": "ready"})

    async def openapi(self, request: Request) -> Response:
        """This description."""
        return JSONResponse(describe_routes(self.routes, self._schemas))

    def _card(self, name: str) -> dict[str, object]:
        return {
            "id": name,
            "object": "model",
            "created": self._started_at,
            "owned_by": "tokenlift",
            "root": self._model.config.served_name,
            "max_model_len": self._model.config.max_context,
        }


async def _error_response(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return as_api_error(error).to_response(request.scope)
    message = f"{error.detail}: {request.method} {request.url.path[:200]}. See /openapi.json."
    code = error.detail.lower().replace(" ", "_")
    response = ApiError(message, status=error.status_code, code=code).to_response(request.scope)
    response.headers.update(error.headers or {})
    return response
