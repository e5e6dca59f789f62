"""Authentication: which tenant a request's API key belongs to. Keys are never logged."""

import asyncio
import contextlib
import hashlib
import hmac
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

import webencodings
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenlift.api.closing import Closing
from tokenlift.api.errors import ApiError, as_api_error, route_path
from tokenlift.api.operations import CONSOLE_FILES
from tokenlift.config.settings import Settings, TenantSettings
from tokenlift.protocol.errors import SetupError
from tokenlift.protocol.request import Tenant

log = logging.getLogger(__name__)

REREAD_PERIOD_S = 1.0
MIN_KEY_LENGTH = 8


def terms_of(tenant: TenantSettings, settings: Settings) -> Tenant:
    return Tenant(
        tenant.name,
        tenant.weight,
        tenant.priority,
        tenant.max_queue_wait_s or settings.scheduling.max_queue_wait_s,
        tenant.max_concurrent_requests,
        tenant.tokens_per_minute,
        tenant.breaker_exempt,
        tenant.operator,
    )


class Keyring:
    """The tenants' keys, kept as digests and reread while the server runs."""

    def __init__(self, settings: Settings, is_strict: bool = True) -> None:
        """If strict, a bad key is a SetupError, as it should be when the server starts.

        An Ingress only warns, so that one tenant's bad file can't lock out the other tenants.
        """
        self._settings = settings
        self._complaints: list[str] = []
        self._keys: dict[bytes, Tenant] = {}
        self._is_running = False
        self._default = Tenant(max_wait_s=settings.scheduling.max_queue_wait_s, is_operator=True)
        if is_strict:
            self._read()
            if self._complaints:
                raise SetupError("\n".join(self._complaints))
        self._reread()
        self._is_running = True

    def tenant_of(self, key: bytes) -> Tenant | None:
        """With no tenants configured, every request belongs to the default tenant."""
        if not self._settings.tenants:
            return self._default
        if time.monotonic() - self._read_at > REREAD_PERIOD_S:
            self._reread()
        digest, found = _digest(key), None
        for known, tenant in self._keys.items():  # no early exit, so the time reveals nothing
            if hmac.compare_digest(known, digest):
                found = tenant
        return found

    def _reread(self) -> None:
        known, self._complaints = self._complaints, []
        self._keys, self._read_at = self._read(), time.monotonic()
        for complaint in self._complaints:
            if complaint not in known:
                log.warning("%s Until then, those keys are refused.", complaint)

    def _read(self) -> dict[bytes, Tenant]:
        keys: dict[bytes, Tenant] = {}
        shared = set()
        for tenant in self._settings.tenants:
            for key in self._from_variable(tenant) | self._from_file(tenant):
                if len(key) < MIN_KEY_LENGTH:
                    complaint = f"a key has under {MIN_KEY_LENGTH} characters. Make it longer."
                    self._complain(tenant, complaint)
                    continue
                digest = _digest(key)
                if other := keys.get(digest):
                    shared.add(digest)
                    self._complain(tenant, f"it shares a key with {other.name}. Give each its own.")
                keys[digest] = terms_of(tenant, self._settings)
        return {digest: tenant for digest, tenant in keys.items() if digest not in shared}

    def _from_variable(self, tenant: TenantSettings) -> set[str]:
        if tenant.api_key_env is None:
            return set()
        if not (keys := set(os.environ.get(tenant.api_key_env, "").split())):
            self._complain(tenant, f"the variable {tenant.api_key_env} holds no key. Set it.")
        return keys

    def _from_file(self, tenant: TenantSettings) -> set[str]:
        if tenant.api_key_file is None:
            return set()
        try:
            data = Path(tenant.api_key_file).read_bytes()
            age_s = time.time() - Path(tenant.api_key_file).stat().st_mtime
            text, _ = webencodings.decode(data, "utf-8", errors="strict")
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else "not UTF-8"
            self._complain(tenant, f"can't read {tenant.api_key_file} ({reason}). Put it right.")
            return set()
        first_words = {words[0] for line in text.splitlines() if (words := line.split())}
        keys = {word for word in first_words if not word.startswith("#")}
        if self._is_running and abs(age_s) < REREAD_PERIOD_S:
            # The file may be half written, and then it ends with a part of a new key.
            return {key for key in keys if not text.endswith(key) or _digest(key) in self._keys}
        return keys

    def _complain(self, tenant: TenantSettings, complaint: str) -> None:
        self._complaints.append(f"Tenant {tenant.name}: {complaint}")


def _digest(key: str | bytes) -> bytes:
    return hashlib.sha256(os.fsencode(key)).digest()


class Revocations:
    """Tells each request in progress when its key has been revoked."""

    def __init__(self, keyring: Keyring) -> None:
        self._keyring = keyring
        self._watched: dict[asyncio.Future[Exception], tuple[bytes, str]] = {}
        self._missing: set[tuple[bytes, str]] = set()  # keys that the last check didn't find
        self._is_check_due = False

    @contextlib.contextmanager
    def watch(self, key: bytes, tenant: Tenant) -> Iterator[asyncio.Future[Exception]]:
        """The future gets the error with which the request must end."""
        revocation = asyncio.Future[Exception]()
        self._watched[revocation] = key, tenant.name
        self._check_soon()
        try:
            yield revocation
        finally:
            del self._watched[revocation]

    def _check_soon(self) -> None:
        """Waits longer than the reread period, so that each check sees the key files anew."""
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


class AuthMiddleware:
    """Checks each request's key, and refuses new requests once the server is closing."""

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
        if scope["type"] == "lifespan" or route_path(scope) in self._open_paths:
            return await self._app(scope, receive, send)
        offers = ((key, self._keyring.tenant_of(key)) for key in _offered_keys(scope))
        key, tenant = next((offer for offer in offers if offer[1]), (b"", None))
        if tenant is None:
            message = "The API key is missing or wrong. Send it as a bearer token, or in x-api-key."
            error = ApiError(message, status=401, code="invalid_api_key")
        elif self._closing.has_begun:
            error = as_api_error(self._closing.error)
        else:
            with self._revocations.watch(key, tenant) as ending, self._closing.watch(ending):
                scope["tenant"], scope["interruption"] = tenant, ending
                return await self._app(scope, receive, send)
        return await error.to_response(scope)(scope, receive, send)


def _offered_keys(scope: Scope) -> list[bytes]:
    """The bearer token and x-api-key. Some SDKs send a placeholder in one, so both are tried."""
    headers = dict(scope["headers"])
    scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
    return [bearer.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")]
