"""What the Scheduler, the Ingresses and the Decoders tell each other."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenlift.protocol.metrics import MetricsSnapshot
from tokenlift.protocol.request import Tenant

HEARTBEAT_S = 0.5


class Build(NamedTuple):
    """The version of the model that a replica serves.

    Old and new replicas meet during a redeploy, and a request runs only on its Ingress's weights.
    """

    weights: str = ""
    made_at: float = 0.0
    max_context: float = math.inf


@dataclass(frozen=True)
class Ticket:
    """What the Scheduler knows of one request."""

    request_id: str
    num_tokens: int
    min_new_tokens: int = 1
    max_new_tokens: int = 1
    prefix: tuple[bytes, ...] = ()  # a hash for each leading block of its tokens
    tenant: Tenant = field(default_factory=Tenant)
    build: Build = field(default_factory=Build)
    may_degrade: bool = False
    num_followers: int = 0  # more choices of the same request, which will be queued after it
    is_admitted: bool = False  # its reply has begun, so it can't be refused
    is_resumed: bool = False  # it was granted before, and its prompt was charged then
    batch_limit: float = math.inf  # if finite, it is in quarantine
    waited_s: float = 0.0  # the time that it has waited already, at a Scheduler that died
    suspect: str | None = None  # a Decoder that has just failed it
    numerics: str = ""  # of the Decoder that began its reply; an equal one is preferred
    beam_width: int = 0

    @property
    def num_rows(self) -> int:
        return max(1, self.beam_width)

    @property
    def is_quarantined(self) -> bool:
        return self.batch_limit < math.inf


class Grant(NamedTuple):
    """The Scheduler's answer to a ticket: the Decoder to run on, and the priority to run at."""

    request_id: str
    decoder_id: str
    priority: int
    is_degraded: bool


class TenantLoad(NamedTuple):
    """A Decoder's requests of one tenant and priority."""

    tenant: str
    priority: int
    num_requests: int
    num_tokens: int = 0
    pending_prefill_s: tuple[float, ...] = ()  # the time that each prompt still needs


class Totals(NamedTuple):
    """What a Decoder has done for one tenant since it started."""

    num_output_tokens: int = 0
    num_ended: int = 0
    num_tokens_of_ended: int = 0


class CacheLoad(NamedTuple):
    """The pool of one group of a Decoder's KV cache, in tokens."""

    num_tokens: int
    num_free_tokens: int  # after the requests that wait for some
    max_held_tokens: float = math.inf  # by one request, which in a windowed group is bounded

    def needed_by(self, num_tokens: int, num_requests: int = 1) -> float:
        """What requests with that many tokens between them hold."""
        return min(num_tokens, num_requests * self.max_held_tokens)


@dataclass(frozen=True)
class Load:
    """What the Scheduler knows of one Decoder's batch."""

    num_rows: int
    groups: tuple[TenantLoad, ...]
    totals: Mapping[str, Totals]
    cache: tuple[CacheLoad, ...]
    one_row_s: float  # a step that decodes one request
    full_step_s: float  # and one with every batch row taken
    row_s: float  # what each decoding request adds to a full step
    prompt_token_s: float
    step_s: float  # the time that a step with prompt tokens aims at
    batch_limit: float = math.inf  # the lowest of its requests that are in quarantine
    num_waiting: int = 0  # of its requests, those without a batch row

    @property
    def num_requests(self) -> int:
        return sum(group.num_requests for group in self.groups)

    @property
    def num_cache_tokens(self) -> int:
        return self.cache[0].num_tokens

    @property
    def num_free_tokens(self) -> int:
        """The share of `num_cache_tokens` that is free in the fullest pool."""
        size = self.num_cache_tokens
        return min(pool.num_free_tokens * size // pool.num_tokens for pool in self.cache)


class Memory(NamedTuple):
    used: int = 0
    size: int = 0


@dataclass(frozen=True)
class Report:
    """A Decoder's message to the Scheduler."""

    decoder_id: str
    load: Load
    arrived: tuple[str, ...] = ()  # requests that the load counts, and no earlier report did
    utilization: float = 0.0
    work_share: float = 0.0  # the share of its time spent on tokens, not on reading the weights
    build: Build = field(default_factory=Build)
    numerics: str = ""  # its device and kernels, as far as bits differ
    held: tuple[str, ...] = ()  # requests that it has, and that no load counts until a step ends
    fallbacks: tuple[str, ...] = ()  # its kernels that failed the check at start-up
    hardware: str = ""
    power_limit_w: float | None = None
    memory: Memory = field(default_factory=Memory)


class TenantQueueStatus(NamedTuple):
    """One tenant's part of the queue."""

    tenant: str
    size: int
    num_capped: int  # those held back by the tenant's own limits
    waits_s: tuple[float, ...]  # how long the first few have waited


class ClusterStatus(NamedTuple):
    """What the Scheduler knows of the whole server."""

    num_waiting: int
    reports: tuple[Report, ...]
    tenant_queues: tuple[TenantQueueStatus, ...] = ()
    tripped: tuple[str, ...] = ()  # the Decoders whose breaker has tripped
    num_ingresses: int = 0
    snapshots: Sequence[MetricsSnapshot] = ()  # those that the asking Ingress lacks
    versions: Mapping[str, int] = {}  # of the Scheduler's snapshots, by source
