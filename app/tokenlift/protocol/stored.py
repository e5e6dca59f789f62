"""Stored responses, as an Ingress sees them. The store knows nothing of what their parts hold."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol


class PartKey(NamedTuple):
    response_id: str
    part: str


class StoredResponses(Protocol):
    """Each call sees only that tenant's responses, and raises Unavailable if the store is down."""

    async def save(self, tenant: str, response_id: str, parts: Mapping[str, bytes]) -> bool:
        """False if the response is too large to be stored."""

    async def measure(self, tenant: str, keys: Sequence[PartKey]) -> int:
        """The bytes of the parts that exist, with a repeated key counted each time."""

    async def read(self, tenant: str, keys: Sequence[PartKey]) -> dict[PartKey, bytes]:
        """The parts that exist. They never change, so they take no more than was measured."""

    async def delete(self, tenant: str, response_id: str) -> bool:
        """False if there is no such response."""
