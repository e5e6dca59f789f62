"""What a dialect provides. The route, the disconnect handling and the keep-alives are shared."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from pydantic import BaseModel

from tokenlift.api.errors import ApiError
from tokenlift.frontend.events import Event
from tokenlift.frontend.request import GenerationRequest
from tokenlift.frontend.served import ServedModel

Body = TypeVar("Body", bound=BaseModel)


class ReplyWriter(Protocol):
    """Writes one reply from its events: with `frames` if it is streamed, else `add` and `body`."""

    id: str
    is_streamed: bool

    def frames(self, events: list[Event]) -> str:
        """The server-sent events for a batch. Those for `Finished` end the stream."""

    def error_frames(self, error: ApiError) -> str:
        """The end of a stream that has failed."""

    def add(self, events: list[Event]) -> None: ...

    def body(self) -> Iterable[str]:
        """The parts of the whole reply's JSON, once `Finished` has been added."""


@dataclass(frozen=True)
class Dialect(Generic[Body]):
    path: str
    summary: str  # for /openapi.json
    schema: type[Body]
    to_request: Callable[[Body, ServedModel], GenerationRequest]
    writer: Callable[[Body, ServedModel], ReplyWriter]
    error_body: Callable[[ApiError], str]
