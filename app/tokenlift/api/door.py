"""What every request passes first: the check of its key, and whether the server is closing."""

import asyncio
import contextlib

from starlette.types import ASGIApp, Receive, Scope, Send

from tokenlift.api.errors import ApiError, as_api_error
from tokenlift.api.keys import Keyring
from tokenlift.api.operations import CONSOLE_FILES
from tokenlift.config import Settings
from tokenlift.protocol import Unavailable

_FAREWELL_S = 2.0  # to write the error frames of those that didn't finish


class Closing:
    """The way to an orderly stop."""

    def __init__(self) -> None:
        self.has_begun = False
        self.time_is_up = asyncio.Event()
        self.error = Unavailable("The server is shutting down.")
        self._num_inside = 0
        self._is_empty = asyncio.Event()
        self._is_empty.set()

    async def close(self, grace_s: float) -> None:
        """Admit nobody, let those inside finish, and end with an error those that don't."""
        self.has_begun = True
        await self._wait_until_empty(grace_s)
        self.time_is_up.set()
        await self._wait_until_empty(_FAREWELL_S)

    def __enter__(self) -> None:
        self._num_inside += 1
        self._is_empty.clear()

    def __exit__(self, *exception: object) -> None:
        self._num_inside -= 1
        if self._num_inside == 0:
            self._is_empty.set()

    async def _wait_until_empty(self, limit_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._is_empty.wait(), limit_s)


class Door:
    def __init__(self, app: ASGIApp, settings: Settings, closing: Closing) -> None:
        self._app = app
        self._keyring = Keyring(settings, is_strict=False)
        self._closing = closing
        # Any other path needs a key, so a new route is guarded until it is named here.
        self._open_paths = {"/health", "/ready", *CONSOLE_FILES}
        if not settings.metrics.require_key:
            self._open_paths.add("/metrics")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _route_path(scope) in self._open_paths:
            return await self._app(scope, receive, send)
        tenants = (self._keyring.tenant_of(key) for key in _offered_keys(scope))
        scope["tenant"] = next((tenant for tenant in tenants if tenant is not None), None)
        if scope["tenant"] is None:
            message = "The API key is missing or wrong. Send it as a bearer token, or in x-api-key."
            error = ApiError(message, status=401, code="invalid_api_key")
        elif self._closing.has_begun:
            error = as_api_error(self._closing.error)
        else:
            with self._closing:
                return await self._app(scope, receive, send)
        return await error.to_response()(scope, receive, send)


def _route_path(scope: Scope) -> str:
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


def _offered_keys(scope: Scope) -> list[bytes]:
    """Both are tried: an SDK sends a placeholder as its bearer token, beside the other header."""
    headers = dict(scope["headers"])
    scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
    return [bearer.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")]
