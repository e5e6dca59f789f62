"""Which tenant an API key belongs to. Keys are kept as digests, and never logged."""

import hashlib
import hmac
import logging
import os
import time
from pathlib import Path

import webencodings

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
    def __init__(self, settings: Settings, is_strict: bool = True) -> None:
        """A server's start is strict. A new Ingress isn't: one tenant's file must not stop all."""
        self._settings = settings
        self._complaints: list[str] = []
        self._keys: dict[bytes, Tenant] = {}
        self._is_running = False
        if is_strict:
            self._read()
            if self._complaints:
                raise SetupError("\n".join(self._complaints))
        self._reread()
        self._is_running = True

    def tenant_of(self, key: bytes) -> Tenant | None:
        """Without tenants, any key or none gives the one tenant that everybody is."""
        if not self._settings.tenants:
            return Tenant(max_wait_s=self._settings.scheduling.max_queue_wait_s, is_operator=True)
        if time.monotonic() - self._read_at > REREAD_PERIOD_S:
            self._reread()
        digest, found = _digest(key), None
        for known, tenant in self._keys.items():  # all of them, in constant time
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
