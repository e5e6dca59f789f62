"""What every request passes first: the check of its key, and whether the server is closing."""

import asyncio
import contextlib
from collections.abc import Iterator

from starlette.types import ASGIApp, Receive, Scope, Send

from tokenlift.api.errors import ApiError, as_api_error
from tokenlift.api.keys import REREAD_PERIOD_S, Keyring
from tokenlift.api.operations import CONSOLE_FILES
from tokenlift.config.settings import Settings
from tokenlift.protocol.errors import Unavailable
from tokenlift.protocol.request import Tenant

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


class Revocations:
    """Tells each request in progress when its key has been revoked."""

    def __init__(self, keyring: Keyring) -> None:
        self._keyring = keyring
        self._watched: dict[asyncio.Future[ApiError], tuple[bytes, str]] = {}
        self._missing: set[tuple[bytes, str]] = set()  # at the last check
        self._is_check_due = False

    @contextlib.contextmanager
    def watch(self, key: bytes, tenant: Tenant) -> Iterator[asyncio.Future[ApiError]]:
        """The future gets the error with which the request must end."""
        revocation = asyncio.Future[ApiError]()
        self._watched[revocation] = key, tenant.name
        self._check_soon()
        try:
            yield revocation
        finally:
            del self._watched[revocation]

    def _check_soon(self) -> None:
        """Late enough that each check sees another reading of the key files."""
        if self._watched and not self._is_check_due:
            self._is_check_due = True
            asyncio.get_running_loop().call_later(1.1 * REREAD_PERIOD_S, self._check)

    def _check(self) -> None:
        """A key file is empty for a moment while it is saved, so a key must be missing twice."""
        self._is_check_due = False
        self._check_soon()
        missing = {held for held in set(self._watched.values()) if not self._is_valid(*held)}
        revoked, self._missing = missing & self._missing, missing
        for revocation, held in self._watched.items():
            if held in revoked and not revocation.done():
                message = "The API key was revoked while this request ran."
                revocation.set_result(ApiError(message, status=401, code="invalid_api_key"))

    def _is_valid(self, key: bytes, tenant_name: str) -> bool:
        tenant = self._keyring.tenant_of(key)
        return tenant is not None and tenant.name == tenant_name


class Door:
    def __init__(self, app: ASGIApp, settings: Settings, closing: Closing) -> None:
        self._app = app
        self._keyring = Keyring(settings, is_strict=False)
        self._revocations = Revocations(self._keyring)
        self._closing = closing
        # Any other path needs a key, so a new route is guarded until it is named here.
        self._open_paths = {"/health", "/ready", *CONSOLE_FILES}
        if not settings.metrics.require_key:
            self._open_paths.add("/metrics")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _route_path(scope) in self._open_paths:
            return await self._app(scope, receive, send)
        offers = ((key, self._keyring.tenant_of(key)) for key in _offered_keys(scope))
        key, tenant = next((offer for offer in offers if offer[1]), (b"", None))
        if tenant is None:
            message = "The API key is missing or wrong. Send it as a bearer token, or in x-api-key."
            error = ApiError(message, status=401, code="invalid_api_key")
        elif self._closing.has_begun:
            error = as_api_error(self._closing.error)
        else:
            with self._closing, self._revocations.watch(key, tenant) as revocation:
                scope["tenant"], scope["revocation"] = tenant, revocation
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
