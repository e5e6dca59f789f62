"""Keeps out other sites' web pages, which can send requests from a user's browser to any server."""

import ipaddress
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenlift.api.errors import ApiError
from tokenlift.config.settings import Settings

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def cors_origins(settings: Settings) -> list[str]:
    """The listed origins as browsers send them: in lower case, with no slash or default port."""
    origins = [origin.lower().rstrip("/") for origin in settings.ingress.cors_origins]
    return [one.removesuffix(_DEFAULT_PORTS.get(one.partition(":")[0], "")) for one in origins]


class OriginMiddleware:
    def __init__(self, app: ASGIApp, settings: Settings, is_on_loopback: bool) -> None:
        self._app = app
        self._origins = set(cors_origins(settings))
        self._hosts = {_host_name(host) for host in settings.ingress.allowed_hosts}
        # DNS rebinding: a page can point its own domain at 127.0.0.1, and then shares the server's
        # origin. On a server without keys, only the Host header shows that.
        self._checks_host = is_on_loopback and not settings.tenants and "*" not in self._hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._refusal(Headers(scope=scope)) if scope["type"] == "http" else None
        await (error.to_response(scope) if error else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if host and self._checks_host and not self._is_own_name(_host_name(host)):
            message = (
                f"This server has no API keys, so it doesn't answer to the name {host[:200]!r}. "
                "Use localhost, or list that name in ingress.allowed_hosts."
            )
            return ApiError(message, status=403, code="host_not_allowed")
        if origin is None or self._origins & {"*", origin.lower()}:
            return None
        # A proxy may have changed Host, so trust Sec-Fetch-Site too. No page can set that header.
        if origin.lower().partition("://")[2] == host or (
            headers.get("sec-fetch-site") == "same-origin"
        ):
            return None
        message = (
            f"Pages of {origin[:200]!r} may not call this server. "
            "To allow them, list that origin in ingress.cors_origins."
        )
        return ApiError(message, status=403, code="origin_not_allowed")

    def _is_own_name(self, name: str) -> bool:
        return name in self._hosts or _is_local(name)


@lru_cache(maxsize=64)
def _is_local(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name.rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified


@lru_cache(maxsize=64)
def _host_name(host: str) -> str:
    """The name alone, of a Host header or a URL."""
    try:
        return (urlsplit(host if "://" in host else f"//{host}").hostname or host).rstrip(".")
    except ValueError:
        return host
