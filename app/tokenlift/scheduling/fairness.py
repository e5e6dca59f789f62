"""Whose turn it is: strict priority with ageing, and within a priority, weighted fair shares.

Shares are kept by a virtual token counter: the tenant that has been served the fewest tokens for
its weight goes next, and one that returns is first lifted level with those that have been waiting.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from tokenlift.protocol.request import Tenant
from tokenlift.scheduling.line import Entry, Line

_LOOK_AHEAD = 64  # of one tenant's requests, for one that may pass those before it


class Lines:
    def __init__(self, ageing_s: float) -> None:
        self.by_name: dict[str, Line] = {}
        self._ageing_s = ageing_s
        self._served_at: dict[int, float] = defaultdict(lambda: -math.inf)  # by priority

    def of(self, tenant: Tenant, now: float) -> Line:
        if tenant.name not in self.by_name:
            self.by_name[tenant.name] = Line(tenant, now)
        line = self.by_name[tenant.name]
        line.tenant = tenant  # a redeploy may have changed its terms
        return line

    def waiting(self) -> list[Line]:
        return [line for line in self.by_name.values() if line.entries]

    def join(self, line: Line, entry: Entry) -> None:
        if not line.depth:
            self._lift(line)
        line.add(entry)

    def start(self, line: Line, entry: Entry, now: float) -> None:
        self._served_at[line.tenant.priority] = now
        line.start(entry, now)

    def turns(self, now: float) -> Iterator[tuple[Line, Entry, int]]:
        """Entries, each with the priority to run at. Starts made meanwhile change the order."""
        passed: dict[Line, int] = dict.fromkeys(self.waiting(), 0)
        while heads := self._heads(passed):
            priority = self._next_priority(heads, now)
            line = min((h for h in heads if h.tenant.priority == priority), key=lambda h: h.claim)
            # One that has aged past a higher priority runs at that one, or it would be evicted.
            top = max(head.tenant.priority for head in heads)
            yield line, heads[line], max(top, priority + self._is_shut_out(line, heads[line], now))
            passed[line] += heads[line].ticket.request_id in line.entries

    def _is_shut_out(self, line: Line, entry: Entry, now: float) -> bool:
        """Another tenant's long replies hold more than their share, so one of them gives way."""
        own = line.tenant
        if now - max(entry.arrived_at, line.started_at) < min(self._ageing_s, own.max_wait_s / 2):
            return False
        peers = (o for o in self.by_name.values() if o.tenant.priority == own.priority)
        share = line.num_running / own.weight
        return any((peer.num_running - 1) / peer.tenant.weight > share for peer in peers)

    def _heads(self, passed: dict[Line, int]) -> dict[Line, Entry]:
        return {
            line: entry
            for line, count in passed.items()
            for entry in islice(line.entries.values(), count, min(count + 1, _LOOK_AHEAD))
            if line.may_start(entry)
        }

    def _next_priority(self, heads: dict[Line, Entry], now: float) -> int:
        """A priority ages as a whole, from its last grant, however old its backlog is."""
        oldest: dict[int, float] = defaultdict(lambda: now)
        for line, entry in heads.items():
            oldest[line.tenant.priority] = min(oldest[line.tenant.priority], entry.arrived_at)
        standing = {
            priority: rank
            + (now - max(oldest[priority], self._served_at[priority])) / self._ageing_s
            for rank, priority in enumerate(sorted(oldest))
        }
        return max(standing, key=standing.__getitem__)

    def _lift(self, line: Line) -> None:
        """Time spent away earns no credit, and what was served while nobody waited is no debt."""
        peers = [o for o in self.by_name.values() if o.tenant.priority == line.tenant.priority]
        highest = max(peer.counter for peer in peers)
        line.counter = max(
            line.counter, min((p.counter for p in peers if p.depth), default=highest)
        )
