"""The messages on each link, beside those of `protocol/`.

| From      | To        | Messages                            |
|-----------|-----------|-------------------------------------|
| Ingress   | Scheduler | Ticket, Cancel, Question            |
| Scheduler | Ingress   | Grant, Rejection, Answer            |
| Ingress   | Decoder   | Request, Cancel                     |
| Decoder   | Ingress   | Progress, MetricsSnapshot           |
| Decoder   | Scheduler | Whereabouts first, and then Reports |
| Scheduler | Decoder   | Advice                              |
"""

from typing import Any, NamedTuple

from tokenlift.deployments.link import Address
from tokenlift.protocol.errors import Refused, Unavailable


class Cancel(NamedTuple):
    request_id: str


class Rejection(NamedTuple):
    request_id: str
    error: Refused | Unavailable


class Question(NamedTuple):
    number: int
    topic: str  # a key of the Scheduler's `_answers`
    args: tuple[Any, ...]


class Answer(NamedTuple):
    number: int
    value: Any


class Whereabouts(NamedTuple):
    decoder_id: str
    address: Address
    node_port: int  # Ray listens there, on the same host, for as long as the node is up


class Advice(NamedTuple):
    """Sent to each Decoder once a second."""

    num_wanted: int  # Decoders, which it passes on to Serve's autoscaler
    has_room_elsewhere: bool  # so its requests that wait for a batch row should be requeued
