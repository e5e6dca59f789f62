"""The store behind `previous_response_id`. The Scheduler holds it, so every Ingress reaches it."""

import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tokenlift.config.settings import StoredResponsesSettings
from tokenlift.protocol.stored import PartKey

_BYTES_PER_PART = 256  # what Python takes for a part besides its data


class _Entry(NamedTuple):
    parts: Mapping[str, bytes]
    num_bytes: int
    expires_at: float


class ResponseStore:
    """When it is full, the tenant that holds the most loses its oldest responses.

    So no tenant can push out the responses of one that holds less than an equal share.
    """

    def __init__(
        self, settings: StoredResponsesSettings, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._settings, self._clock = settings, clock
        self._entries = defaultdict[str, OrderedDict[str, _Entry]](OrderedDict)  # oldest first
        self._bytes_held = Counter[str]()  # both are by tenant
        self.answers: dict[str, Callable[..., object]] = {
            "save_response": self.save,
            "measure_response": self.measure,
            "read_response": self.read,
            "delete_response": self.delete,
        }

    def save(self, tenant: str, response_id: str, parts: Mapping[str, bytes]) -> bool:
        num_bytes = sum(_BYTES_PER_PART + len(data) for data in parts.values())
        if num_bytes > self._settings.max_bytes:
            return False
        expires_at = self._clock() + self._settings.max_age_s
        self._entries[tenant][response_id] = _Entry(parts, num_bytes, expires_at)
        self._bytes_held[tenant] += num_bytes
        while self._bytes_held.total() > self._settings.max_bytes:
            largest = max(self._bytes_held, key=self._bytes_held.__getitem__)
            self._remove(largest, next(iter(self._entries[largest])))
        return response_id in self._entries[tenant]

    def measure(self, tenant: str, keys: Sequence[PartKey]) -> int:
        found = self.read(tenant, keys)
        return sum(len(found.get(key, b"")) for key in keys)

    def read(self, tenant: str, keys: Sequence[PartKey]) -> dict[PartKey, bytes]:
        self.expire()
        entries = self._entries[tenant]
        return {
            key: entry.parts[key.part]
            for key in keys
            if (entry := entries.get(key.response_id)) and key.part in entry.parts
        }

    def delete(self, tenant: str, response_id: str) -> bool:
        self.expire()
        if exists := response_id in self._entries[tenant]:
            self._remove(tenant, response_id)
        return exists

    def expire(self) -> None:
        now = self._clock()
        for tenant, entries in self._entries.items():
            while entries and entries[oldest := next(iter(entries))].expires_at <= now:
                self._remove(tenant, oldest)

    def _remove(self, tenant: str, response_id: str) -> None:
        self._bytes_held[tenant] -= self._entries[tenant].pop(response_id).num_bytes


class ResponseStoreClient:
    """`StoredResponses`, by questions to the Scheduler."""

    def __init__(self, ask: Callable[..., Awaitable[Any]]) -> None:
        self._ask = ask

    async def save(self, tenant: str, response_id: str, parts: Mapping[str, bytes]) -> bool:
        return bool(await self._ask("save_response", tenant, response_id, parts))

    async def measure(self, tenant: str, keys: Sequence[PartKey]) -> int:
        return int(await self._ask("measure_response", tenant, keys))

    async def read(self, tenant: str, keys: Sequence[PartKey]) -> dict[PartKey, bytes]:
        return dict(await self._ask("read_response", tenant, keys))

    async def delete(self, tenant: str, response_id: str) -> bool:
        return bool(await self._ask("delete_response", tenant, response_id))
