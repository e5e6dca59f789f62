"""What a dialect provides. The route, the disconnect handling and the keep-alives are shared."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from tokenlift.api.dialects.fields import Addressed
from tokenlift.api.errors import ApiError
from tokenlift.api.sse import comment_frame
from tokenlift.frontend.events import Event
from tokenlift.frontend.request import GenerationRequest
from tokenlift.frontend.served import ServedModel
from tokenlift.protocol.stored import PartKey, StoredResponses

Body = TypeVar("Body", bound=Addressed)
Json = dict[str, Any]

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class ReplyWriter(ABC):
    """Writes one reply from its events: with `frames` if it is streamed, else `add` and `body`."""

    id: str
    is_streamed: bool
    keep_alive_frame = comment_frame("ping")
    num_kept_bytes = 0  # of the request, which it holds until the reply ends

    @abstractmethod
    def frames(self, events: list[Event]) -> str:
        """The server-sent events for a batch."""

    @abstractmethod
    def error_frames(self, error: ApiError) -> str:
        """The end of a stream that has failed."""

    @abstractmethod
    def add(self, events: list[Event]) -> None: ...

    async def finish(self) -> str:
        """Called after `Finished`, before the client sees the end. Gives a stream's last frames."""
        return ""

    @abstractmethod
    def body(self) -> Iterable[str]:
        """The parts of the whole reply's JSON."""


class NeedsStoredParts(Exception):
    """A body names stored responses. It is read again once these parts have been fetched."""

    def __init__(self, keys: Sequence[PartKey]) -> None:
        self.keys = keys


class Context(NamedTuple):
    model: ServedModel
    tenant: str
    responses: StoredResponses
    stored_parts: Sequence[bytes | None]  # for each of `NeedsStoredParts.keys`, if it exists


@dataclass(frozen=True)
class Dialect(Generic[Body]):
    path: str
    summary: str  # for /openapi.json
    schema: type[Body]
    read: Callable[[Body, Context], tuple[GenerationRequest, ReplyWriter]]
