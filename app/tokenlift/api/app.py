"""The HTTP routes."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tokenlift.api.auth import AuthMiddleware
from tokenlift.api.body import parse_body, read_body
from tokenlift.api.closing import Closing
from tokenlift.api.dialects.base import Dialect
from tokenlift.api.dialects.chat import CHAT, to_conversation
from tokenlift.api.dialects.completions import COMPLETIONS
from tokenlift.api.dialects.schemas import DetokenizeBody, TokenizeBody
from tokenlift.api.errors import ApiError, as_api_error
from tokenlift.api.openapi import describe_routes
from tokenlift.api.operations import Operations
from tokenlift.api.origins import OriginMiddleware, cors_origins
from tokenlift.api.reply import Reply
from tokenlift.frontend.errors import RequestError
from tokenlift.frontend.generation import Decoders, generate
from tokenlift.frontend.prompts import encode_conversation
from tokenlift.frontend.served import ServedModel
from tokenlift.protocol.errors import Refused, Unavailable
from tokenlift.protocol.request import Tenant
from tokenlift.telemetry.monitor import Monitor
from tokenlift.telemetry.request_stats import RequestStats

_LARGE_BODY_BYTES = 64 << 10
_Body = TypeVar("_Body", bound=BaseModel)
_Result = TypeVar("_Result")


def create_app(
    model: ServedModel,
    decoders: Decoders,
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
    return Starlette(
        routes=_Routes(model, decoders, closing, monitor).routes,
        lifespan=lifespan,
        middleware=middleware,
        exception_handlers=handlers,
    )


class _Routes:
    def __init__(
        self, model: ServedModel, decoders: Decoders, closing: Closing, monitor: Monitor
    ) -> None:
        self._closing = closing
        self._monitor = monitor
        self._model = model
        self._decoders = decoders
        self._started_at = int(time.time())
        # Bodies are parsed and tokenized off the event loop. Large ones queue for a thread of
        # their own, so that they never delay the others.
        self._small_executor = ThreadPoolExecutor(2, "small-bodies")
        self._large_executor = ThreadPoolExecutor(1, "large-bodies")
        self._schemas: dict[str, type[BaseModel]] = {}
        self.routes = [
            self._dialect_route(CHAT),
            self._dialect_route(COMPLETIONS),
            self._post("/tokenize", TokenizeBody, self.tokenize),
            self._post("/detokenize", DetokenizeBody, self.detokenize),
            Route("/v1/models", self.list_models),
            Route("/v1/models/{name:path}", self.get_model),
            Route("/tokenizer_info", self.tokenizer_info),
            Route("/health", self.health),
            Route("/ready", self.ready),
            *Operations(model, monitor, decoders).routes,
            Route("/openapi.json", self.openapi),
        ]

    def _post(
        self, path: str, schema: type[_Body], handle: Callable[[_Body, Tenant], Response]
    ) -> Route:
        async def endpoint(request: Request) -> Response:
            body, tenant = await self._read(request), request.scope["tenant"]
            return await self._in_executor(body, lambda: handle(parse_body(body, schema), tenant))

        endpoint.__doc__, self._schemas[path] = handle.__doc__, schema
        return Route(path, endpoint, methods=["POST"])

    def _dialect_route(self, dialect: Dialect[_Body]) -> Route:
        """Each request's stats are closed once: by its `Reply`, or here if it gets none."""

        async def endpoint(request: Request) -> Response:
            stats, reply = self._monitor.open(request.scope["tenant"]), None
            try:
                body = await self._read(request)
                stats.arrived_at = time.monotonic()  # a slow upload doesn't count as queue time
                self._model.refusals.check(stats.tenant.name, stats.arrived_at)
                reply = await self._in_executor(body, lambda: self._reply(dialect, body, stats))
                return reply
            except Exception as cause:
                (error := as_api_error(cause)).record_in(stats)
                return error.to_response(dialect.error_body)
            finally:
                if reply is None:
                    self._monitor.close(stats)

        endpoint.__doc__, self._schemas[dialect.path] = dialect.summary, dialect.schema
        return Route(dialect.path, endpoint, methods=["POST"])

    def _reply(self, dialect: Dialect[_Body], data: bytes, stats: RequestStats) -> Reply:
        """Runs in an executor. Nothing is queued until the reply is sent, on the event loop."""
        body, model = parse_body(data, dialect.schema), self._model
        return Reply(
            generate(dialect.to_request(body, model), model, self._decoders, stats),
            dialect.writer(body, model),
            dialect.error_body,
            stats,
            model.config.settings.ingress,
            self._closing,
            self._monitor,
        )

    async def _read(self, request: Request) -> bytes:
        settings = self._model.config.settings
        max_bytes, timeout_s = settings.limits.max_body_bytes, settings.ingress.client_timeout_s
        return await read_body(request, max_bytes, timeout_s)

    def _in_executor(self, body: bytes, work: Callable[[], _Result]) -> asyncio.Future[_Result]:
        executor = self._large_executor if len(body) > _LARGE_BODY_BYTES else self._small_executor
        return asyncio.get_running_loop().run_in_executor(executor, work)

    def tokenize(self, body: TokenizeBody, tenant: Tenant) -> Response:
        """The token ids of a prompt, or of a conversation."""
        model = self._model
        model.check_name(body.model)
        if body.prompt is not None and body.messages is None:
            tokens = model.tokenizer.encode(
                body.prompt, add_bos=body.add_special_tokens is not False
            )
        elif body.messages is not None and body.prompt is None:
            if body.add_special_tokens:
                message = "add_special_tokens is for a prompt: the chat template adds its own."
                raise ApiError(message, "add_special_tokens", code="unsupported_parameter")
            tokens = encode_conversation(
                to_conversation(body.messages, body), model, must_fit=False
            )
        else:
            raise ApiError("Give either prompt or messages.", "prompt")
        counts = {"count": len(tokens), "max_model_len": model.config.max_context}
        if body.messages and not model.shows_template_to(tenant):
            return JSONResponse(counts)  # the tokens would spell the template out
        return JSONResponse({"tokens": tokens, **counts})

    def detokenize(self, body: DetokenizeBody, tenant: Tenant) -> Response:
        """The text of token ids, with control tokens written out."""
        self._model.check_name(body.model)
        self._model.check_tokens(body.tokens, "tokens")
        vocabulary = self._model.vocabulary
        skipped = vocabulary.control_tokens if body.skip_special_tokens else ()
        return JSONResponse(
            {"prompt": vocabulary.decode(t for t in body.tokens if t not in skipped)}
        )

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
        return as_api_error(error).to_response()
    message = f"{error.detail}: {request.method} {request.url.path[:200]}. See /openapi.json."
    code = error.detail.lower().replace(" ", "_")
    response = ApiError(message, status=error.status_code, code=code).to_response()
    response.headers.update(error.headers or {})
    return response
