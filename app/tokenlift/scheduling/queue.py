"""The one queue of any length: admits requests, and grants each a place in a Decoder."""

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
from tokenlift.scheduling.deadlines import Deadlines
from tokenlift.scheduling.demand import Demand
from tokenlift.scheduling.fairness import Lines
from tokenlift.scheduling.line import Entry, Line
from tokenlift.scheduling.placement import Capacity

_NUM_SHOWN = 16  # of a tenant's waiting requests

# Requests that leave the queue without a place, and why.
Rejections = dict[str, Refused | Unavailable]


class Queue:
    def __init__(self, settings: Settings) -> None:
        self.decoders: dict[str, Capacity] = {}
        self.demand = Demand(settings.autoscaling.target_queue_depth)
        self.start_failure: str | None = None  # why the last Decoder failed to start
        self._settings = settings
        self._lines = Lines(settings.scheduling.ageing_s)
        self._line_of: dict[str, Line] = {}
        self._ticked_at = -math.inf
        self._deadlines = Deadlines()
        self._reviewed_under: tuple[set[Build], str | None] = set(), None

    def __len__(self) -> int:
        return len(self._line_of)

    def add(self, ticket: Ticket, now: float) -> Rejections:
        """Queue a request. It may be refused, or push out one of a tenant that has more waiting."""
        if suspect := self.decoders.get(ticket.suspect or ""):
            suspect.is_suspect = True
        line = self._lines.of(ticket.tenant, now)
        line.refill(now)
        rejections: Rejections = {}
        if not (ticket.is_admitted or ticket.waited_s):
            rejections = self._screen(ticket, line)
        if ticket.request_id not in rejections:
            uncached = [c.num_uncached_tokens(ticket) for c in self.decoders.values()]
            guesses = min(uncached, default=ticket.num_tokens), line.expected_length(ticket)
            entry = Entry(ticket, now - ticket.waited_s, *guesses, ticket.waited_s, now)
            self._lines.join(line, entry)
            self._line_of[ticket.request_id] = line
            self._deadlines.set(ticket.request_id, now)
            self.demand.note_use(now)
        return self._rejected(rejections)

    def withdraw(self, request_id: str) -> None:
        if line := self._line_of.pop(request_id, None):
            line.remove(request_id)
            self._deadlines.discard(request_id)

    def update(self, report: Report) -> None:
        if report.decoder_id not in self.decoders:
            self.decoders[report.decoder_id] = Capacity(report, self._settings)
            self.start_failure = None
        capacity = self.decoders[report.decoder_id]
        for name, totals in report.load.totals.items():
            before = capacity.report.load.totals.get(name, Totals())
            if totals != before and (line := self._lines.by_name.get(name)):
                line.charge(totals.num_output_tokens - before.num_output_tokens)
                if num_ended := totals.num_ended - before.num_ended:
                    line.learn(num_ended, totals.num_tokens_of_ended - before.num_tokens_of_ended)
        capacity.update(report)

    def forget(self, decoder_id: str) -> None:
        self.decoders.pop(decoder_id, None)

    def roomy_decoders(self) -> set[str]:
        """Those with a place and pages that no queued request is waiting to take."""
        if any(line.depth for line in self._lines.waiting()):
            return set()
        return {n for n, c in self.decoders.items() if c.fullness < 1 and not c.is_exclusive}

    def status(self, now: float) -> ClusterStatus:
        def waiting(line: Line) -> TenantQueueStatus:
            size, first = len(line.entries), islice(line.entries.values(), _NUM_SHOWN)
            waits_s = tuple(round(now - entry.arrived_at, 3) for entry in first)
            return TenantQueueStatus(line.tenant.name, size, size - line.depth, waits_s)

        return ClusterStatus(
            len(self),
            tuple(capacity.report for capacity in self.decoders.values()),
            tuple(map(waiting, self._lines.waiting())),
            tuple(name for name, one in self.decoders.items() if one.breaker.is_tripped),
        )

    def positions(self, request_ids: Collection[str]) -> dict[str, int]:
        """From 1, behind those that wait in Decoders."""
        lines = self._lines.waiting()
        first = 1 + sum(capacity.report.load.num_waiting for capacity in self.decoders.values())
        return {
            request_id: first + num_ahead(index, line, lines)
            for line in lines
            for index, request_id in enumerate(line.entries)
            if request_id in request_ids
        }

    def grant(self, now: float) -> list[Grant]:
        """Give out every place that can be given, in turn, each where its request loses least."""
        if not self._line_of:
            return []
        self._refresh(now)
        open_ = {n: c for n, c in self.decoders.items() if not (c.is_suspect or c.is_exclusive)}
        # One Decoder at a time is emptied for the requests that must run alone.
        is_one_reserved = any(capacity.is_exclusive for capacity in self.decoders.values())
        grants = []
        for line, entry, priority in self._lines.turns(now) if open_ else ():
            ticket = entry.ticket
            able = [n for n, c in open_.items() if c.can_run(ticket)]
            if takers := [name for name in able if open_[name].accepts(ticket, priority)]:
                name = min(takers, key=lambda n: open_[n].cost(ticket, entry.num_new_tokens))
                grants.append(self._start(line, entry, name, priority, now))
                closed = [name] if ticket.is_alone else []
            elif not ticket.is_alone:
                closed = [n for n in able if not open_[n].lets_others_pass(ticket, priority)]
            else:
                closed = (
                    [] if is_one_reserved else sorted(able, key=lambda n: open_[n].fullness)[:1]
                )
            is_one_reserved |= ticket.is_alone
            open_ = {name: capacity for name, capacity in open_.items() if name not in closed}
            if not open_:
                break
        return grants

    def tick(self, now: float) -> Rejections:
        """Call a few times a second: it moves the breakers, the demand and the deadlines."""
        self._refresh(now)
        depth = sum(line.depth for line in self._lines.waiting())
        shares = []
        for capacity in self.decoders.values():
            # A queue alone is no sign: it also forms behind one long prompt, beside empty places.
            fullness = capacity.fullness * (capacity.num_requests > 1)
            capacity.breaker.observe(capacity.report.utilization, fullness, now)
            shares.append(max(capacity.fullness, capacity.report.work_share))
        self.demand.observe(depth, shares, now)

        due = self._deadlines.pop_due(now)
        builds = {capacity.report.build for capacity in self.decoders.values()}
        if (builds, self.start_failure) != self._reviewed_under:
            self._reviewed_under, due = (builds, self.start_failure), list(self._line_of)
        rejections = {name: why for name in due if (why := self._review(name, now))}
        self._ticked_at = now
        return self._rejected(rejections)

    def _refresh(self, now: float) -> None:
        num_running = Counter[str]()
        for capacity in self.decoders.values():
            capacity.expire_leases(now)
            for group in capacity.groups():
                num_running[group.tenant] += group.num_requests
        for name, line in self._lines.by_name.items():
            line.num_running = num_running[name]
            line.refill(now)

    def _start(self, line: Line, entry: Entry, decoder_id: str, priority: int, now: float) -> Grant:
        ticket, capacity = entry.ticket, self.decoders[decoder_id]
        self.withdraw(ticket.request_id)
        is_degraded = (
            ticket.may_degrade and capacity.breaker.is_tripped and not self._is_bystander(line)
        )
        self._lines.start(line, entry, now)
        capacity.lease(ticket, priority, now)
        return Grant(ticket.request_id, decoder_id, priority, is_degraded)

    def _is_bystander(self, line: Line) -> bool:
        """The breaker spares a tenant that has nothing waiting and holds less than its share."""
        lines = self._lines.by_name.values()
        weights = sum(o.tenant.weight for o in lines if o is line or o.entries or o.num_running)
        num_rows = sum(capacity.report.load.num_rows for capacity in self.decoders.values())
        return not line.entries and line.num_running < num_rows * line.tenant.weight / weights

    def _screen(self, ticket: Ticket, line: Line) -> Rejections:
        breakers = [capacity.breaker.is_tripped for capacity in self.decoders.values()]
        is_barred = ticket.beam_width and breakers and all(breakers)
        if is_barred and not (line.tenant.is_breaker_exempt or self._is_bystander(line)):
            reason = "Beam search is refused while the server is saturated."
            return {ticket.request_id: self._refusal(line, reason)}
        if (wait_s := self._predicted_wait_s(line)) > line.tenant.max_wait_s:
            reason = f"The wait would be {wait_s:.0f} s, which is more than max_queue_wait_s"
            refusal = self._refusal(line, f"{reason} ({line.tenant.max_wait_s:g}).")
            refusal.is_for_backlog = True
            return {ticket.request_id: refusal}
        max_queued = self._settings.scheduling.max_queued
        lines = self._lines.waiting()
        if sum(one.size for one in lines) < max_queued:
            return {}
        longest = max(lines, key=lambda one: one.size / one.tenant.weight)
        if (longest.size - 1) / longest.tenant.weight > line.size / line.tenant.weight:
            tickets = (entry.ticket for entry in reversed(longest.entries.values()))
            if not (newest := next((one for one in tickets if not one.is_admitted), None)):
                return {}  # those can't be refused, and that is no fault of this tenant's
            ticket = newest
        reason = f"The queue is full (scheduling.max_queued is {max_queued})."
        return {ticket.request_id: self._refusal(self._lines.by_name[ticket.tenant.name], reason)}

    def _review(self, request_id: str, now: float) -> Refused | Unavailable | None:
        """Count its wait, and say when to look again. A change counts from the last tick."""
        line = self._line_of[request_id]
        entry, ticket = line.entries[request_id], line.entries[request_id].ticket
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
        return self._refusal(line, reason)

    def _why_stranded(self, entry: Entry) -> Unavailable | None:
        """While no Decoder has a request's weights, its wait is not the queue's fault."""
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

    def _predicted_wait_s(self, line: Line) -> float:
        loads = [capacity.report.load for capacity in self.decoders.values()]
        ageing_s = self._settings.scheduling.ageing_s
        num_free = sum(capacity.num_free_rows for capacity in self.decoders.values())
        return predicted_wait_s(line, self._lines.waiting(), loads, num_free, ageing_s)

    def _refusal(self, line: Line, reason: str) -> Refused:
        return Refused(reason, retry_after_s(self._predicted_wait_s(line), line.tenant.max_wait_s))

    def _rejected(self, rejections: Rejections) -> Rejections:
        for request_id in rejections:
            self.withdraw(request_id)
        return rejections
