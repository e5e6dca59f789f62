"""What one Decoder can still take: its last report, and the grants that it hasn't seen yet."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tokenlift.config.settings import Settings
from tokenlift.protocol.scheduling import Report, TenantLoad, Ticket
from tokenlift.scheduling.load_signals import Breaker
from tokenlift.scheduling.prefixes import Prefixes

# A freed place is refilled from these at once, without a round trip to the Scheduler.
SPARE_GRANTS = 2
# A grant counts until its Decoder counts the request, or for this long if it never gets there:
# its client may have left, or its Ingress died. So a restart of the Scheduler recovers nothing.
LEASE_S = 2.0


class _Lease(NamedTuple):
    group: TenantLoad
    is_alone: bool
    expires_at: float


class _Rivals(NamedTuple):
    """What a request has to share a Decoder with: all but the lower priorities, which give way."""

    num_requests: int
    num_free_tokens: int
    unread_s: list[float]


class Capacity:
    def __init__(self, report: Report, settings: Settings) -> None:
        self.report = report
        self.is_suspect = False  # it failed a request, and hasn't answered a roll call since
        self.breaker = Breaker(settings.breaker)
        self._ttft_s = settings.slo.ttft_ms / 1000
        self._can_evict = settings.scheduling.batching != "static"
        self._prefixes = Prefixes(report.load.num_cache_tokens)
        self._leases: dict[str, _Lease] = {}

    def update(self, report: Report) -> None:
        self.report = report
        for request_id in report.arrived:
            self._leases.pop(request_id, None)

    def expire_leases(self, now: float) -> None:
        held = self.report.held
        self._leases = {k: v for k, v in self._leases.items() if v.expires_at > now or k in held}

    def lease(self, ticket: Ticket, priority: int, now: float) -> None:
        unread_s = (self.read_s(ticket),)
        group = TenantLoad(
            ticket.tenant.name, priority, ticket.num_rows, ticket.num_tokens, unread_s
        )
        self._leases[ticket.request_id] = _Lease(group, ticket.is_alone, now + LEASE_S)
        self._prefixes.add(ticket.prefix)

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
    def is_exclusive(self) -> bool:
        return self.report.load.is_exclusive or any(v.is_alone for v in self._leases.values())

    @property
    def fullness(self) -> float:
        """Places or pages in use, whichever is higher."""
        load = self.report.load
        pages = 1 - load.num_free_tokens / load.num_cache_tokens
        return min(1.0, max(self.num_requests / load.num_rows, pages))

    def can_run(self, ticket: Ticket) -> bool:
        build = self.report.build
        fits = ticket.num_tokens + ticket.max_new_tokens <= build.max_context
        return fits and build.weights == ticket.build.weights

    def num_uncached_tokens(self, ticket: Ticket) -> int:
        return ticket.num_tokens - self._prefixes.num_cached_tokens(ticket.prefix)

    def read_s(self, ticket: Ticket) -> float:
        return self.num_uncached_tokens(ticket) * self.report.load.prompt_token_s

    def accepts(self, ticket: Ticket, priority: int) -> bool:
        """Only as much as it will soon read: a backlog belongs in the Scheduler's queue."""
        if self.num_requests == 0 or ticket.is_alone:
            return self.num_requests == 0
        rivals = self._rivals(priority)
        if not self._has_room(ticket, rivals):
            return False
        if sum(rivals.unread_s) < self._backlog_limit_s:
            return True
        return self.read_s(ticket) < self._backlog_limit_s and self._reads_one_long_prompt(rivals)

    def lets_others_pass(self, ticket: Ticket, priority: int) -> bool:
        """Only beside a long prompt, which holds it up anyway, and never for what it waits for."""
        rivals = self._rivals(priority)
        return self._has_room(ticket, rivals) and self._reads_one_long_prompt(rivals)

    def cost(self, ticket: Ticket, num_new_tokens: float) -> tuple[bool, float]:
        """Whether the request would find no free place here, and the time that all would lose."""
        load = self.report.load
        num_others = self.fullness * load.num_rows
        unread_s = sum(sum(group.pending_prefill_s) for group in self.groups())
        # Its prompt holds up the others too. Their rows slow it as much as its row slows them.
        lost_s = self.read_s(ticket) * (1 + num_others) + unread_s
        lost_s += 2 * num_others * num_new_tokens * load.row_s
        return self.num_requests >= load.num_rows, lost_s

    def _has_room(self, ticket: Ticket, rivals: _Rivals) -> bool:
        places = self.report.load.num_rows - (ticket.num_rows - 1)
        has_place = self.num_requests < places + SPARE_GRANTS or rivals.num_requests < places
        return has_place and (
            ticket.num_tokens <= rivals.num_free_tokens or not rivals.num_requests
        )

    def _reads_one_long_prompt(self, rivals: _Rivals) -> bool:
        longest = max(rivals.unread_s, default=0)
        return longest >= self._backlog_limit_s > sum(rivals.unread_s) - longest

    @property
    def _backlog_limit_s(self) -> float:
        return max(self._ttft_s, 2 * self.report.load.step_s)

    def _rivals(self, priority: int) -> _Rivals:
        floor = priority if self._can_evict else -math.inf
        staying = [group for group in self.groups() if group.priority >= floor]
        yielded = sum(group.num_tokens for group in self.groups() if group.priority < floor)
        promised = sum(lease.group.num_tokens for lease in self._leases.values())
        return _Rivals(
            num_requests=sum(group.num_requests for group in staying),
            num_free_tokens=self.report.load.num_free_tokens - promised + yielded,
            unread_s=[seconds for group in staying for seconds in group.pending_prefill_s],
        )
