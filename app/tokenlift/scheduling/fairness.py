"""Which request goes next: strict priority with ageing, and weighted fair shares in a priority.

Shares are kept by a virtual token counter: the tenant that has been served the fewest tokens for
its weight goes next, and one that returns is first lifted level with those that have been waiting.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from tokenlift.protocol.request import Tenant
from tokenlift.protocol.scheduling import Ticket

_LOOK_AHEAD = 64  # how deep a tenant's queue is searched for a request that can start
_INITIAL_OUTPUT_TOKENS = 128  # a reply's expected length, until some have ended
_NUM_AVERAGED_REPLIES = 32  # in the moving average of their length


@dataclass(eq=False)
class QueuedRequest:
    ticket: Ticket
    arrived_at: float
    # These two are estimated when the request arrives.
    num_uncached_tokens: int
    num_new_tokens: int
    waited_s: float  # time spent waiting for a batch row
    counted_at: float  # `waited_s` and `stranded_s` are counted up to this time
    stranded_s: float = 0.0  # time in which no Decoder could have run the request at all
    is_stranded: bool = False

    def count_wait(self, until: float) -> None:
        elapsed_s = max(0.0, until - self.counted_at)
        self.counted_at += elapsed_s
        if self.is_stranded:
            self.stranded_s += elapsed_s
        else:
            self.waited_s += elapsed_s


class TenantQueue:
    """One tenant's waiting requests, its virtual token counter and its rate limit's bucket."""

    def __init__(self, tenant: Tenant, now: float) -> None:
        self.tenant = tenant
        self.entries: OrderedDict[str, QueuedRequest] = OrderedDict()
        self.num_tokens = self.num_uncached_tokens = self.num_new_tokens = 0  # sums over `entries`
        self.size = 0  # its entries, and the choices that will follow them
        self.num_running = 0
        self.started_at = now  # when the tenant's last request was granted
        self.virtual_counter = 0.0  # tokens served, divided by the tenant's weight
        self._bucket_tokens = float(tenant.tokens_per_minute or 0)
        self._refilled_at = now
        self._mean_length = float(_INITIAL_OUTPUT_TOKENS)
        self._last_length = 0.0  # the expected output of the last request granted

    def expected_length(self, ticket: Ticket) -> int:
        return min(max(round(self._mean_length), ticket.min_new_tokens), ticket.max_new_tokens)

    def add(self, entry: QueuedRequest) -> None:
        self.entries[entry.ticket.request_id] = entry
        self.entries.move_to_end(entry.ticket.request_id, last=not entry.ticket.is_resumed)
        self._count(entry, 1)

    def remove(self, request_id: str) -> None:
        self._count(self.entries.pop(request_id), -1)

    def start(self, entry: QueuedRequest, now: float) -> None:
        self.num_running += entry.ticket.num_rows
        self.started_at = now
        self._last_length = entry.num_new_tokens
        if not entry.ticket.is_resumed:
            self.charge(entry.ticket.num_tokens)

    def charge(self, num_tokens: int) -> None:
        self.virtual_counter += num_tokens / self.tenant.weight
        if self.tenant.tokens_per_minute:
            self._bucket_tokens -= num_tokens

    def observe_lengths(self, num_ended: int, num_tokens: int) -> None:
        share = min(1.0, num_ended / _NUM_AVERAGED_REPLIES)
        self._mean_length += share * (num_tokens / num_ended - self._mean_length)

    def refill(self, now: float) -> None:
        limit = self.tenant.tokens_per_minute or 0
        self._bucket_tokens = min(
            limit, self._bucket_tokens + (now - self._refilled_at) * limit / 60
        )
        self._refilled_at = now

    @property
    def projected_counter(self) -> float:
        """The counter with the expected output of the running requests. The lowest goes first.

        Output is charged only as it is made. Without this, one tenant would take a whole batch.
        """
        return self.virtual_counter + self._num_tokens_to_come / self.tenant.weight

    def seconds_to_afford(self, num_tokens: int) -> float:
        """The time until the rate limit covers `num_tokens` and the running requests' output."""
        if not self.tenant.tokens_per_minute:
            return 0.0
        missing = num_tokens + self._num_tokens_to_come - self._bucket_tokens
        return max(0.0, missing) * 60 / self.tenant.tokens_per_minute

    def may_start(self, entry: QueuedRequest) -> bool:
        is_affordable = entry.ticket.is_resumed or not self.seconds_to_afford(0)
        return is_affordable and self._num_allowed > 0

    @property
    def depth(self) -> int:
        """How many requests wait for room in a Decoder, and not for the tenant's own limits."""
        return 0 if self.seconds_to_afford(0) else self._num_allowed

    def _count(self, entry: QueuedRequest, sign: int) -> None:
        num_new_tokens = entry.num_new_tokens * entry.ticket.num_rows
        self.num_tokens += sign * (entry.ticket.num_tokens + num_new_tokens)
        self.num_uncached_tokens += sign * entry.num_uncached_tokens
        self.num_new_tokens += sign * num_new_tokens * (1 + entry.ticket.num_followers)
        self.size += sign * (1 + entry.ticket.num_followers)

    @property
    def _num_allowed(self) -> int:
        cap, count = self.tenant.max_concurrent, len(self.entries)
        return count if cap is None else min(count, max(0, cap - self.num_running))

    @property
    def _num_tokens_to_come(self) -> float:
        return self.num_running * self._last_length / 2


class FairQueues:
    """Every tenant's queue, and the order in which they are served."""

    def __init__(self, ageing_s: float) -> None:
        self.by_name: dict[str, TenantQueue] = {}
        self._ageing_s = ageing_s
        self._served_at: dict[int, float] = defaultdict(lambda: -math.inf)  # by priority

    def of(self, tenant: Tenant, now: float) -> TenantQueue:
        if tenant.name not in self.by_name:
            self.by_name[tenant.name] = TenantQueue(tenant, now)
        queue = self.by_name[tenant.name]
        queue.tenant = tenant  # a redeploy may have changed its weight, priority or limits
        return queue

    def waiting(self) -> list[TenantQueue]:
        return [queue for queue in self.by_name.values() if queue.entries]

    def enqueue(self, queue: TenantQueue, entry: QueuedRequest) -> None:
        if not queue.depth:
            self._lift_counter(queue)
        queue.add(entry)

    def start(self, queue: TenantQueue, entry: QueuedRequest, now: float) -> None:
        self._served_at[queue.tenant.priority] = now
        queue.start(entry, now)

    def candidates(self, now: float) -> Iterator[tuple[TenantQueue, QueuedRequest, int]]:
        """The waiting requests in the order to grant them, each with the priority to run at.

        The order is worked out again after each, so it follows the grants that the caller makes.
        """
        passed: dict[TenantQueue, int] = dict.fromkeys(self.waiting(), 0)
        while heads := self._heads(passed):
            priority = self._next_priority(heads, now)
            queue = min(
                (h for h in heads if h.tenant.priority == priority),
                key=lambda h: h.projected_counter,
            )
            # A request that has aged past a higher priority runs at that priority. At its own, it
            # would be preempted at once.
            top = max(head.tenant.priority for head in heads)
            yield (
                queue,
                heads[queue],
                max(top, priority + self._is_starved(queue, heads[queue], now)),
            )
            passed[queue] += heads[queue].ticket.request_id in queue.entries

    def relative_share(self, queue: TenantQueue) -> float:
        """Its rows with one more, over those of the peer that holds most, each for its weight.

        It is infinite if no peer could give up a row and still hold more than this tenant does.
        """
        own, share = queue.tenant, queue.num_running / queue.tenant.weight
        return min(
            (
                (queue.num_running + 1) / own.weight * peer.tenant.weight / peer.num_running
                for peer in self.by_name.values()
                if peer.tenant.priority == own.priority
                and (peer.num_running - 1) / peer.tenant.weight > share
            ),
            default=math.inf,
        )

    def _is_starved(self, queue: TenantQueue, entry: QueuedRequest, now: float) -> bool:
        """Whether the request has waited long while a peer holds more than its share of rows.

        Such a request runs one priority higher, so that it preempts one of the long replies. The
        more lopsided the two shares are, the sooner that happens.
        """
        if (share := self.relative_share(queue)) == math.inf:
            return False
        patience_s = min(self._ageing_s, queue.tenant.max_wait_s / 2) * min(1, share)
        return now - max(entry.arrived_at, queue.started_at) >= patience_s

    def _heads(self, passed: dict[TenantQueue, int]) -> dict[TenantQueue, QueuedRequest]:
        return {
            queue: entry
            for queue, count in passed.items()
            for entry in islice(queue.entries.values(), count, min(count + 1, _LOOK_AHEAD))
            if queue.may_start(entry)
        }

    def _next_priority(self, heads: dict[TenantQueue, QueuedRequest], now: float) -> int:
        """A priority ages as a whole, from its last grant, however old its backlog is."""
        oldest: dict[int, float] = defaultdict(lambda: now)
        for queue, entry in heads.items():
            oldest[queue.tenant.priority] = min(oldest[queue.tenant.priority], entry.arrived_at)
        aged_rank = {
            priority: rank
            + (now - max(oldest[priority], self._served_at[priority])) / self._ageing_s
            for rank, priority in enumerate(sorted(oldest))
        }
        return max(aged_rank, key=aged_rank.__getitem__)

    def _lift_counter(self, queue: TenantQueue) -> None:
        """Raises a returning tenant's counter to the lowest of its waiting peers'.

        An idle tenant thus saves up no credit. If no peer waits, it goes level with the highest,
        so that tokens served without contention count against nobody.
        """
        peers = [o for o in self.by_name.values() if o.tenant.priority == queue.tenant.priority]
        highest = max(peer.virtual_counter for peer in peers)
        queue.virtual_counter = max(
            queue.virtual_counter,
            min((p.virtual_counter for p in peers if p.depth), default=highest),
        )
