"""The Scheduler's queue: admits requests, and grants each a batch row in a Decoder.

A backlog waits here and nowhere else, so that fairness and deadlines apply to all of it.
"""

import heapq
import math
from collections import Counter
from collections.abc import Collection
from itertools import islice

from tokenlift.config.settings import Settings
from tokenlift.protocol.errors import Refused, Unavailable
from tokenlift.protocol.scheduling import (
    Build,
    ClusterStatus,
    Grant,
    Report,
    TenantQueueStatus,
    Ticket,
    Totals,
)
from tokenlift.scheduling.admission import num_ahead, predicted_wait_s, retry_after_s
from tokenlift.scheduling.fairness import FairQueues, QueuedRequest, TenantQueue
from tokenlift.scheduling.load_signals import Demand
from tokenlift.scheduling.placement import Capacity

_NUM_SHOWN = 16  # the status lists this many of a tenant's waiting requests
_CROWDED_OUT = 0.5  # a tenant with this relative share of the rows, or less

# The requests that leave the queue without a grant, each with its error.
Rejections = dict[str, Refused | Unavailable]


class Queue:
    def __init__(self, settings: Settings) -> None:
        self.decoders: dict[str, Capacity] = {}
        self.demand = Demand(settings.autoscaling.target_queue_depth)
        self.start_failure: str | None = None  # why the last Decoder failed to start
        self._settings = settings
        self._queues = FairQueues(settings.scheduling.ageing_s)
        self._queue_of: dict[str, TenantQueue] = {}
        self._ticked_at = -math.inf
        self._deadlines = _Deadlines()
        self._checked_under: tuple[set[Build], str | None] = set(), None

    def __len__(self) -> int:
        return len(self._queue_of)

    def add(self, ticket: Ticket, now: float) -> Rejections:
        """Queue a request. It may be refused, or push out one of a tenant that has more waiting."""
        if suspect := self.decoders.get(ticket.suspect or ""):
            suspect.is_suspect = True
        queue = self._queues.of(ticket.tenant, now)
        queue.refill(now)
        rejections: Rejections = {}
        if not (ticket.is_admitted or ticket.waited_s):
            rejections = self._check_admission(ticket, queue)
        if ticket.request_id not in rejections:
            uncached = [c.num_uncached_tokens(ticket) for c in self.decoders.values()]
            estimates = min(uncached, default=ticket.num_tokens), queue.expected_length(ticket)
            entry = QueuedRequest(ticket, now - ticket.waited_s, *estimates, ticket.waited_s, now)
            self._queues.enqueue(queue, entry)
            self._queue_of[ticket.request_id] = queue
            self._deadlines.set(ticket.request_id, now)
            self.demand.note_use(now)
        return self._withdraw_all(rejections)

    def withdraw(self, request_id: str) -> None:
        if queue := self._queue_of.pop(request_id, None):
            queue.remove(request_id)
            self._deadlines.discard(request_id)

    def cancel(self, request_id: str) -> None:
        """Withdraws a request, or takes back its grant if that has crossed the cancellation."""
        self.withdraw(request_id)
        for capacity in self.decoders.values():
            capacity.release(request_id)

    def update(self, report: Report) -> None:
        if report.decoder_id not in self.decoders:
            self.decoders[report.decoder_id] = Capacity(report, self._settings)
            self.start_failure = None
        capacity = self.decoders[report.decoder_id]
        for name, totals in report.load.totals.items():
            before = capacity.report.load.totals.get(name, Totals())
            if totals != before and (queue := self._queues.by_name.get(name)):
                queue.charge(totals.num_output_tokens - before.num_output_tokens)
                if num_ended := totals.num_ended - before.num_ended:
                    queue.observe_lengths(
                        num_ended, totals.num_tokens_of_ended - before.num_tokens_of_ended
                    )
        capacity.update(report)

    def remove_decoder(self, decoder_id: str) -> None:
        self.decoders.pop(decoder_id, None)

    def decoders_with_room(self) -> set[str]:
        """The Decoders with a free row and free pages that no queued request is waiting for."""
        if any(queue.depth for queue in self._queues.waiting()):
            return set()
        return {n for n, c in self.decoders.items() if c.fullness < 1 and not c.is_quarantined}

    def status(self, now: float) -> ClusterStatus:
        def waiting(queue: TenantQueue) -> TenantQueueStatus:
            size, first = len(queue.entries), islice(queue.entries.values(), _NUM_SHOWN)
            waits_s = tuple(round(now - entry.arrived_at, 3) for entry in first)
            return TenantQueueStatus(queue.tenant.name, size, size - queue.depth, waits_s)

        return ClusterStatus(
            len(self),
            tuple(capacity.report for capacity in self.decoders.values()),
            tuple(map(waiting, self._queues.waiting())),
            tuple(name for name, one in self.decoders.items() if one.breaker.is_tripped),
        )

    def positions(self, request_ids: Collection[str]) -> dict[str, int]:
        """Each request's position in the queue, from 1. Those that wait in Decoders come first."""
        queues = self._queues.waiting()
        first = 1 + sum(capacity.report.load.num_waiting for capacity in self.decoders.values())
        return {
            request_id: first + num_ahead(index, queue, queues)
            for queue in queues
            for index, request_id in enumerate(queue.entries)
            if request_id in request_ids
        }

    def grant(self, now: float) -> list[Grant]:
        """Grant every request that can start, in fair order, each where it costs least time."""
        if not self._queue_of:
            return []
        self._refresh(now)
        open_ = {n: c for n, c in self.decoders.items() if not c.is_suspect}
        # One Decoder at a time is emptied for the requests that are in quarantine.
        is_one_reserved = any(capacity.is_quarantined for capacity in self.decoders.values())
        grants = []
        for queue, entry, priority in self._queues.candidates(now) if open_ else ():
            ticket = entry.ticket
            compatible = [n for n, c in open_.items() if c.can_run(ticket)]
            # A spare grant waits in its Decoder, where it can't preempt however long it starves.
            may_be_spare = self._queues.relative_share(queue) > _CROWDED_OUT
            accepting = [n for n in compatible if open_[n].accepts(ticket, priority, may_be_spare)]
            if accepting:
                name = min(accepting, key=lambda n: open_[n].cost(ticket, entry.num_new_tokens))
                open_[name].lease(ticket, priority, may_be_spare, now)
                grants.append(self._start(queue, entry, name, priority, now))
                closed = []
            elif not ticket.is_quarantined:
                closed = [n for n in compatible if not open_[n].lets_others_pass(ticket, priority)]
            else:
                closed = (
                    []
                    if is_one_reserved
                    else sorted(compatible, key=lambda n: open_[n].fullness)[:1]
                )
            is_one_reserved |= ticket.is_quarantined
            open_ = {name: capacity for name, capacity in open_.items() if name not in closed}
            if not open_:
                break
        return grants

    def tick(self, now: float) -> Rejections:
        """Call a few times a second: it moves the breakers, the demand and the deadlines."""
        self._refresh(now)
        depth = sum(queue.depth for queue in self._queues.waiting())
        shares = []
        for capacity in self.decoders.values():
            # Saturation is judged by fullness and not by the queue, since a queue also forms
            # behind one long prefill while rows are free.
            fullness = capacity.fullness * (capacity.num_requests > 1)
            capacity.breaker.observe(capacity.report.utilization, fullness, now)
            shares.append(max(capacity.fullness, capacity.report.work_share))
        self.demand.observe(depth, shares, now)

        due = self._deadlines.pop_due(now)
        builds = {capacity.report.build for capacity in self.decoders.values()}
        if (builds, self.start_failure) != self._checked_under:
            self._checked_under, due = (builds, self.start_failure), list(self._queue_of)
        rejections = {name: why for name in due if (why := self._check_wait(name, now))}
        self._ticked_at = now
        return self._withdraw_all(rejections)

    def _refresh(self, now: float) -> None:
        num_running = Counter[str]()
        for capacity in self.decoders.values():
            capacity.expire_leases(now)
            for group in capacity.groups():
                num_running[group.tenant] += group.num_requests
        for name, queue in self._queues.by_name.items():
            queue.num_running = num_running[name]
            queue.refill(now)

    def _start(
        self, queue: TenantQueue, entry: QueuedRequest, decoder_id: str, priority: int, now: float
    ) -> Grant:
        ticket, capacity = entry.ticket, self.decoders[decoder_id]
        self.withdraw(ticket.request_id)
        is_degraded = (
            ticket.may_degrade
            and capacity.breaker.is_tripped
            and not self._is_under_fair_share(queue)
        )
        self._queues.start(queue, entry, now)
        return Grant(ticket.request_id, decoder_id, priority, is_degraded)

    def _is_under_fair_share(self, queue: TenantQueue) -> bool:
        """The breaker spares a tenant that has nothing waiting and holds less than its share."""
        queues = self._queues.by_name.values()
        weights = sum(o.tenant.weight for o in queues if o is queue or o.entries or o.num_running)
        num_rows = sum(capacity.report.load.num_rows for capacity in self.decoders.values())
        return not queue.entries and queue.num_running < num_rows * queue.tenant.weight / weights

    def _check_admission(self, ticket: Ticket, queue: TenantQueue) -> Rejections:
        breakers = [capacity.breaker.is_tripped for capacity in self.decoders.values()]
        is_barred = ticket.beam_width and breakers and all(breakers)
        if is_barred and not (queue.tenant.is_breaker_exempt or self._is_under_fair_share(queue)):
            reason = "Beam search is refused while the server is saturated."
            return {ticket.request_id: self._refusal(queue, reason)}
        if (wait_s := self._predicted_wait_s(queue)) > queue.tenant.max_wait_s:
            reason = f"The wait would be {wait_s:.0f} s, which is more than max_queue_wait_s"
            refusal = self._refusal(queue, f"{reason} ({queue.tenant.max_wait_s:g}).")
            refusal.is_for_backlog = True
            return {ticket.request_id: refusal}
        max_queued = self._settings.scheduling.max_queued
        queues = self._queues.waiting()
        if sum(one.size for one in queues) < max_queued:
            return {}
        longest = max(queues, key=lambda one: one.size / one.tenant.weight)
        if (longest.size - 1) / longest.tenant.weight > queue.size / queue.tenant.weight:
            tickets = (entry.ticket for entry in reversed(longest.entries.values()))
            if not (newest := next((one for one in tickets if not one.is_admitted), None)):
                return {}  # admitted requests can't be refused, and the newcomer isn't to blame
            ticket = newest
        reason = f"The queue is full (scheduling.max_queued is {max_queued})."
        return {ticket.request_id: self._refusal(self._queues.by_name[ticket.tenant.name], reason)}

    def _check_wait(self, request_id: str, now: float) -> Refused | Unavailable | None:
        """Returns an error if the request has waited too long, and else sets its next deadline.

        If a Decoder for it has come or gone, that is taken to have happened at the last tick.
        """
        queue = self._queue_of[request_id]
        entry, ticket = queue.entries[request_id], queue.entries[request_id].ticket
        entry.count_wait(self._ticked_at)
        entry.is_stranded = not any(c.can_run(ticket) for c in self.decoders.values())
        entry.count_wait(now)
        if entry.is_stranded:
            left_s = self._settings.autoscaling.start_timeout_s - entry.stranded_s
            self._deadlines.set(request_id, now + left_s)
            return self._why_stranded(entry)
        if ticket.is_admitted:
            return None
        if (left_s := ticket.tenant.max_wait_s - entry.waited_s) >= 0:
            self._deadlines.set(request_id, now + left_s)
            return None
        reason = f"No place came free within max_queue_wait_s ({ticket.tenant.max_wait_s:g})."
        return self._refusal(queue, reason)

    def _why_stranded(self, entry: QueuedRequest) -> Unavailable | None:
        """The error for a request that no Decoder can run, or None if it may wait for one."""
        if any(c.report.build.made_at > entry.ticket.build.made_at for c in self.decoders.values()):
            return Unavailable("The model was changed while this request waited. Send it again.")
        # A reply that has begun can't be sent again, so it waits for Serve's next attempts.
        if self.start_failure and not entry.ticket.is_admitted:
            if entry.ticket.tenant.is_operator:  # the cause may name the model's folder
                return Unavailable(f"No Decoder can start: {self.start_failure}")
            return Unavailable("No Decoder can start; the server's log has the cause.")
        if entry.stranded_s > (limit_s := self._settings.autoscaling.start_timeout_s):
            return Unavailable(
                f"No Decoder started within autoscaling.start_timeout_s ({limit_s:g}): the model "
                "is still loading, fails to load, or finds no room in the cluster."
            )
        return None

    def _predicted_wait_s(self, queue: TenantQueue) -> float:
        loads = [capacity.report.load for capacity in self.decoders.values()]
        ageing_s = self._settings.scheduling.ageing_s
        num_free = sum(capacity.num_free_rows for capacity in self.decoders.values())
        return predicted_wait_s(queue, self._queues.waiting(), loads, num_free, ageing_s)

    def _refusal(self, queue: TenantQueue, reason: str) -> Refused:
        return Refused(
            reason, retry_after_s(self._predicted_wait_s(queue), queue.tenant.max_wait_s)
        )

    def _withdraw_all(self, rejections: Rejections) -> Rejections:
        for request_id in rejections:
            self.withdraw(request_id)
        return rejections


class _Deadlines:
    """Finds the waiting requests that are due, without looking at the others."""

    def __init__(self) -> None:
        self._due_at: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []  # may hold stale entries, which are skipped

    def set(self, request_id: str, due_at: float) -> None:
        self._due_at[request_id] = due_at
        heapq.heappush(self._heap, (due_at, request_id))
        if len(self._heap) > 4 * len(self._due_at):
            self._heap = sorted((at, name) for name, at in self._due_at.items())

    def discard(self, request_id: str) -> None:
        self._due_at.pop(request_id, None)

    def pop_due(self, now: float) -> list[str]:
        due = []
        while self._heap and self._heap[0][0] <= now:
            due_at, request_id = heapq.heappop(self._heap)
            if self._due_at.get(request_id) == due_at:
                del self._due_at[request_id]
                due.append(request_id)
        return due
