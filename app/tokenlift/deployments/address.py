"""The rules for the address that a server listens on."""

import ipaddress

from ray.serve.config import HTTPOptions
from ray.serve.schema import HTTPOptionsSchema

from tokenlift.config.settings import Settings
from tokenlift.protocol.errors import SetupError


def is_loopback(host: str | None) -> bool:
    """Any name but localhost counts as public, since what it resolves to can change."""
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return (host or "").lower() == "localhost"


def check_address(http: HTTPOptions | HTTPOptionsSchema, settings: Settings) -> None:
    """Refuses a server that would be less guarded than its operator may think."""
    if tls_keys := [f"http_options.{key}" for key, value in http if key[:4] == "ssl_" and value]:
        raise SetupError(
            f"Remove {', '.join(tls_keys)}: Ray's HAProxy has no TLS, so the port would speak "
            "plain HTTP. End TLS at a proxy in front of the server, as docs/deploying.md shows."
        )
    if not (is_loopback(http.host) or settings.tenants or settings.ingress.gateway_checks_keys):
        where = http.host
        if http.host in (None, "", "0.0.0.0", "::"):
            where = "every interface (Serve's default for http_options.host)"
        raise SetupError(
            f"The server would listen on {where} with no API keys, so anyone who reaches it could "
            "use it. Set http_options.host to 127.0.0.1, or add `tenants`. If a gateway in front "
            "checks keys, set ingress.gateway_checks_keys to true."
        )
