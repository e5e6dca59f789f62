"""What one Decoder can still take: its last report, and the grants that it hasn't seen yet."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tokenlift.config.settings import Settings
from tokenlift.protocol.scheduling import CacheLoad, Report, TenantLoad, Ticket
from tokenlift.scheduling.load_signals import Breaker
from tokenlift.scheduling.prefixes import Prefixes

# A freed batch row is refilled from these at once, without a round trip to the Scheduler.
SPARE_GRANTS = 2
# A grant counts until its Decoder counts the request, or for this long if it never gets there:
# its client may have left, or its Ingress died. So a restart of the Scheduler recovers nothing.
LEASE_S = 2.0


class _Lease(NamedTuple):
    group: TenantLoad
    batch_limit: float
    expires_at: float
    may_be_spare: bool


class _Rivals(NamedTuple):
    """What a request has to share a Decoder with: all but lower priorities, which it preempts."""

    num_requests: int
    num_free_tokens: list[float]  # in each pool of the KV cache
    pending_s: list[float]


class Capacity:
    def __init__(self, report: Report, settings: Settings) -> None:
        self.report = report
        self.is_suspect = False  # it failed a request, and hasn't been heard from since
        self.breaker = Breaker(settings.breaker)
        self._ttft_s = settings.slo.ttft_ms / 1000
        self._can_preempt = settings.scheduling.batching != "static"
        self._prefixes = Prefixes(report.load.num_cache_tokens)
        self._leases: dict[str, _Lease] = {}

    def update(self, report: Report) -> None:
        self.report = report
        for request_id in report.arrived:
            self.release(request_id)

    def expire_leases(self, now: float) -> None:
        held = self.report.held
        self._leases = {k: v for k, v in self._leases.items() if v.expires_at > now or k in held}

    def lease(self, ticket: Ticket, priority: int, may_be_spare: bool, now: float) -> None:
        pending_s = (self.prefill_s(ticket),)
        group = TenantLoad(
            ticket.tenant.name, priority, ticket.num_rows, ticket.num_tokens, pending_s
        )
        self._leases[ticket.request_id] = _Lease(
            group, ticket.batch_limit, now + LEASE_S, may_be_spare
        )
        self._prefixes.add(ticket.prefix)

    def release(self, request_id: str) -> None:
        self._leases.pop(request_id, None)

    def groups(self) -> Iterator[TenantLoad]:
        yield from self.report.load.groups
        yield from (lease.group for lease in self._leases.values())

    @property
    def num_requests(self) -> int:
        return sum(group.num_requests for group in self.groups())

    @property
    def num_free_rows(self) -> int:
        return max(0, self.report.load.num_rows - self.num_requests)

    @property
    def batch_limit(self) -> float:
        return min([self.report.load.batch_limit, *(v.batch_limit for v in self._leases.values())])

    @property
    def is_quarantined(self) -> bool:
        """It runs requests that may be killing Decoders, and takes only others of that kind."""
        return self.batch_limit < math.inf

    @property
    def fullness(self) -> float:
        """The share of batch rows or of pages in use, whichever is higher."""
        load = self.report.load
        pages = 1 - load.num_free_tokens / load.num_cache_tokens
        return min(1.0, max(self.num_requests / load.num_rows, pages))

    def can_run(self, ticket: Ticket) -> bool:
        build = self.report.build
        fits = ticket.num_tokens + ticket.max_new_tokens <= build.max_context
        return fits and build.weights == ticket.build.weights

    def num_uncached_tokens(self, ticket: Ticket) -> int:
        return ticket.num_tokens - self._prefixes.num_cached_tokens(ticket.prefix)

    def prefill_s(self, ticket: Ticket) -> float:
        return self.num_uncached_tokens(ticket) * self.report.load.prompt_token_s

    def accepts(self, ticket: Ticket, priority: int, may_be_spare: bool) -> bool:
        """It takes only what it will soon prefill: a backlog belongs in the Scheduler's queue."""
        if (num_requests := self.num_requests) == 0:
            return True
        if ticket.is_quarantined != self.is_quarantined:
            return False
        if ticket.is_quarantined and num_requests >= min(ticket.batch_limit, self.batch_limit):
            return False
        rivals = self._rivals(priority)
        # Grants reach the Decoder in any order. A spare one that got there first would take the
        # row of a request that must not wait there.
        may_be_spare &= all(lease.may_be_spare for lease in self._leases.values())
        if not self._has_room(ticket, rivals, SPARE_GRANTS * may_be_spare):
            return False
        if sum(rivals.pending_s) < self._backlog_limit_s:
            return True
        return self.prefill_s(ticket) < self._backlog_limit_s and self._prefills_one_long_prompt(
            rivals
        )

    def lets_others_pass(self, ticket: Ticket, priority: int) -> bool:
        """Whether later requests may go ahead of this one.

        They may only while it waits for a long prefill or for a quarantine's end, and not for rows
        or pages that they'd take.
        """
        if self.is_quarantined:
            return True
        rivals = self._rivals(priority)
        return self._has_room(ticket, rivals) and self._prefills_one_long_prompt(rivals)

    def cost(self, ticket: Ticket, num_new_tokens: float) -> tuple[bool, bool, float]:
        """The worst first: other numerics for a begun reply, no free row, and the time lost."""
        load = self.report.load
        num_others = self.fullness * load.num_rows
        pending_s = sum(sum(group.pending_prefill_s) for group in self.groups())
        # Its prompt holds up the others too. Their rows slow it as much as its row slows them.
        lost_s = self.prefill_s(ticket) * (1 + num_others) + pending_s
        lost_s += 2 * num_others * num_new_tokens * load.row_s
        is_unlike = ticket.numerics not in ("", self.report.numerics)
        return is_unlike, self.num_requests >= load.num_rows, lost_s

    def _has_room(self, ticket: Ticket, rivals: _Rivals, num_spare: int = SPARE_GRANTS) -> bool:
        load = self.report.load
        num_rows = load.num_rows - (ticket.num_rows - 1)
        has_row = self.num_requests < num_rows + num_spare or rivals.num_requests < num_rows
        pools = zip(load.cache, rivals.num_free_tokens, strict=True)
        has_pages = all(pool.needed_by(ticket.num_tokens) <= num_free for pool, num_free in pools)
        return has_row and (has_pages or not rivals.num_requests)

    def _prefills_one_long_prompt(self, rivals: _Rivals) -> bool:
        longest = max(rivals.pending_s, default=0)
        return longest >= self._backlog_limit_s > sum(rivals.pending_s) - longest

    @property
    def _backlog_limit_s(self) -> float:
        return max(self._ttft_s, 2 * self.report.load.step_s)

    def _rivals(self, priority: int) -> _Rivals:
        floor = priority if self._can_preempt else -math.inf
        staying = [group for group in self.groups() if group.priority >= floor]
        yielding = [group for group in self.groups() if group.priority < floor]

        def num_free_tokens(pool: CacheLoad) -> float:
            yielded = sum(pool.needed_by(one.num_tokens, one.num_requests) for one in yielding)
            leased = sum(pool.needed_by(lease.group.num_tokens) for lease in self._leases.values())
            return pool.num_free_tokens - leased + yielded

        return _Rivals(
            num_requests=sum(group.num_requests for group in staying),
            num_free_tokens=[num_free_tokens(pool) for pool in self.report.load.cache],
            pending_s=[seconds for group in staying for seconds in group.pending_prefill_s],
        )
